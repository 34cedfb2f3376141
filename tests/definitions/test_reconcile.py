import random

from ngnd.core.definitions.reconcile import MAX_PROBLEMS, Reconciler, Rejected
from ngnd.core.problem import Problem
from ngnd.core.task import FileTarget, Origin, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.manual import ManualTrigger


def good(key, file="a", run="x", after=(), trusted=True, line=1):
    timing = AfterTrigger(tuple(after)) if after else ManualTrigger()
    origin = Origin("s", file, line, trusted)
    return Task(key=key, timing=timing, target=FileTarget((run,)), origin=origin)


def bad(key=None, message="wrong", **more):
    return Rejected([Problem("a", 1, None, message, key)], key, **more)


def files(reconciler, **units):
    return reconciler.update({("s", name): entries for name, entries in units.items()})


def test_only_what_differs_is_in_a_change():
    reconciler = Reconciler()
    files(reconciler, a=[good("one"), good("two"), good("three")])
    change = files(reconciler, a=[good("one"), good("two", run="y")])
    assert change == ([good("two", run="y")], ["three"], [], {})


def test_a_bad_entry_keeps_its_last_good_version_and_touches_no_other():
    reconciler = Reconciler()
    files(reconciler, a=[good("one"), good("two")])
    change = files(reconciler, a=[bad("one"), good("two", run="y")])
    assert (change.updated, change.removed) == ([good("two", run="y")], [])
    assert reconciler.tasks["one"] == good("one")
    assert not files(reconciler, a=[bad("one", disabled=True)]).updated[0].enabled
    assert files(reconciler, a=[good("one")]) == ([good("one")], [], [], {})


def test_an_unreadable_entry_retains_only_the_keys_that_vanished_with_it():
    reconciler = Reconciler()
    reconciler.replace("s", [good("one"), good("two"), good("three")])
    assert reconciler.replace("s", [bad(), good("two"), good("three")]).removed == []
    assert reconciler.replace("s", [bad(), good("three")]).removed == ["two"]
    assert reconciler.replace("s", [good("three")]).removed == ["one"]


def test_a_new_bad_row_does_not_undo_a_deletion():
    reconciler = Reconciler()
    reconciler.replace("s", [good("one")])
    assert reconciler.replace("s", [bad("new", key_is_certain=True)]).removed == ["one"]


def test_a_failing_or_empty_source_changes_nothing():
    reconciler = Reconciler()
    assert reconciler.replace("s", []).problems == []
    reconciler.replace("s", [good("one")])
    for change in (reconciler.fail("s", "down"), reconciler.replace("s", [])):
        assert (change.removed, [p.key for p in change.problems]) == ([], ["@schedule"])
    assert reconciler.replace("s", [], allow_empty=True) == ([], ["one"], [], {})


def test_of_two_definitions_the_loaded_one_stays():
    reconciler = Reconciler()
    files(reconciler, b=[good("k", "b")])
    change = files(reconciler, a=[good("k", "a")])
    assert change.updated == []
    assert str(change.problems[0]).startswith("a:1: key: k is already defined at b:1")
    assert files(reconciler, b=[bad()]).updated == []
    assert files(reconciler, b=[]) == ([good("k", "a")], [], [], {})


def test_a_copy_pasted_above_the_original_does_not_replace_it():
    reconciler = Reconciler()
    files(reconciler, a=[good("k")])
    assert len(files(reconciler, a=[good("k", run="copy"), good("k", line=5)]).problems) == 1
    assert reconciler.tasks["k"].target.argv == ("x",)


def test_a_less_trusted_source_can_neither_take_nor_keep_a_key():
    reconciler = Reconciler()
    reconciler.replace("app", [good("k", "row", trusted=False)])
    assert files(reconciler, a=[good("k")]).updated == [good("k")]
    for entries in ([bad("k")], [bad()], [good("k")]):
        assert files(reconciler, a=entries).updated == []
        assert reconciler.replace("app", [good("k", "row", "y", trusted=False)]).updated == []


def test_the_edit_that_closes_a_cycle_is_refused():
    reconciler = Reconciler()
    files(reconciler, a=[good("a"), good("b", after="a"), good("c", after="b")])
    change = files(reconciler, a=[good("a", after="c"), good("b", after="a"), good("c", after="b")])
    assert (change.updated, reconciler.tasks["a"]) == ([], good("a"))
    assert "a after c after b after a" in change.problems[0].message
    assert "z after z" in files(reconciler, z=[good("z", after="z")]).problems[-1].message


def test_a_task_waits_for_the_key_that_it_follows():
    reconciler = Reconciler()
    change = files(reconciler, a=[good("backup")], b=[good("b", after=["bakup"])])
    assert change.problems[0].message == "no task has the key bakup; did you mean backup?"
    assert [task.key for task in files(reconciler, c=[good("bakup")]).updated] == ["bakup", "b"]
    change = files(reconciler, c=[])
    assert (change.removed, change.problems[0].key) == (["bakup"], "b")


def test_long_chains_and_many_problems_stay_bounded():
    reconciler = Reconciler()
    files(
        reconciler, a=[good("k0"), *(good(f"k{n + 1}", after=[f"k{n}"]) for n in range(5000))][::-1]
    )
    assert len(reconciler.tasks) == 5001
    change = files(reconciler, b=[bad(message=str(n)) for n in range(5000)] + [good("k0")] * 5000)
    assert len(change.problems) < 2 * MAX_PROBLEMS


def test_random_edits_keep_the_invariants():
    dice = random.Random(11)
    keys = "abcdef"

    def entry(file):
        key, roll = dice.choice(keys), dice.random()
        if roll < 0.25:
            return bad(dice.choice([key, None]), dice.choice("xy"), disabled=roll < 0.05)
        after = dice.sample(keys, dice.randint(1, 2)) if roll < 0.5 else ()
        return good(key, file, dice.choice("xy"), after, trusted=file != "r")

    for _ in range(150):
        reconciler, mirror, units = Reconciler(), {}, {}
        for _ in range(40):
            file = dice.choice("pqr")
            same = dice.choices(units[file], k=dice.randrange(3)) if units.get(file) else []
            units[file] = same + [entry(file) for _ in range(dice.randrange(3))]
            change = reconciler.update({("app" if file == "r" else "s", file): units[file]})
            mirror |= {task.key: task for task in change.updated}
            for key in change.removed:
                del mirror[key]
            assert mirror == reconciler.tasks
            left = {key: set(getattr(task.timing, "keys", ())) for key, task in mirror.items()}
            while free := [key for key, needs in left.items() if not needs & left.keys()]:
                left = {key: needs for key, needs in left.items() if key not in free}
            assert not left, "a cycle was loaded"
            if not change.problems:
                said = [one for entries in units.values() for one in entries]
                assert (mirror, len(mirror)) == ({one.key: one for one in said}, len(said))
        clean = reconciler.update({("s", "p"): [good("a")], ("s", "q"): [], ("app", "r"): []})
        assert (reconciler.tasks, clean.problems) == ({"a": good("a")}, [])

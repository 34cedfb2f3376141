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
    it = Reconciler()
    files(it, a=[good("one"), good("two"), good("three")])
    change = files(it, a=[good("one"), good("two", run="y")])
    assert change == ([good("two", run="y")], ["three"], [])


def test_a_bad_entry_keeps_its_last_good_version_and_touches_no_other():
    it = Reconciler()
    files(it, a=[good("one"), good("two")])
    change = files(it, a=[bad("one"), good("two", run="y")])
    assert (change.updated, change.removed) == ([good("two", run="y")], [])
    assert it.tasks["one"] == good("one")
    assert not files(it, a=[bad("one", disabled=True)]).updated[0].enabled
    assert files(it, a=[good("one")]) == ([good("one")], [], [])


def test_an_unreadable_entry_holds_only_what_vanished_with_it():
    it = Reconciler()
    it.replace("s", [good("one"), good("two"), good("three")])
    assert it.replace("s", [bad(), good("two"), good("three")]).removed == []
    assert it.replace("s", [bad(), good("three")]).removed == ["two"]
    assert it.replace("s", [good("three")]).removed == ["one"]


def test_a_new_bad_row_does_not_undo_a_deletion():
    it = Reconciler()
    it.replace("s", [good("one")])
    assert it.replace("s", [bad("new", sure=True)]).removed == ["one"]


def test_a_failing_or_empty_source_changes_nothing():
    it = Reconciler()
    assert it.replace("s", []).problems == []
    it.replace("s", [good("one")])
    for change in (it.fail("s", "down"), it.replace("s", [])):
        assert (change.removed, [p.key for p in change.problems]) == ([], ["@schedule"])
    assert it.replace("s", [], allow_empty=True) == ([], ["one"], [])


def test_of_two_definitions_the_loaded_one_stays():
    it = Reconciler()
    files(it, b=[good("k", "b")])
    change = files(it, a=[good("k", "a")])
    assert change.updated == []
    assert str(change.problems[0]).startswith("a:1: key: k is already defined at b:1")
    assert files(it, b=[bad()]).updated == []
    assert files(it, b=[]) == ([good("k", "a")], [], [])


def test_a_copy_pasted_above_the_original_does_not_replace_it():
    it = Reconciler()
    files(it, a=[good("k")])
    assert len(files(it, a=[good("k", run="copy"), good("k", line=5)]).problems) == 1
    assert it.tasks["k"].target.argv == ("x",)


def test_a_less_trusted_source_can_neither_take_nor_keep_a_key():
    it = Reconciler()
    it.replace("app", [good("k", "row", trusted=False)])
    assert files(it, a=[good("k")]).updated == [good("k")]
    for entries in ([bad("k")], [bad()], [good("k")]):
        assert files(it, a=entries).updated == []
        assert it.replace("app", [good("k", "row", "y", trusted=False)]).updated == []


def test_the_edit_that_closes_a_cycle_is_refused():
    it = Reconciler()
    files(it, a=[good("a"), good("b", after="a"), good("c", after="b")])
    change = files(it, a=[good("a", after="c"), good("b", after="a"), good("c", after="b")])
    assert (change.updated, it.tasks["a"]) == ([], good("a"))
    assert "a after c after b after a" in change.problems[0].message
    assert "z after z" in files(it, z=[good("z", after="z")]).problems[-1].message


def test_a_task_waits_for_the_key_that_it_follows():
    it = Reconciler()
    change = files(it, a=[good("backup")], b=[good("b", after=["bakup"])])
    assert change.problems[0].message == "no task has the key bakup; did you mean backup?"
    assert [task.key for task in files(it, c=[good("bakup")]).updated] == ["bakup", "b"]
    change = files(it, c=[])
    assert (change.removed, change.problems[0].key) == (["bakup"], "b")


def test_long_chains_and_floods_of_faults_stay_bounded():
    it = Reconciler()
    files(it, a=[good("k0"), *(good(f"k{n + 1}", after=[f"k{n}"]) for n in range(5000))][::-1])
    assert len(it.tasks) == 5001
    change = files(it, b=[bad(message=str(n)) for n in range(5000)] + [good("k0")] * 5000)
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
        it, mirror, units = Reconciler(), {}, {}
        for _ in range(40):
            file = dice.choice("pqr")
            same = dice.choices(units[file], k=dice.randrange(3)) if units.get(file) else []
            units[file] = same + [entry(file) for _ in range(dice.randrange(3))]
            change = it.update({("app" if file == "r" else "s", file): units[file]})
            mirror |= {task.key: task for task in change.updated}
            for key in change.removed:
                del mirror[key]
            assert mirror == it.tasks
            left = {key: set(getattr(task.timing, "keys", ())) for key, task in mirror.items()}
            while free := [key for key, needs in left.items() if not needs & left.keys()]:
                left = {key: needs for key, needs in left.items() if key not in free}
            assert not left, "a cycle was loaded"
            if not change.problems:
                said = [one for entries in units.values() for one in entries]
                assert (mirror, len(mirror)) == ({one.key: one for one in said}, len(said))
        clean = it.update({("s", "p"): [good("a")], ("s", "q"): [], ("app", "r"): []})
        assert (it.tasks, clean.problems) == ({"a": good("a")}, [])

"""`ngn check` against the scheduler's own catalog, over random sets of definitions."""

import json
import random
import shutil

import pytest

from ngnd.sources.check import check
from ngnd.sources.check_paths import check_paths
from tests.support import SOAK

SEEDS = range(400 if SOAK else 25)
KEYS = ("a", "b", "c", "d", "sub/e", "f", "g")
FILES = ("a.yaml", "b.yaml", "c.py", "d.yml", "sub/e.yaml", "z.yaml")
MISTAKES = (
    {"timout": "1s"},
    {"timeout": "5"},
    {"notify": {"to": "nobody"}},
    {"timezone": "Mars/Olympus"},
    {"lock_wait": "1s"},
)
LINE_SOURCE = "sources: [{type: file, path: lines.txt}]"


def random_fields(rng, with_key):
    fields = {"key": rng.choice(KEYS)} if with_key else {}
    if rng.random() < 0.35:
        fields["after"] = rng.sample((*KEYS, "nosuch"), rng.choice((1, 1, 2)))
    else:
        fields["schedule"] = "@daily"
    return fields | (rng.choice(MISTAKES) if rng.random() < 0.06 else {})


def random_file(rng, name):
    if rng.random() < 0.05:
        return rng.choice(("", "command: [", "- 1"))
    if name.endswith(".py"):
        return f"ngn = {random_fields(rng, rng.random() < 0.3)!r}\ndef task(ctx): pass"
    count = rng.choice((1, 1, 1, 2))
    tasks = [random_fields(rng, count > 1 or rng.random() < 0.3) for _ in range(count)]
    return json.dumps([task | {"command": "true"} for task in tasks], indent=1)


def random_lines(rng):
    return "".join(f"@daily file:/x name={key}\n" for key in rng.sample(KEYS, rng.randrange(2)))


def fill(watched, rng):
    shutil.rmtree(watched.folder)
    shutil.rmtree(watched.locations.state, ignore_errors=True)
    watched.folder.mkdir()
    for name in rng.sample(FILES, rng.randint(1, len(FILES))):
        watched.write(f"tasks/{name}", random_file(rng, name))


def places(problems):
    return {(problem.file, problem.line, problem.field) for problem in problems}


def test_check_finds_exactly_what_a_new_scheduler_rejects(watched):
    watched.write("ngn.yaml", LINE_SOURCE)
    verdicts = set()
    for seed in SEEDS:
        rng = random.Random(seed)
        fill(watched, rng)
        watched.write("lines.txt", random_lines(rng))
        watched.start().stop()
        tasks, problems = check(watched.settings())
        assert sorted(map(str, problems)) == sorted(map(str, watched.problems)), seed
        assert {task.key: task for task in tasks} == watched.tasks, seed
        verdicts |= {problem.field for problem in problems} or {"accepted"}
    assert verdicts >= {"accepted", "after", "key", None}


@pytest.mark.parametrize("offline", [False, True], ids=["here", "offline"])
def test_a_named_folder_has_an_error_wherever_the_scheduler_rejects(watched, offline):
    for seed in SEEDS:
        fill(watched, random.Random(seed))
        watched.start().stop()
        errors = check_paths(watched.settings(), [str(watched.folder)], offline=offline).errors
        assert bool(errors) == bool(watched.problems), seed
        assert places(errors) >= places(watched.problems), seed


def test_check_passes_only_if_a_running_scheduler_takes_every_edit(watched):
    """A running one also has last good versions, and remembers which file had a key first."""
    watched.write("ngn.yaml", LINE_SOURCE)
    verdicts = set()
    for seed in SEEDS:
        rng = random.Random(seed)
        fill(watched, rng)
        watched.write("lines.txt", random_lines(rng))
        watched.start()
        for _ in range(6):
            name = rng.choice([*(file.name for file in watched.folder.glob("*.*")), "lines"])
            if name == "lines":
                watched.write("lines.txt", random_lines(rng))
            else:
                watched.write(f"tasks/{name}", random_file(rng, name))
            watched.reload()
            sources = {task.origin.source for task in watched.tasks.values()}
            _, problems = check(watched.settings(), None, sources)
            assert bool(problems) == bool(watched.problems), (seed, problems, watched.problems)
            verdicts.add(bool(problems))
        watched.stop()
    assert verdicts == {True, False}


def test_a_file_that_passes_without_a_warning_breaks_nothing_once_it_is_installed(watched):
    verdicts = set()
    for seed in range(len(SEEDS) * 8):
        rng = random.Random(seed)
        fill(watched, rng)
        if check(watched.settings())[1]:
            continue
        name = rng.choice([name for name in FILES if "/" not in name])
        draft = watched.write(f"drafts/{name}", random_file(rng, name))
        _, errors, warnings = check_paths(watched.settings(), [str(draft)])
        watched.start()
        draft.rename(watched.folder / name)
        watched.reload()
        watched.stop()
        assert bool(errors or warnings) == bool(watched.problems), seed
        verdicts.add(bool(watched.problems))
    assert verdicts == {True, False}

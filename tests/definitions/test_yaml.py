import random
from dataclasses import replace

import pytest

from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.yaml_text import yaml_definitions

CLEAN = 'description: Büro\nschedule: "0 1 * * *"\ncommand: |\n  one\n  two\ntimeout: 5m\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip().encode(),
        f"{CLEAN}\n\n---\n# nothing more\n".encode(),
    ],
)
def test_a_file_as_people_save_it_is_the_clean_one(task, data):
    assert replace(task(data), redacted_fields="") == replace(task(CLEAN), redacted_fields="")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("command: x\nschedule: */5 * * * *\n", 2, 'quote it: schedule: "*/5 * * * *"'),
        ("command: x\nschedule: * * * * *  # often\n", 2, 'schedule: "* * * * *"'),
        ("- key: a\n  timing: @daily\n", 2, 'timing: "@daily"'),
        ("every: 1m\ncommand: echo a: b\n", 2, "put the value in quotes"),
        ("every: 1m\ncommand: [ -x /j ] && /j\n", 2, "put the value in quotes"),
        ("every: 1m\ncommand: ! grep x\n", 2, "leading !"),
        ("every: 1m\ncommand: {{ job }}\n", 2, "put the value in quotes"),
        ('command: "x\nevery: 1m\n', 1, "check the quotes"),
        ("every: 1m\nlimits:\n\tmemory: 1G\n", 3, "not tabs"),
        ("every: 1m\ntimeout: 1m\ncommand: x\ntimeout: 2m\n", 4, "on lines 2 and 4"),
        ("every: 1m\ncommand: x\nenv:\n  A: a\n  A: b\n", 5, "on lines 4 and 5"),
        ("every: 1m\ncommand: !!python/object/apply:os.system [x]\n", 2, "as a tag"),
        ("```yaml\nevery: 1m\n```\n", 1, "Markdown fence"),
        ("every:\xa01m\ncommand: x\n", 1, "no-break space"),
        ("every: 1m\ncommand: x\n\xa0nice: 1\n", 3, "no-break space"),
        ("0 1 * * * backup\n", 1, "not a task"),
        ("every: 1m\ncommand: Büro\n".encode("latin-1"), 2, "save the file as UTF-8"),
        (b"", None, "is empty"),
        ("a: " + "[" * 200_000, 1, "nested more than"),
        ("- " * 100_000, 1, "nested more than"),
        ("a: &a [*a]", 1, "alias"),
        (b"#" * (5 << 20), None, "is over 4M"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_in_the_yaml_names_its_cause(problem, text, line, message):
    found = problem(text)
    assert (found.line, message in found.message) == (line, True), found


@pytest.mark.parametrize("seed", ["x", "x" * 100_000], ids=len)
def test_alias_expansion_is_limited(problem, seed):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "aliases" in problem("\n".join([f"a0: &a0 {seed}", *levels])).message


@pytest.mark.parametrize("line", ["a{0}: 1\na{0}: 1", "<<: *a"])
def test_too_many_duplicates_or_merges_are_refused(load, line):
    tasks, problems = load("\n".join(["x: &a {}", *map(line.format, range(50_000))]))
    assert (tasks, len(problems) in (1, 2)) == ([], True)


def test_a_file_may_hold_a_list_or_several_documents(load):
    tasks, problems = load("""
        - &base {key: a, every: 1m, command: x, nice: 3}
        - {<<: *base, key: b}
        ---
        key: c
        every: 1m
        command: x
        ---
        every: 1m
        command: x
    """)
    assert [(one.key, one.nice, one.origin.line) for one in tasks] == [
        ("a", 3, 1),
        ("b", 3, 2),
        ("c", None, 4),
    ]
    assert [(one.line, one.field) for one in problems] == [(8, "key")]


def test_a_file_of_comments_has_no_task(load):
    assert load("# every: 1m\n") == ([], [])


def test_damaged_yaml_gives_definitions_or_a_problem_with_a_line():
    dice = random.Random(3)
    refused = 0
    for _ in range(4000):
        data = bytearray(CLEAN.encode())
        for _ in range(dice.randint(1, 4)):
            at = dice.randrange(len(data) + 1)
            data[at : at + dice.randrange(9)] = [
                dice.choice(b"[]{}:,-*&!|>'\"#%@?\t\r\n \0\xff\x85")
            ]
        try:
            yaml_definitions(bytes(data), "f", "k")
        except DefinitionError as error:
            refused += 1
            assert error.problems[0].line >= 1
    assert 500 < refused < 4000

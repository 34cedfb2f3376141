"""Limits on what a source can make the scheduler reveal, and on the work that it can cause."""

import pytest

from ngnd.core.definitions.dependencies import MAX_CYCLES, refused_edits
from ngnd.core.problem import InvalidError
from ngnd.core.task import FileTarget, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.sources.rows import MAX_PARTS, json_items, read_json
from ngnd.sources.source_settings import public_name


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("postgresql://app:SECRET@h/db?password=SECRET", "postgresql://h/db"),
        ("postgresql://app:SE@C/RET@h/db", "postgresql://h/db"),
        ("postgresql://h/db?user=app@srv&password=SECRET", "postgresql://..."),
        ("https://app:SECRET?SECRET@h/tasks", "https://..."),
    ],
)
def test_a_source_is_named_without_its_password(url, name):
    assert public_name(url) == name


def test_many_cycles_are_refused_without_walking_each():
    keys = [f"k{n}" for n in range(5000)]
    edits = {
        key: Task(key=key, timing=AfterTrigger((following, "k0")), target=FileTarget(("true",)))
        for key, following in zip(keys, [*keys[1:], "k0"], strict=True)
    }
    refused = refused_edits(edits, {}, edits.__contains__)
    assert sum("makes a cycle" in why for why in refused.values()) == MAX_CYCLES
    assert refused.keys() == edits.keys()


@pytest.mark.parametrize("read", [read_json, lambda text: next(json_items(text))])
def test_json_of_too_many_parts_is_refused_before_it_is_parsed(read):
    with pytest.raises(InvalidError, match="parts"):
        read("[" + "[]," * MAX_PARTS + "[]]")

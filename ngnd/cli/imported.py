"""Printing the definitions that an import has made."""

from __future__ import annotations

import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from ngnd.cli.terminal import one_line, print_stderr

Fields = dict[Any, Any]


class ImportedTask(NamedTuple):
    """A definition's fields, and the comment lines that go above it."""

    fields: Fields
    comments: Sequence[str] = ()


class _MergeKey:
    """YAML's `<<`, which as a string would be quoted."""


_MERGE = _MergeKey()


class _Dumper(yaml.SafeDumper):
    """Writes each string and each list of plain values on one line, with nothing hidden."""

    def represent_text(self, text: str) -> yaml.Node:
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_items(self, items: list[Any]) -> yaml.Node:
        on_one_line = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, on_one_line)

    def represent_merge_key(self, _: _MergeKey) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:merge", "<<")

    def ignore_aliases(self, data: object) -> bool:
        return not isinstance(data, dict)

    ANCHOR_TEMPLATE = "shared%d"


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
_Dumper.add_representer(_MergeKey, _Dumper.represent_merge_key)


def print_tasks(tasks: Sequence[ImportedTask]) -> None:
    text = yaml.dump(
        [task.fields for task in tasks],
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        width=1 << 30,
    )
    if tasks:
        items = re.split(r"(?m)^(?=- )", text)[1:]
        text = "\n".join(
            "".join(f"{one_line(line)}\n" for line in task.comments) + item
            for task, item in zip(tasks, items, strict=True)
        )
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def with_shared_values(tasks: Sequence[ImportedTask], own: Collection[str]) -> list[ImportedTask]:
    """The same tasks, in which what several have in common is one mapping that they all merge.

    The fields named in `own` always stay with their task.
    """
    others = [
        {name: value for name, value in task.fields.items() if name not in own} for task in tasks
    ]
    for fields, env in zip(others, _share([fields["env"] for fields in others]), strict=True):
        fields["env"] = env[_MERGE] if env.keys() == {_MERGE} else env
    return [
        task._replace(
            fields={name: value for name, value in task.fields.items() if name in own} | shared
        )
        for task, shared in zip(tasks, _share(others), strict=True)
    ]


def _share(mappings: Sequence[Fields]) -> list[Fields]:
    """Equal mappings merge one object, which in turn merges the values that all of them have."""
    if len(mappings) < 2:
        return list(mappings)
    common = {
        name: value
        for name, value in mappings[0].items()
        if all(mapping.get(name) == value for mapping in mappings)
    }
    identities = [repr(mapping) for mapping in mappings]
    uses = Counter(identities)
    shared: dict[str, Fields] = {}
    for identity, mapping in zip(identities, mappings, strict=True):
        if identity not in shared:
            shared[identity] = _on_top_of(common, mapping, is_reused=uses[identity] > 1)
    return [shared[identity].copy() for identity in identities]


def _on_top_of(common: Fields, mapping: Mapping[Any, Any], *, is_reused: bool) -> Fields:
    rest = {name: value for name, value in mapping.items() if name not in common}
    merged = rest | {_MERGE: common} if common else rest
    return {_MERGE: merged} if is_reused and rest else merged


def make_output_private() -> None:
    """Jobs' variables hold passwords, and a shell's `>` makes a file that anyone can read."""
    status = os.fstat(sys.stdout.fileno())
    if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077 and status.st_uid == os.geteuid():
        os.fchmod(sys.stdout.fileno(), status.st_mode & 0o700)
        print_stderr("The output file is now readable by you alone, since it may hold secrets.")

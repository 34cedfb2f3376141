"""A JSON Schema of a definition file, for editors."""

from __future__ import annotations

from ngnd.core.definitions.assemble import EXCLUSIVE_GROUPS
from ngnd.core.definitions.fields import ALIASES, FIELDS
from ngnd.core.definitions.values import Schema


def _conflict(one: str, other: str) -> bool:
    """Whether two names, which may be aliases, cannot both be in one definition."""
    group = EXCLUSIVE_GROUPS.get(ALIASES.get(one, one), ())
    return ALIASES.get(other, other) in group


def json_schema() -> Schema:
    """Nothing is required, since `defaults` in the settings may supply any field."""
    properties = {}
    for name in (*FIELDS, *ALIASES):
        field = FIELDS[ALIASES.get(name, name)]
        default = f" Default: {field.default}." if field.default else ""
        properties[name] = field.kind.schema | {"description": f"{field.summary}.{default}"}
    conflicts = [
        {"required": [one, other]}
        for one in properties
        for other in properties
        if one < other and _conflict(one, other)
    ]
    task = {"$ref": "#/definitions/task"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "ngnd task definitions",
        "anyOf": [task, {"type": "array", "items": task}],
        "definitions": {
            "task": {
                "type": "object",
                "properties": properties,
                "additionalProperties": False,
                "not": {"anyOf": conflicts},
            }
        },
    }

"""A JSON Schema of a definition file, for editors."""

from __future__ import annotations

from ngnd.core.definitions.assemble import RIVALS
from ngnd.core.definitions.fields import ALIASES, FIELDS
from ngnd.core.definitions.values import Schema


def json_schema() -> Schema:
    """Nothing is required, since `defaults` in the settings may supply any field."""
    properties = {}
    for name in (*FIELDS, *ALIASES):
        field = FIELDS[ALIASES.get(name, name)]
        default = f" Default: {field.default}." if field.default else ""
        properties[name] = field.kind.schema | {"description": f"{field.summary}.{default}"}
    rivals = [
        {"required": [one, other]}
        for one in properties
        for other in properties
        if one < other and ALIASES.get(other, other) in RIVALS.get(ALIASES.get(one, one), ())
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
                "not": {"anyOf": rivals},
            }
        },
    }

"""What the history may hold of a definition."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"

ShownField = tuple[Any, str]  # a value as written, and where

_USER_PASSWORD = re.compile(r"(://[^\s/:]*:)[^\s/]+@")
_PASSWORD_OPTION = re.compile(r"([?&]password=)[^\s&\"'\\]+", re.IGNORECASE)
_encode = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode


def redacted_json(fields: Mapping[str, ShownField]) -> str:
    text = _encode(fields)
    return _encode(_in_each_text(fields)) if "://" in text else text


def _in_each_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _in_each_text(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_each_text(item) for item in value]
    return without_passwords(value) if isinstance(value, str) else value


def without_passwords(text: str) -> str:
    """The text, less the password of any URL in it."""
    return _PASSWORD_OPTION.sub(rf"\1{HIDDEN}", _USER_PASSWORD.sub(rf"\1{HIDDEN}@", text))


def hidden_checksum(raw: object, shown: object) -> int | None:
    """Tells whether a field's value has changed, if the history does not show all of it."""
    if shown is raw and not (isinstance(raw, str | list | dict) and "://" in str(raw)):
        return None
    parts = sorted(map(_encode, raw.items())) if isinstance(raw, dict) else [_encode(raw)]
    return zlib.crc32("".join(parts).encode())


def passwords_checksum(code: str) -> int:
    """The same for the passwords that `without_passwords` takes out of a task file."""
    found = (*_USER_PASSWORD.finditer(code), *_PASSWORD_OPTION.finditer(code))
    return zlib.crc32(ascii([each[0] for each in found]).encode())


def hide(raw: object) -> object:
    return HIDDEN


def hide_values(raw: Mapping[str, object]) -> object:
    return dict.fromkeys(raw, HIDDEN)


def hide_in_target(raw: Mapping[str, Any]) -> object:
    """Returns `raw` itself if it is shown whole, so that it needs no checksum."""
    target = {name: value for name, value in raw.items() if value is not None}
    hidden: dict[str, object] = {}
    if "headers" in target:
        hidden["headers"] = hide_values(target["headers"])
    if "key" in target and "args" in target:  # a handler's, which may be personal data
        hidden["args"] = HIDDEN
    if "body" in target:
        hidden["body"] = HIDDEN
    return target | hidden if hidden or len(target) < len(raw) else raw


def shown_as_disabled(shown: str) -> str:
    return _encode(json.loads(shown) | {"enabled": [False, "an edit that was otherwise rejected"]})

"""What a task's key may be."""

from __future__ import annotations

from ngnd.core.definitions import values as v
from ngnd.core.problem import SOURCE_KEY, InvalidError

MAX_KEY_CHARS = 100


def check_key(key: str) -> str:
    """Return `key` if a task may have it."""
    if len(key) > MAX_KEY_CHARS:
        raise InvalidError(f"is over {MAX_KEY_CHARS} characters; give a shorter `key`")
    if key.isdigit():
        raise InvalidError(f"{key} would be taken for a run's number; give a `key` with a letter")
    if key in (SOURCE_KEY, "*"):
        raise InvalidError(f"{key} has a meaning of its own; give another `key`")
    if key != key.strip():
        raise InvalidError("starts or ends with a space; take it out")
    return key


KEY = v.LINE.then(check_key)

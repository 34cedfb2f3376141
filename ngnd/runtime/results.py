"""What users' code returned or raised, in a form that the history can hold."""

from __future__ import annotations

import json
import os
import sys

from ngnd.core.messages import MAX_RESULT
from ngnd.core.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_DEPTH = 100
MAX_DETAIL = 200_000  # characters: the supervisor masks secrets first, then keeps far fewer
INFINITY = float("inf")


def storable(value: object) -> Any:
    """`value` as strict JSON can say it. Raises if it is too large or too deep to keep."""
    result = _plain(value, MAX_DEPTH)
    if (size := len(json.dumps(result))) > MAX_RESULT:
        raise ValueError(f"it is {size} bytes as JSON, and the limit is {MAX_RESULT}")
    return result


def _plain(value: Any, room: int) -> Any:
    if isinstance(value, str):
        return printable(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if -INFINITY < value < INFINITY else None
    if not room:
        raise ValueError(f"it holds itself, or is nested over {MAX_DEPTH} deep")
    kind = type(value)
    if hasattr(kind, "keys"):
        keys = value.keys()  # a row of SQLite's iterates over its values
        return {_name(key): _plain(value[key], room - 1) for key in keys}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_plain(item, room - 1) for item in value]
    if hasattr(kind, "__dataclass_fields__"):
        from dataclasses import fields

        return {field.name: _plain(getattr(value, field.name), room - 1) for field in fields(value)}
    return printable(value.isoformat() if hasattr(kind, "isoformat") else str(value))


def _name(key: object) -> str:
    plain = _plain(key, MAX_DEPTH)
    return plain if isinstance(plain, str) else json.dumps(plain)


def describe(error: BaseException) -> str:
    try:
        text = str(error)[:MAX_DETAIL]
    except Exception:
        text = ""
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def trace(error: BaseException) -> str:
    """The traceback, less the frames of ngnd and of the machinery that it calls through."""
    from traceback import TracebackException

    hidden = [os.path.dirname(os.path.dirname(__file__)) + "/", "<frozen importlib"]
    if "asyncio" in sys.modules:
        hidden.append(sys.modules["asyncio"].__path__[0] + "/")
    report = TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [at for at in part.stack if not at.filename.startswith(tuple(hidden))]
        pending += filter(None, (part.__cause__, part.__context__))
        pending += getattr(part, "exceptions", None) or ()
    return "".join(report.format()).rstrip()

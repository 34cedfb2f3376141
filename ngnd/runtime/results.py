"""What users' code returned or raised, in a form that the history can hold."""

from __future__ import annotations

import json
import os
import sys

from ngnd.core.messages import MAX_RESULT_BYTES
from ngnd.core.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_DEPTH = 100
MAX_DETAIL_CHARS = 200_000  # the supervisor masks secrets first, then keeps far fewer
INFINITY = float("inf")


def storable(value: object) -> Any:
    """`value` in a form that strict JSON can hold. Raises if it is too large or too deep."""
    result = _to_json_value(value, MAX_DEPTH)
    if (size := len(json.dumps(result))) > MAX_RESULT_BYTES:
        raise ValueError(f"it is {size} bytes as JSON, and the limit is {MAX_RESULT_BYTES}")
    return result


def _to_json_value(value: Any, depth_left: int) -> Any:
    if isinstance(value, str):
        return printable(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if -INFINITY < value < INFINITY else None
    if not depth_left:
        raise ValueError(f"it holds itself, or is nested over {MAX_DEPTH} deep")
    kind = type(value)
    if hasattr(kind, "keys"):
        keys = value.keys()  # a row of SQLite's iterates over its values
        return {_to_json_key(key): _to_json_value(value[key], depth_left - 1) for key in keys}
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_to_json_value(item, depth_left - 1) for item in value]
    if hasattr(kind, "__dataclass_fields__"):
        from dataclasses import fields

        return {
            field.name: _to_json_value(getattr(value, field.name), depth_left - 1)
            for field in fields(value)
        }
    plain = _from_library_type(value)
    if type(plain) is not kind:
        return _to_json_value(plain, depth_left - 1)
    return printable(value.isoformat() if hasattr(kind, "isoformat") else str(value))


def _from_library_type(value: Any) -> Any:
    """A value of NumPy's or pydantic's as plain Python, and any other as it is."""
    kind = type(value)
    if hasattr(kind, "tolist"):
        # `tolist` would turn a time in nanoseconds into a bare number.
        is_time = getattr(getattr(value, "dtype", None), "kind", None) == "M"
        return (value.astype(str) if is_time else value).tolist()
    if hasattr(kind, "model_dump"):
        return value.model_dump()
    if hasattr(kind, "__fields__") and hasattr(kind, "dict"):  # pydantic 1
        return value.dict()
    return value


def _to_json_key(key: object) -> str:
    plain = _to_json_value(key, MAX_DEPTH)
    return plain if isinstance(plain, str) else json.dumps(plain)


def describe(error: BaseException) -> str:
    """The error's type and message."""
    try:
        text = str(error)[:MAX_DETAIL_CHARS]
    except Exception:
        text = ""
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def trace(error: BaseException) -> str:
    """The traceback, without the frames of ngnd, importlib and asyncio."""
    from traceback import TracebackException

    hidden = [os.path.dirname(os.path.dirname(__file__)) + "/", "<frozen importlib"]
    if "asyncio" in sys.modules:
        hidden.append(sys.modules["asyncio"].__path__[0] + "/")
    report = TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [
            frame for frame in part.stack if not frame.filename.startswith(tuple(hidden))
        ]
        pending += filter(None, (part.__cause__, part.__context__))
        pending += getattr(part, "exceptions", None) or ()
    return "".join(report.format()).rstrip()

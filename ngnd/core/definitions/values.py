"""The types of value that fields and settings take. Each reads a value and describes itself.

No message here repeats text, which may be a secret: only numbers, durations and fixed words.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ngnd.core.definitions.located import FieldError, LocatedDict, YamlNull
from ngnd.core.problem import InvalidError
from ngnd.core.suggest import did_you_mean
from ngnd.core.units import MAX_DURATION_MS, parse_duration, parse_size

MAX_TEXT_BYTES = 131_000  # Linux takes no longer argument or variable
MAX_LONG_TEXT_BYTES = 1 << 20
MAX_ITEMS = 1000

NO_BREAK_SPACE = "the line has a no-break space, as pasted text can; type a plain one"

_MAX_CACHED_CHARS = 100  # longer values are seldom repeated

# Fields, and the text with which YAML's null is a real value for them.
_MEANINGFUL_NULLS = (("cwd", "~"), ("description", ""))

Schema = dict[str, Any]


class ValueType(NamedTuple):
    """A type of value: the function that checks and converts it, and its JSON Schema."""

    read: Callable[[Any, bool], Any]  # the value as written, and whether a person wrote it
    schema: Schema

    def then(self, convert: Callable[[Any], Any]) -> ValueType:
        """This type, with `convert` applied to each value that it reads."""
        read = self.read
        return ValueType(lambda raw, handwritten: convert(read(raw, handwritten)), self.schema)

    def cached(self) -> ValueType:
        """This type, with short values cached. Only for results that are immutable."""
        read = self.read
        read_cached = lru_cache(maxsize=256, typed=True)(read)

        def read_maybe_cached(raw: Any, handwritten: bool) -> Any:
            is_small = type(raw) is int or (type(raw) is str and len(raw) <= _MAX_CACHED_CHARS)
            return read_cached(raw, handwritten) if is_small else read(raw, handwritten)

        return ValueType(read_maybe_cached, self.schema)


# Returns an equal value that was seen lately, so that thousands of tasks hold one copy of it.
intern_value: Callable[[Any], Any] = lru_cache(maxsize=512)(lambda value: value)


def is_null(raw: object) -> bool:
    return raw is None or type(raw) is YamlNull


_TYPE_NAMES = {
    dict: "a mapping",
    list: "a list",
    tuple: "a list",
    bool: "true or false",  # before int, of which it is a subclass
    str: "text",
    int: "a number",
    float: "a fraction",
}


def _describe_type(raw: object) -> str:
    for python_type, name in _TYPE_NAMES.items():
        if isinstance(raw, python_type):
            return name
    return "this"


def text(raw: object, handwritten: bool = True, limit: int = MAX_TEXT_BYTES) -> str:
    """Any text. A whole number is taken as its digits."""
    if type(raw) is str and len(raw) <= _MAX_CACHED_CHARS and raw.isprintable():
        return intern_value(raw)  # type: ignore[no-any-return]
    if type(raw) is int and abs(raw) < 1 << 64:
        return str(raw)
    if not isinstance(raw, str):
        raise InvalidError(f"needs text, not {_describe_type(raw)}; put the value in quotes")
    if "\0" in raw:
        raise InvalidError("has a NUL character; take it out")
    try:
        size = len(raw) if raw.isascii() else len(raw.encode())
    except UnicodeEncodeError:
        raise InvalidError("is not valid Unicode; save it as UTF-8") from None
    if size > limit:
        raise InvalidError(f"is over {limit:,} bytes; keep it in a file of its own")
    return str(raw)


def line(raw: object, handwritten: bool = True) -> str:
    """Text on one line, not empty."""
    value = text(raw, limit=8192)
    if not value.strip():
        raise InvalidError("is empty; give it a value, or leave it out")
    if not value.isprintable():
        raise InvalidError("has a line break or an invisible character; take it out")
    return value


_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def flag(raw: object, handwritten: bool = True) -> bool:
    if isinstance(raw, str | int) and (word := str(raw).strip().lower()) in _BOOLEANS:
        return _BOOLEANS[word]
    raise InvalidError("must be true or false")


def _as_integer(raw: object) -> int | None:
    if isinstance(raw, str):
        return int(raw) if re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", raw) else None
    if isinstance(raw, float) and raw.is_integer():
        raw = int(raw)
    return raw if type(raw) is int and abs(raw) < 10**18 else None


def integer(minimum: int, maximum: int) -> ValueType:
    def read(raw: object, handwritten: bool) -> int:
        if (number := _as_integer(raw)) is None or not minimum <= number <= maximum:
            raise InvalidError(f"must be a whole number from {minimum} to {maximum}")
        return number

    return ValueType(read, {"type": "integer", "minimum": minimum, "maximum": maximum})


def _quantity(
    parse: Callable[[str], int], units: str, range_error: Callable[[int], str | None]
) -> ValueType:
    """A number with its unit, or in a row a bare one. `units` are those that errors suggest."""

    def read(raw: object, handwritten: bool) -> int:
        amount = _as_integer(raw)
        if amount is None:
            amount = parse(line(raw).strip())
        elif handwritten and amount > 0:
            advice = " or ".join(f"{amount}{unit}" for unit in units)
            raise InvalidError(f"{amount} has no unit; write {advice}")
        if message := range_error(amount):
            raise InvalidError(message)
        return amount

    return ValueType(read, {"type": "string", "pattern": r"^\s*[0-9.]+\s*[A-Za-z]"}).cached()


def duration(minimum: int = 1) -> ValueType:
    def range_error(millis: int) -> str | None:
        return (
            None
            if minimum <= millis <= MAX_DURATION_MS
            else f"must be from {minimum}ms to 100 years"
        )

    return _quantity(parse_duration, "sm", range_error)


def size(minimum: int, maximum: int = 1 << 60) -> ValueType:
    def range_error(count: int) -> str | None:
        if count < minimum:
            return f"must be at least {minimum:,} bytes"
        return f"must be at most {maximum:,} bytes" if count > maximum else None

    return _quantity(parse_size, "MG", range_error)


def choice(*words: str) -> ValueType:
    """One of a few words, in any letter case."""
    known = {word.lower(): word for word in words}

    def read(raw: object, handwritten: bool) -> str:
        word = raw.strip().lower() if isinstance(raw, str) else ""
        if word not in known:
            listed = f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]
            raise InvalidError(f"must be {listed}{did_you_mean(word, words)}")
        return known[word]

    return ValueType(read, {"enum": list(words)})


def or_none(kind: ValueType) -> ValueType:
    """`kind`, or the word `none`, which is read as None and so overrides a default."""

    def read(raw: object, handwritten: bool) -> Any:
        is_none = isinstance(raw, str) and raw.strip().lower() == "none"
        return None if is_none else kind.read(raw, handwritten)

    return ValueType(read, {"anyOf": [kind.schema, {"const": "none"}]})


def items(
    kind: ValueType, raw: Any, handwritten: bool, maximum: int = MAX_ITEMS
) -> tuple[Any, ...]:
    """Read a list whose items are all of one type."""
    if not isinstance(raw, (list, tuple)):
        raise InvalidError(f"needs a list, not {_describe_type(raw)}; write it as [a, b]")
    if len(raw) > maximum:
        raise InvalidError(f"has over {maximum:,} items")
    found = []
    try:
        for item in raw:
            found.append(kind.read(item, handwritten))
    except InvalidError as error:
        raise FieldError.below(len(found), error) from None
    return tuple(found)


def one_or_many(kind: ValueType, maximum: int = MAX_ITEMS) -> ValueType:
    """One value or a list of them, read as a tuple without duplicates."""

    def read(raw: object, handwritten: bool) -> tuple[Any, ...]:
        if isinstance(raw, list | tuple):
            return tuple(dict.fromkeys(items(kind, raw, handwritten, maximum)))
        return (kind.read(raw, handwritten),)

    return ValueType(read, {"anyOf": [kind.schema, {"type": "array", "items": kind.schema}]})


def not_empty(values: Collection[Any]) -> Collection[Any]:
    if not values:
        raise InvalidError("is an empty list; name at least one, or leave it out")
    return values


def either(plain: ValueType, mapping: ValueType) -> ValueType:
    """A short form, or a mapping that spells it out."""

    def read(raw: object, handwritten: bool) -> Any:
        return (mapping if isinstance(raw, dict) else plain).read(raw, handwritten)

    return ValueType(read, {"anyOf": [plain.schema, mapping.schema]})


def read_nested(name: str | int, kind: ValueType, raw: object, handwritten: bool) -> Any:
    """Read a value that is inside another, adding `name` to any error's path."""
    try:
        return kind.read(raw, handwritten)
    except InvalidError as error:
        raise FieldError.below(name, error) from None


def duplicate_name_errors(raw: object) -> Iterator[FieldError]:
    if isinstance(raw, LocatedDict) and raw.repeats:
        for name, again in raw.repeats.items():
            where = f", on lines {raw.lines[name]} and {again}" if again else ""
            yield FieldError(_path_if_safe(name), f"is given twice{where}; keep one", again or None)


def _path_if_safe(name: object) -> tuple[str, ...]:
    """The path for an error about `name`; empty if it may be a secret in the wrong place."""
    return (name,) if isinstance(name, str) and re.fullmatch(r"[\w-]{1,40}", name) else ()


def unknown_name_error(
    raw: object, name: object, known: Collection[str], hint: str = ""
) -> FieldError:
    at = raw.lines.get(str(name)) if isinstance(raw, LocatedDict) else None
    if "\xa0" in str(name):
        return FieldError((), NO_BREAK_SPACE, at)
    if not _path_if_safe(name):
        return FieldError((), "this is not a known name; write `name: value`, with a space", at)
    hint = hint or did_you_mean(str(name), known) or f"; there are {', '.join(known)}"
    return FieldError(_path_if_safe(name), f"is not known{hint}", at)


def read_field(name: str, kind: ValueType, raw: object, handwritten: bool) -> Any:
    """Read the value of a named field, which must not be blank."""
    if is_null(raw) and (name, raw) not in _MEANINGFUL_NULLS:
        raise FieldError((name,), "has no value; give it one, or leave it out")
    return read_nested(name, kind, raw, handwritten)


def record(parts: Mapping[str, ValueType], required: Collection[str] = ()) -> ValueType:
    """A mapping with fixed names. In a row, null is the same as leaving a name out."""

    def read(raw: object, handwritten: bool) -> dict[str, Any]:
        if not isinstance(raw, dict):
            raise InvalidError(f"needs a mapping of {', '.join(parts)}; not {_describe_type(raw)}")
        for error in duplicate_name_errors(raw):
            raise error
        values = {}
        for name, value in raw.items():
            if name not in parts:
                raise unknown_name_error(raw, name, parts)
            if handwritten or value is not None:
                values[name] = read_field(name, parts[name], value, handwritten)
        for name in required:
            if name not in values:
                raise FieldError((), f"needs `{name}`", getattr(raw, "line", None))
        return values

    schema = {"type": "object", "additionalProperties": False, "required": list(required)}
    return ValueType(
        read, schema | {"properties": {name: kind.schema for name, kind in parts.items()}}
    )


def variants(records: Mapping[str, ValueType]) -> ValueType:
    """A mapping whose `type` says which record it is."""
    types = choice(*records)

    def read(raw: object, handwritten: bool) -> Any:
        if not isinstance(raw, dict) or "type" not in raw:
            raise InvalidError(f"needs a mapping with a `type`: {', '.join(records)}")
        return records[read_nested("type", types, raw["type"], handwritten)].read(raw, handwritten)

    return ValueType(read, {"anyOf": [kind.schema for kind in records.values()]})


def mapping(pattern: str, rule: str, kind: ValueType) -> ValueType:
    """A mapping whose names are the user's own."""

    def read(raw: object, handwritten: bool) -> dict[str, Any]:
        if not isinstance(raw, dict):
            raise InvalidError(f"needs a mapping, not {_describe_type(raw)}; write NAME: value")
        if len(raw) > MAX_ITEMS:
            raise InvalidError(f"has over {MAX_ITEMS:,} names")
        for error in duplicate_name_errors(raw):
            raise error
        for name, value in raw.items():
            at = raw.lines.get(name) if isinstance(raw, LocatedDict) else None
            if not isinstance(name, str) or not re.fullmatch(pattern, name):
                raise FieldError((), f"a name may have only {rule}; write NAME: value", at)
            if value is None or (is_null(value) and not value):
                advice = 'quote a value that has , or # in it, and write "" for an empty one'
                raise FieldError((), f"a name has no value; {advice}", at)
        return {
            text(name): read_nested(name, kind, value, handwritten) for name, value in raw.items()
        }

    schema = {"type": "object", "propertyNames": {"pattern": f"^{pattern}$"}}
    return ValueType(read, schema | {"additionalProperties": kind.schema})


def web_url(raw: object, handwritten: bool = True) -> str:
    from urllib.parse import urlsplit  # slow to import, and `ngn list` loads this module

    url = line(raw).strip()
    try:
        parts = urlsplit(re.sub(r"\$\{\w+\}", "1", url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url:
        raise InvalidError("is not a URL; write http://HOST/PATH or https://..., with no spaces")
    return url


def _header_value(raw: object, handwritten: bool) -> str:
    value = text(raw, limit=16_384).strip()
    if not re.fullmatch(r"[\t -~]*", value):
        raise InvalidError("may have only ASCII on one line; encode the rest")
    return value


_SCALAR = {"type": ["string", "number", "boolean"]}
TEXT = ValueType(text, _SCALAR)
LONG_TEXT = ValueType(lambda raw, handwritten: text(raw, limit=MAX_LONG_TEXT_BYTES), _SCALAR)
LINE = ValueType(line, {"type": "string", "minLength": 1})
FLAG = ValueType(flag, {"type": "boolean"}).cached()
URL = ValueType(web_url, {"type": "string", "pattern": "^https?://"})
HEADERS = mapping(
    r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,200}", "letters, digits and -", ValueType(_header_value, _SCALAR)
)

"""The forms in which programs write a secret, and finding them in text.

A pattern takes milliseconds to compile, so each waits until a plain search shows that it may match.
"""

from __future__ import annotations

import binascii
import functools
import itertools
import math
import re
from collections.abc import Iterator

Span = tuple[int, int]

_MIN_LINE_CHARS = 8  # shorter lines of a multi-line secret, such as a brace, are not masked alone
_MIN_ENCODED_BYTES = 8  # the base64 or hex of a shorter secret would turn up by chance
_MAX_PATTERN_CHARS = 256  # a longer secret is matched in pieces
_MAX_BYTES_PER_BYTE = 32  # enough for a colour code before each character, in a short secret

# Quoting adds these around other characters. A run of them matches any run that is long enough.
_QUOTING = "\\'\"$"
_MAX_QUOTING_GROWTH = 12
_SHORT_ESCAPES = dict(zip("\a\b\t\n\v\f\r\x1b", "abtnvfre", strict=True))
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_ESCAPED_LETTER = (
    r"(?i)(?:%|\\x|\\u00|&#x)(?:3\d|[46][1-9a-f]|[57][\da])|\\(?:06|07|1[0-7])[0-7]|&#\d\d\d?;"
)
_BRACKETS = "{}[],"

_MIN_WRAPPED_CHARS = 60  # base64, openssl and xxd -p write lines of at least this many
_WRAPPED_LINE_END = rf"[A-Za-z0-9+/_-]{{{_MIN_WRAPPED_CHARS}}}"
_WRAPPED_END_CHARS = 8
# An encoded form is found without its first characters, which end many lines by chance.
_OPTIONAL_CHARS = 2


class SecretForms:
    """Finds one secret: as it is, with any characters escaped or quoted, or in base64 or hex."""

    def __init__(self, secret: str) -> None:
        data = secret.encode(errors="surrogateescape")
        self.longest_bytes = min(_MAX_BYTES_PER_BYTE * len(data), 4 * len(data) + 4096)
        lines = [line.strip() for line in secret.strip().split("\n")]
        long_lines = [line for line in lines if len(line) >= _MIN_LINE_CHARS]
        texts = {secret, secret.strip() or secret, *long_lines}
        is_short = len(secret) <= _MAX_PATTERN_CHARS
        self._texts = [
            _EscapedText(piece, may_escape_letters=is_short)
            for text in texts
            for piece in _pieces(text)
        ]
        # Long lines are masked one by one. Short ones are masked only together with the others.
        has_short_line = any(0 < len(line.strip(_BRACKETS)) < _MIN_LINE_CHARS for line in lines)
        self._leading_lines = [
            _EscapedText(line[-_MAX_PATTERN_CHARS:], may_escape_letters=False)
            for line in (lines[:-1] if has_short_line else ())
        ]
        self._encoded = set(_encoded_forms(data)) if len(data) >= _MIN_ENCODED_BYTES else set()

    def find(self, text: str) -> Iterator[Span]:
        has_escapes = "%" in text or "\\" in text or "&#" in text
        has_escaped_letters = has_escapes and re.search(_ESCAPED_LETTER, text) is not None
        for each in self._texts:
            yield from each.find(text, has_escaped_letters=has_escaped_letters)
        unwrapped = text.replace("\n", "")
        for form in self._encoded:
            start, rest = form[:_OPTIONAL_CHARS], form[_OPTIONAL_CHARS:]
            if rest in unwrapped:
                for found in re.finditer(f"(?:{_wrapped(start)}\n?)?{_wrapped(rest)}", text):
                    yield found.span()

    def may_continue(self, line: str) -> bool:
        """Whether the secret could run from this whole line on into the next."""
        if any(each.ends(line) for each in self._leading_lines):
            return True
        if not re.fullmatch(_WRAPPED_LINE_END, line[-_MIN_WRAPPED_CHARS:]):
            return False
        ends = tuple(line[-count:] for count in range(_OPTIONAL_CHARS + 1, _WRAPPED_END_CHARS + 1))
        return any(form.startswith(ends) or ends[-1] in form for form in self._encoded)


class _EscapedText:
    """Finds a text in which each character is written as itself or as any of its escapes."""

    def __init__(self, text: str, *, may_escape_letters: bool) -> None:
        self._text = text
        self._may_escape_letters = may_escape_letters
        self._words = sorted(re.findall("[A-Za-z0-9]+", text), key=len, reverse=True)
        self._patterns: dict[bool, re.Pattern[str]] = {}  # by whether letters may be escaped

    def find(self, text: str, *, has_escaped_letters: bool) -> Iterator[Span]:
        letters = has_escaped_letters and self._may_escape_letters
        if letters or all(word in text for word in self._words):
            if letters not in self._patterns:
                self._patterns[letters] = re.compile(_pattern(self._text, escape_letters=letters))
            for found in self._patterns[letters].finditer(text):
                yield found.span()

    def ends(self, line: str) -> bool:
        """Whether only quoting and spaces follow this text in the line."""
        filler = f"{_QUOTING} \t"
        if not self._text:
            return not line.strip(filler)
        spans = self.find(line, has_escaped_letters=False)
        return any(not line[end:].strip(filler) for _, end in spans)


def _wrapped(text: str) -> str:
    return "\n?".join(map(re.escape, text))


def _pieces(text: str) -> list[str]:
    size = math.ceil(len(text) / math.ceil(len(text) / _MAX_PATTERN_CHARS))
    return [text[start : start + size] for start in range(0, len(text), size)]


def _pattern(text: str, *, escape_letters: bool) -> str:
    """Runs of quoting characters are matched as a whole, or backtracking would be exponential."""
    parts = []
    previous = None  # the character before, unless it was one of `_QUOTING`
    for is_quoting, group in itertools.groupby(text, _QUOTING.__contains__):
        characters = list(group)
        if is_quoting:
            parts.append(_quoting_run(len(characters)))
            previous = None
            continue
        for character in characters:
            if previous and not (_is_letter(previous) and _is_letter(character)):
                parts.append(_quoting_run(0))
            is_literal = _is_letter(character) and not escape_letters
            parts.append(character if is_literal else f"(?:{_spellings(character)})")
            previous = character
    return "".join(parts)


def _is_letter(character: str) -> bool:
    """Encoders seldom touch ASCII letters and digits."""
    return character.isascii() and character.isalnum()


def _quoting_run(count: int) -> str:
    one = (
        r"""[\\'"$]|(?i:(?:%(?:25)?|\\x|\\u00)(?:2[247]|5c)|\\0(?:4[247])|\\134"""
        r"|&(?:amp;)?(?:quot|apos|#0*(?:3[469]|92)|#x0*(?:2[247]|5c));)"
    )
    return f"(?:{one}){{{count},{_MAX_QUOTING_GROWTH * (count + 1)}}}"


@functools.cache
def _spellings(character: str) -> str:
    """One character as URLs, JSON, Python, C, the shell, HTML and XML write it, once or twice."""
    data, code = character.encode(errors="surrogateescape"), ord(character)
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    backslash = r"(?:\\{1,4}|%5c)"
    entities = [f"#0*{code}", f"#x0*{code:x}", *_ENTITIES.get(character, "").split()]
    escapes = [
        "".join(f"(?:%(?:25)?{byte:02x}|{backslash}(?:x{byte:02x}|{byte:03o}))" for byte in data),
        "".join(f"{backslash}u{unit}" for unit in units),
        f"&(?:amp;)?(?:{'|'.join(entities)});",
    ]
    if code > 0x7F:
        escapes.append(rf"{backslash}(?:x{code:02x}|U{code:08x}|u\{{{code:x}\}})")
    if character in _SHORT_ESCAPES:
        escapes.append(backslash + _SHORT_ESCAPES[character])
    if character == " ":
        escapes.append(r"\+|%2b")
    # Escapes come first, so that all of `%25` or `&amp;` is masked at a secret's end.
    literal = r"\r?\n" if character == "\n" else re.escape(character)
    return f"(?i:{'|'.join(escapes)})|{literal}"


def _encoded_forms(data: bytes) -> Iterator[str]:
    yield from (data.hex(), data.hex().upper())
    # After other bytes, as in `user:password`, base64 has three alignments. The characters at
    # either end, which also depend on the neighbouring bytes, are left out.
    for offset in range(3):
        text = binascii.b2a_base64(bytes(offset) + data).decode()
        text = text[math.ceil(offset * 4 / 3) : (offset + len(data)) * 4 // 3]
        yield from (text, text.replace("+", "-").replace("/", "_"))

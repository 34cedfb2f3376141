"""Keeping secrets out of whatever a job prints or returns."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

MASK = b"***"
SHORTEST_LINE = 8  # a shorter line of a long secret, such as a brace, gives nothing away


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        forms = {form.encode(errors="surrogateescape") for s in secrets for form in _forms(s)}
        self._forms = sorted(filter(None, forms), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms))) if self._forms else None

    def stream(self, data: bytes) -> tuple[bytes, bytes]:
        """What is safe to pass on, and what to hold since it may be the start of a secret."""
        if self._pattern is None:
            return data, b""
        cut = min(_unfinished(data, form) for form in self._forms)
        parts, done = list[bytes](), 0
        for found in self._pattern.finditer(data):
            if found.start() >= cut:
                break
            parts += (data[done : found.start()], MASK)
            done = found.end()
        cut = max(cut, done)
        return b"".join((*parts, data[done:cut])), data[cut:]

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK, data) if self._pattern else data

    def text(self, text: str) -> str:
        return self.whole(text.encode(errors="replace")).decode(errors="replace")

    def value(self, value: Any) -> Any:
        """A JSON value, with every string and number in it masked."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        masked = self.text(str(value))
        return value if masked == str(value) else masked


def _forms(secret: str) -> Iterable[str]:
    """A secret as it is, and as programs commonly quote it."""
    from urllib.parse import quote

    for form in (secret, secret.strip()):
        yield from (form, json.dumps(form)[1:-1], repr(form)[1:-1])
        yield quote(form, safe="", errors="surrogateescape")
    yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= SHORTEST_LINE)


def _unfinished(data: bytes, secret: bytes) -> int:
    """Where the longest end of `data` that could still grow into `secret` begins."""
    at = max(0, len(data) - len(secret) + 1)
    while (at := data.find(secret[:1], at)) >= 0:
        if secret.startswith(data[at:]):
            return at
        at += 1
    return len(data)

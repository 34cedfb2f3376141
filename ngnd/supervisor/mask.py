"""Keeping secrets out of whatever a job prints or returns."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

_MASK = b"***"
_MIN_LINE_CHARS = 8  # shorter lines of a multi-line secret, such as a brace, are not masked


class Masker:
    """Replaces secrets, and their common quoted forms, with three asterisks."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: set[str] = set()
        self._forms: list[bytes] = []
        self._pattern: re.Pattern[bytes] | None = None
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        if not (new_secrets := set(secrets) - self._secrets):
            return
        self._secrets |= new_secrets
        new_forms = {
            form.encode(errors="surrogateescape")
            for secret in new_secrets
            for form in _written_forms(secret)
        }
        # The longest first, since one form may begin with another.
        self._forms = sorted(filter(None, new_forms.union(self._forms)), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms))) if self._forms else None

    def mask_stream(self, data: bytes) -> tuple[bytes, bytes]:
        """The masked data, and its end to feed again later if that may be the start of a secret."""
        if self._pattern is None:
            return data, b""
        cut = min(_partial_match_start(data, form) for form in self._forms)
        parts, done = list[bytes](), 0
        for found in self._pattern.finditer(data):
            if found.start() >= cut:
                break
            parts += (data[done : found.start()], _MASK)
            done = found.end()
        cut = max(cut, done)
        return b"".join((*parts, data[done:cut])), data[cut:]

    def mask_bytes(self, data: bytes) -> bytes:
        return self._pattern.sub(_MASK, data) if self._pattern else data

    def mask_text(self, text: str) -> str:
        return self.mask_bytes(text.encode(errors="replace")).decode(errors="replace")

    def mask_json(self, value: Any) -> Any:
        """A JSON value, with every string and number in it masked."""
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self.mask_text(key): self.mask_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_json(item) for item in value]
        masked = self.mask_text(str(value))
        return value if masked == str(value) else masked


def _written_forms(secret: str) -> Iterable[str]:
    """A secret as it is, and as programs commonly quote it."""
    from urllib.parse import quote  # loaded only for a run with secrets, to save memory

    for form in (secret, secret.strip()):
        yield from (form, json.dumps(form)[1:-1], repr(form)[1:-1])
        yield quote(form, safe="", errors="surrogateescape")
    yield from (
        line.strip() for line in secret.splitlines() if len(line.strip()) >= _MIN_LINE_CHARS
    )


def _partial_match_start(data: bytes, secret: bytes) -> int:
    """Where the longest end of `data` that could still grow into `secret` begins."""
    at = max(0, len(data) - len(secret) + 1)
    while (at := data.find(secret[:1], at)) >= 0:
        if secret.startswith(data[at:]):
            return at
        at += 1
    return len(data)

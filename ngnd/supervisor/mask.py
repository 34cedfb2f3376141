"""Keeping secrets out of whatever a job prints or returns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ngnd.core.terminal_text import plain_text, styled_text, without_colours
from ngnd.supervisor.secret_forms import SecretForms

_MASK = "***"


class Masker:
    """Replaces secrets, however they are quoted, escaped or coloured, with three asterisks."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: dict[str, SecretForms] = {}
        self.longest_form_bytes = 0  # 0 while there are no secrets
        self._has_controls = False  # whether `styled_text` would break a secret up
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if secret and secret not in self._secrets:
                forms = self._secrets[secret] = SecretForms(secret)
                self.longest_form_bytes = max(self.longest_form_bytes, forms.longest_bytes)
                self._has_controls |= plain_text(secret) != secret

    def clean_output(self, data: bytes) -> bytes:
        """Output as it is kept: masked, with no redrawn lines and no sequences but colours."""
        styled = self._styled(_decode(data))
        if self._secrets:
            if (plain := without_colours(styled)) != styled:
                styled = self._mask_across_colours(styled, plain)
            styled = self._mask(styled)
        return styled.encode(errors="surrogateescape")

    def _styled(self, text: str) -> str:
        """Mask after this, since taking sequences out can put a secret together."""
        return styled_text(self._mask(text) if self._has_controls else text)

    def _mask_across_colours(self, styled: str, plain: str) -> str:
        """A line with a secret loses its colours, which may lie within that."""
        masked = self._mask(plain)
        if masked.count("\n") != plain.count("\n"):
            return masked
        lines = zip(styled.split("\n"), plain.split("\n"), masked.split("\n"), strict=True)
        return "\n".join(coloured if old == new else new for coloured, old, new in lines)

    def has_secret(self, data: bytes) -> bool:
        text = _decode(data)
        return bool(self._spans(text) or self._spans_once_plain(text))

    def may_continue(self, line: bytes) -> bool:
        """Whether a secret could run from this whole line on into the next."""
        text = plain_text(_decode(line))
        return any(forms.may_continue(text) for forms in self._secrets.values())

    def mask_text(self, text: str) -> str:
        """Text that is not output. It is changed only if it holds a secret."""
        if self._spans_once_plain(text):
            text = without_colours(self._styled(text))
        return self._mask(text).encode(errors="replace").decode()

    def mask_json(self, value: Any) -> Any:
        """A JSON value, with every string and number in it masked."""
        if not self._secrets:
            return value
        if isinstance(value, dict):
            return {self.mask_text(key): self.mask_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_json(item) for item in value]
        masked = self.mask_text(str(value))
        return value if masked == str(value) else masked

    def _spans(self, text: str) -> list[tuple[int, int]]:
        return sorted(span for forms in self._secrets.values() for span in forms.find(text))

    def _spans_once_plain(self, text: str) -> list[tuple[int, int]]:
        if not self._secrets or (plain := plain_text(text)) == text:
            return []
        return self._spans(plain)

    def _mask(self, text: str) -> str:
        """Secrets that overlap share one mask, so that no part of either is left."""
        parts, done = list[str](), 0
        for start, end in self._spans(text):
            if start >= done:
                parts += (text[done:start], _MASK)
            done = max(done, end)
        return "".join((*parts, text[done:]))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")

"""Guessing what a mistyped name was meant to be."""

from __future__ import annotations

from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of an error message, or nothing if no choice is close."""
    from difflib import get_close_matches

    by_letters = {_letters(choice): choice for choice in choices}
    close = get_close_matches(_letters(word[:200]), by_letters, n=1, cutoff=0.7)
    return f"; did you mean {by_letters[close[0]]}?" if close else ""


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")

"""Guessing what a mistyped name was meant to be."""

from __future__ import annotations

from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of an error message, or nothing if no choice is close."""
    choice = closest(word, choices)
    return "" if choice is None else f"; did you mean {choice}?"


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_normalized = {_normalized(choice): choice for choice in choices}
    close = get_close_matches(_normalized(word[:200]), by_normalized, n=1, cutoff=0.7)
    return by_normalized[close[0]] if close else None


def _normalized(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")

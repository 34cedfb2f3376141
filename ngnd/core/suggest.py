"""Guessing what a mistyped name was meant to be."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of an error message, or nothing if no choice is close."""
    choice = closest(word, choices)
    return "" if choice is None else f"; did you mean {choice}?"


def did_you_mean_task(key: str, keys: Sequence[str]) -> str:
    """People leave out a key's folder, or add its file's folder and extension."""
    stem = os.path.splitext(os.path.basename(key))[0]
    same_stem = [each for each in keys if each.rpartition("/")[2] == stem]
    return f"; did you mean {same_stem[0]}?" if same_stem else did_you_mean(key, keys)


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_normalized = {_normalized(choice): choice for choice in choices}
    close = get_close_matches(_normalized(word[:200]), by_normalized, n=1, cutoff=0.7)
    return by_normalized[close[0]] if close else None


def _normalized(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")

"""Matching a value against a user's regular expression, in bounded time.

`re` backtracks, so `(a+)+b` can take years, and it cannot be interrupted outside the main thread.
Here `re` only parses the pattern and tests single characters. The match moves a set of positions
in the value through the pattern, as a bit mask, so it tries all the ways through at once.
"""

from __future__ import annotations

import re
import warnings
from functools import lru_cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from ngnd.core.problem import InvalidError

MAX_PATTERN_CHARS = 500
_MAX_NESTING = 20
_MAX_STEPS = 100_000  # some tens of milliseconds

_CHARACTER_OPS = (_parser.LITERAL, _parser.NOT_LITERAL, _parser.ANY, _parser.IN)
_REPEAT_OPS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)

Nodes = Any  # the parser's sequence of operations, each with its argument


def check_pattern(pattern: str) -> str:
    """Return the pattern, or raise InvalidError if it cannot be used."""
    _parse(pattern)
    return pattern


def matches(pattern: str, value: str) -> bool:
    """Whether the pattern matches the whole value. Raises InvalidError if that is too much work."""
    nodes = _parse(pattern)
    ends = _Matcher(value).advance(nodes, 1, nodes.state.flags)
    return bool(ends >> len(value))


@lru_cache(maxsize=256)
def _parse(pattern: str) -> Nodes:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise InvalidError(f"is over {MAX_PATTERN_CHARS} characters; use a simpler pattern")
    if re.search(r"\[:[a-z]+:\]", pattern):
        raise InvalidError("has a class like [:alpha:], which is not known; write [a-zA-Z]")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise InvalidError(f"is not a regular expression: {error}") from None
    _check_nodes(nodes, 0)
    return nodes


def _check_nodes(nodes: Nodes, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise InvalidError("is nested too deeply; use a simpler pattern")
    for op, argument in nodes:
        if op is _parser.BRANCH:
            for branch in argument[1]:
                _check_nodes(branch, depth + 1)
        elif op is _parser.SUBPATTERN or op in _REPEAT_OPS:
            _check_nodes(argument[-1], depth + 1)
        elif op not in _CHARACTER_OPS and op is not _parser.AT:
            raise InvalidError(
                "may not look ahead or behind, refer back to a group, or be atomic or possessive"
            )


class _Matcher:
    """One match of one value. In a set of positions, bit N is the place before character N."""

    def __init__(self, value: str) -> None:
        self._value = value
        self._steps_left = _MAX_STEPS
        self._positions_by_node: dict[tuple[int, int], int] = {}

    def advance(self, nodes: Nodes, starts: int, flags: int) -> int:
        """Where matches of `nodes` can end, if they begin at `starts`."""
        self._spend(1)
        positions = starts
        for node in nodes.data:
            if not positions:
                break
            self._spend(1)
            op, argument = node
            if op is _parser.BRANCH:
                before, positions = positions, 0
                for branch in argument[1]:
                    positions |= self.advance(branch, before, flags)
            elif op is _parser.SUBPATTERN:
                _, added, removed, inner = argument
                inner_flags = _compiler._combine_flags(flags, added, removed)
                positions = self.advance(inner, positions, inner_flags)
            elif op in _REPEAT_OPS:
                positions = self._repeat(argument, positions, flags)
            else:
                positions &= self._matching_positions(node, flags)
                if op in _CHARACTER_OPS:
                    positions <<= 1
        return positions

    def _repeat(self, argument: tuple[int, int, Nodes], starts: int, flags: int) -> int:
        least, most, nodes = argument
        for _ in range(least):
            before, starts = starts, self.advance(nodes, starts, flags)
            if starts == before:
                break
        reached = new = starts
        for _ in range(most - least):
            new = self.advance(nodes, new, flags) & ~reached
            if not new:
                break
            reached |= new
        return reached

    def _matching_positions(self, node: tuple[Any, Any], flags: int) -> int:
        """Where in the value a single character or an anchor matches."""
        key = id(node), flags  # the parser gives every \w, for one, as the same object
        if key not in self._positions_by_node:
            state = _parser.State()
            state.flags = flags
            compiled = _compiler.compile(_parser.SubPattern(state, [node]))
            starts = [match.start() for match in compiled.finditer(self._value)]
            self._spend(len(starts))
            self._positions_by_node[key] = sum(1 << start for start in starts)
        return self._positions_by_node[key]

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise InvalidError("takes too long to check against its pattern; use a simpler one")

"""Output that was written for a terminal, as the text that a terminal would be left showing."""

from __future__ import annotations

import re
from collections.abc import Iterator

# Patterns are compiled when they are first needed, since most output has no escape sequence.
COLOUR_CODE = r"\x1b\[([0-9;:]{0,64})m"
_OTHER_SEQUENCE = (
    r"\x1b(?:\[(?![0-9;:]{0,64}m)[0-?]*[ -/]*[@-~]"  # cursor movement and erasing
    r"|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, and the address of a link
    r"|[ -/]+[0-~]|[78=>DEMc])"  # character sets, and modes
    r"|[\x07\x0e\x0f]"
)
_TO_FIRST_COLUMN = r"\x1b\[[01]?G"
_CONTROLS = "\x1b\r\b\x07\x0e\x0f"

_COLOUR_NAMES = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
_ATTRIBUTES_ON = {1: "bold", 2: "dim", 3: "italic", 4: "underline"}
_ATTRIBUTES_OFF = {22: ("bold", "dim"), 23: ("italic",), 24: ("underline",)}
_MAX_OPEN_CODES = 8


def styled_text(output: str) -> str:
    """`output` with only the last state of each redrawn line, and no sequences but colours."""
    if not any(control in output for control in _CONTROLS):
        return output
    output = re.sub(_OTHER_SEQUENCE, "", re.sub(_TO_FIRST_COLUMN, "\r", output))
    output = output.replace("\r\n", "\n")
    if "\r" in output or "\b" in output:
        output = "\n".join(map(_last_state, output.split("\n")))
    return output


def without_colours(styled: str) -> str:
    return re.sub(COLOUR_CODE, "", styled) if "\x1b" in styled else styled


def plain_text(output: str) -> str:
    return without_colours(styled_text(output))


def _last_state(line: str) -> str:
    """What follows the last carriage return that any text follows, less what was rubbed out."""
    frames = line.split("\r")
    last = len(frames) - 1
    while last > 0 and not without_colours(frames[last]):
        last -= 1
    line = "".join(frames[last:])
    if "\b" not in line:
        return line
    kept: list[str] = []
    for character in without_colours(line):
        if character != "\b":
            kept.append(character)
        elif kept:
            kept.pop()
    return "".join(kept)


def open_colour_codes(styled: str) -> str:
    """The codes that still apply at the end of `styled`, and so to the text that follows."""
    codes: list[str] = []
    for found in re.finditer(COLOUR_CODE, styled):
        if found[1].strip("0;"):
            codes.append(found[0])
        else:
            codes.clear()
    return "".join(codes[-_MAX_OPEN_CODES:])


def spans(styled: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Pieces of plain text, each with its styles, such as `bold`, `red` or `bg-blue`.

    The names come from a fixed set. Any colour is given as the nearest of the basic eight.
    """
    styles: dict[str, str] = {}
    for index, part in enumerate(re.split(COLOUR_CODE, styled)):
        if index % 2:
            _apply_code(styles, part)
        elif part:
            yield part, tuple(styles.values())


def _apply_code(styles: dict[str, str], code: str) -> None:
    numbers = (int(number or 0) for number in re.split("[;:]+", code))
    for number in numbers:
        kind, colour = divmod(number, 10)
        if number == 0:
            styles.clear()
        elif number in _ATTRIBUTES_ON:
            styles[_ATTRIBUTES_ON[number]] = _ATTRIBUTES_ON[number]
        elif number in _ATTRIBUTES_OFF:
            for name in _ATTRIBUTES_OFF[number]:
                styles.pop(name, None)
        elif kind in (3, 4, 9, 10):  # text, background, and the bright forms of those
            prefix = "bg-" if kind in (4, 10) else ""
            if colour == 9:
                styles.pop(prefix, None)
            else:
                colour = _nearest_basic_colour(numbers) if colour == 8 else colour
                styles[prefix] = prefix + _COLOUR_NAMES[colour]


def _nearest_basic_colour(numbers: Iterator[int]) -> int:
    """Reads `2;R;G;B`, or `5;N` for one of 16 basic colours, a 6x6x6 cube and 24 greys."""
    if next(numbers, 0) == 2:
        channels = [next(numbers, 0) for _ in range(3)]
    elif (index := next(numbers, 0)) < 16:
        return index % 8
    elif index < 232:
        channels = [(index - 16) // place % 6 for place in (36, 6, 1)]
    else:
        return _COLOUR_NAMES.index("white")
    return sum(1 << bit for bit, level in enumerate(channels) if level * 2 > max(channels))

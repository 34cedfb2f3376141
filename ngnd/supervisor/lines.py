"""Where output may be cut into rows of the history, or entries of the journal."""

from __future__ import annotations

MAX_ROW_BYTES = 16 << 10  # a longer line is split
_MAX_COLOUR_CODE_BYTES = 67


def character_boundary(data: bytes, index: int) -> int:
    """An index at or just before `index` that cuts no UTF-8 character or colour code in two."""
    if index >= len(data):
        return len(data)
    escape = data.rfind(b"\x1b[", max(0, index - _MAX_COLOUR_CODE_BYTES), index + 1)
    if escape >= 0 and b"m" not in data[escape:index]:
        return escape
    for cut in range(index, max(index - 4, 0), -1):
        is_continuation_byte = data[cut] & 0xC0 == 0x80
        if not is_continuation_byte:
            return cut
    return index

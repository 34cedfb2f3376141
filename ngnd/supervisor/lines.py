"""Where output may be cut into rows of the history, or entries of the journal."""

from __future__ import annotations

MAX_ROW_BYTES = 16 << 10  # a longer line is split


def character_boundary(data: bytes, index: int) -> int:
    """An index at or just before `index` that does not cut a UTF-8 character in two."""
    if index >= len(data):
        return len(data)
    for cut in range(index, max(index - 4, 0), -1):
        is_continuation_byte = data[cut] & 0xC0 == 0x80
        if not is_continuation_byte:
            return cut
    return index

"""Text from outside, such as a file's name, which may hold what is not text at all."""

# Controls (C0, DEL, C1), what reorders or breaks a line, and bytes that were never text.
UNSAFE_CHARS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def storable(text: str) -> str:
    """With `?` for each lone surrogate, which no database takes. JSON stays JSON."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """With each lone surrogate spelled out, for a person who has to find the file."""
    return text.encode(errors="backslashreplace").decode()

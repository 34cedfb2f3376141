"""Text from outside, such as a file's name, which may hold what is not text at all."""

# Controls (C0, DEL, C1), what reorders or breaks a line, and bytes that were never text.
UNSAFE_CHARS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def storable(text: str) -> str:
    """With `?` for each lone surrogate, which no database takes. JSON stays JSON."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """With each lone surrogate spelled out, for a person who has to find the file."""
    return text.encode(errors="backslashreplace").decode()


def escape_controls(text: str) -> str:
    """`text` with its control characters escaped. Newlines and tabs stay."""
    if text.isprintable():
        return text
    import re  # not at the top: every job imports this module

    return re.sub(UNSAFE_CHARS, lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `escape_controls`, but newlines are escaped too, and tabs become spaces."""
    return escape_controls(text).replace("\n", "\\n").replace("\t", " ")

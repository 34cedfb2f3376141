"""Which kind of database a URL names."""

from __future__ import annotations


def is_postgres(url: str) -> bool:
    return url.startswith(("postgresql://", "postgres://"))


def sqlite_path(url: str) -> str | None:
    """The file of `sqlite:PATH` or `sqlite://PATH`. None for any other URL."""
    path = url.removeprefix("sqlite:").removeprefix("//")
    return path if url.startswith("sqlite:") and path not in ("", ":memory:") else None

"""`ngn help TOPIC`: the manual, for an installation that has no man pages."""

from __future__ import annotations

import pydoc
import re
from pathlib import Path

import ngnd
from ngnd.core.problem import RefusedError
from ngnd.core.suggest import did_you_mean

_FOLDER = Path(ngnd.__file__).with_name("man")  # in a checkout, a link to the top-level folder


def pages_by_topic() -> dict[str, Path]:
    """The topic of `ngn-tasks.7.md` is `tasks`."""
    return {_topic(page.name.rsplit(".", 2)[0]): page for page in sorted(_FOLDER.glob("*.md"))}


def show_page(name: str) -> None:
    """`name` is a topic, or a page as the manual cites it, such as `ngn-tasks(7)`."""
    pages, topic = pages_by_topic(), _topic(name)
    if topic not in pages:
        hint = did_you_mean(topic, pages) or f"; the topics are {', '.join(pages)}"
        raise RefusedError(f"there is no command or topic {name}{hint}")
    pydoc.pager(pages[topic].read_text(encoding="utf-8"))


def _topic(name: str) -> str:
    return re.sub(r"^ngn-|\(\d\)$", "", name.lower())

"""The items of `requires`: units that must be active, and paths that must be mount points."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

from ngnd.core.problem import InvalidError

NETWORK_ONLINE = "network-online.target"
MAX_UNIT_CHARS = 255

_UNIT_TYPES = "service|socket|target|device|mount|automount|swap|timer|path|slice|scope"
_UNIT_PREFIX = r"[\w:.\\-]+(@[\w:.\\@-]+)?"


class Unmet(NamedTuple):
    """Why a requirement is not met now."""

    problem: str  # such as "/srv/nas is not a mount point"
    is_starting: bool = False  # systemd has a job for it


def is_path(requirement: str) -> bool:
    return requirement.startswith("/")


def parse_requirement(text: str) -> str:
    """A normalised path, or a unit's full name. As for systemctl, a bare name is a service's."""
    text = text.strip()
    if is_path(text):
        return posixpath.normpath("/" + text.lstrip("/"))
    if "/" in text:
        raise InvalidError("must be a full path, starting with /")
    typed = re.fullmatch(rf"(.*)\.({_UNIT_TYPES})", text)
    prefix, unit = (typed[1], text) if typed else (text, f"{text}.service")
    if prefix.endswith("@"):
        raise InvalidError("is a template; name an instance, as in postgresql@15-main.service")
    if not re.fullmatch(_UNIT_PREFIX, prefix, re.ASCII) or len(unit) > MAX_UNIT_CHARS:
        raise InvalidError("must be one unit or one path; write several as [db.service, /srv/nas]")
    return unit

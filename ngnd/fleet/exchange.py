"""Building one round trip to the coordinator's database."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Exchange:
    """The statements of one round trip. The writes commit together, and then the reads run."""

    writes: list[str] = field(default_factory=list)
    reads: dict[str, str] = field(default_factory=dict)  # by the name that their rows will have
    values: dict[str, Any] = field(default_factory=dict)  # parameters, shared by all statements

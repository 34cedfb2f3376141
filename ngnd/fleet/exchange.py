"""Building one round trip to the coordinator's database."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ngnd.fleet.connections import Row

MAX_PAYLOAD_CHARS = 4 << 20  # of results or of `ctx.kv` values in one exchange

Rows = Mapping[str, list[Row]]  # an exchange's answer, by the names of its reads


@dataclass(slots=True)
class Exchange:
    """The statements of one round trip. The writes commit together, and then the reads run."""

    writes: list[str] = field(default_factory=list)
    reads: dict[str, str] = field(default_factory=dict)  # by the name that their rows will have
    values: dict[str, Any] = field(default_factory=dict)  # parameters, shared by all statements

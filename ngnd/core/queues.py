"""What the scheduler knows of the job queues that tasks have opened. Runs tell it all of this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

MAX_QUEUES_PER_TASK = 100


class QueueCount(NamedTuple):
    """A queue, and its dead jobs when they were last counted."""

    path: str  # of its database
    name: str
    dead: int = 0
    died_at: int = 0  # when the latest of them died


def encode_queue(queue: QueueCount) -> dict[str, Any]:
    """The keys are a stored format, and also those of a `queue` message."""
    return {"path": queue.path, "name": queue.name, "dead": queue.dead, "died_at": queue.died_at}


def decode_queue(stored: Mapping[str, Any]) -> QueueCount:
    return QueueCount(stored["path"], stored["name"], stored["dead"], stored["died_at"])


def describe_dead_jobs(queues: Iterable[QueueCount]) -> str:
    return ", ".join(
        f"{queue.dead:,} dead {'job' if queue.dead == 1 else 'jobs'} in queue {queue.name}"
        for queue in queues
        if queue.dead
    )

"""What a row reports."""

import math
from dataclasses import dataclass, field


class BrokenError(Exception):
    """The row measured nothing that can be trusted."""


@dataclass(frozen=True)
class Goal:
    """What a figure should reach."""

    times: float | None = None  # at least this many times better than the peer
    most: float | None = None  # or at most this, in the figure's unit


@dataclass(frozen=True)
class Figure:
    """One measurement of ngnd, beside the peer's."""

    name: str
    unit: str
    ours: float
    peer: float | None = None
    against: str = "timers"
    apscheduler: float | None = None
    must: Goal | None = None
    aim: Goal | None = None
    more_is_better: bool = False
    samples: dict = field(default_factory=dict)
    breakdown: dict = field(default_factory=dict)  # scheduler -> process -> its share

    @property
    def ratio(self):
        """How many times better than the peer ours is."""
        if self.peer is None or min(self.ours, self.peer) <= 0:
            return None
        return self.ours / self.peer if self.more_is_better else self.peer / self.ours

    def meets(self, goal):
        if goal.most is not None:
            return self.ours <= goal.most
        return self.ratio is not None and self.ratio >= goal.times


def compare(name, unit, samples, summary, **more):
    """A figure from each scheduler's samples."""
    values = {who: summary(theirs) for who, theirs in samples.items()}
    others = {"peer": values.get("timers"), "apscheduler": values.get("APScheduler")}
    return Figure(name, unit, values["ngnd"], samples=samples, **others, **more)


def percentile(values, share):
    return sorted(values)[max(0, math.ceil(len(values) * share) - 1)]


def p99(values):
    return percentile(values, 0.99)

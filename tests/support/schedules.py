"""A program's side of an embedded schedule."""

from ngnd import Registry, Schedule
from tests.support.arbiters import until


def row(key="job", **fields):
    """A handler that fires ten times a second."""
    when = {} if {"expression", "schedule", "after"} & set(fields) else {"every": "100ms"}
    what = {} if "command" in fields else {"target": {"type": "handler", "key": key}}
    return {"key": key, **when, **what, **fields}


class App:
    """Its source answers with `rows`, or raises that; it notes what its hooks are told."""

    def __init__(self, *rows, **handlers):
        self.rows = list(rows) or [row(key) for key in handlers]
        self.events, self.errors = [], []
        self.chain = (
            Schedule()
            .source(self.read)
            .task(dict)
            .registry(Registry.empty().add(*(Registry(*each) for each in handlers.items())))
            .hook(self.notify)
            .on_error(self.on_error)
            .sync(False)
        )

    def read(self):
        if isinstance(self.rows, Exception):
            raise self.rows
        return self.rows

    async def notify(self, event):
        self.events.append(event)

    async def on_error(self, event, task):
        self.errors.append(event)

    def of(self, key):
        return [event for event in self.events if event.key == key]

    async def told(self, key="job", count=1):
        await until(lambda: len(self.of(key)) >= count, f"{count} events of {key}")
        return self.of(key)[count - 1]

    async def time_passes(self, key="clock", fires=3):
        await self.told(key, len(self.of(key)) + fires)


def tasks(schedule):
    return {task.key: task for task in schedule.status().tasks}

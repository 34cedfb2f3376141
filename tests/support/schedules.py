"""A program's side of an embedded schedule."""

import re
from pathlib import Path

from ngnd import Registry, Schedule
from tests.support.fleet import until


def row(key="job", **fields):
    """A handler that fires ten times a second."""
    when = {} if {"expression", "schedule", "after"} & set(fields) else {"every": "100ms"}
    what = {} if "command" in fields else {"target": {"type": "handler", "key": key}}
    return {"key": key, **when, **what, **fields}


class App:
    """A program whose source returns `rows` (or raises it), and which records events and errors."""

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

    def events_of(self, key):
        return [event for event in self.events if event.key == key]

    async def wait_for_event(self, key="job", count=1):
        await until(lambda: len(self.events_of(key)) >= count, f"{count} events of {key}")
        return self.events_of(key)[count - 1]

    async def wait_for_more_fires(self, key="clock", fires=3):
        await self.wait_for_event(key, len(self.events_of(key)) + fires)


def tasks(schedule):
    return {task.key: task for task in schedule.status().tasks}


def write_examples(folder, manual=Path(__file__).parents[2] / "man"):
    """Write each file that ngn-embedding(7) shows."""
    page = (manual / "ngn-embedding.7.md").read_text()
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (folder / name).write_text(code)

"""A catalog on a loop of its own, with a record of what it has said."""

import asyncio
import textwrap
import threading
from dataclasses import replace
from pathlib import Path

from ngnd.core import locations
from ngnd.sources.catalog import Catalog
from ngnd.sources.settings_file import load_settings
from tests.support import wait_for

TASK = 'schedule: "@manual"\ncommand: [{}]\n'


class Watched:
    """With `service`, it has the service's rules of trust, though its files are in `root`."""

    def __init__(self, root, service=False):
        self.root = Path(root)
        self.folder = self.root / "tasks"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.locations = locations.project(str(root))
        if service:
            self.locations = self.locations._replace(root=None)
        self.catalog = None
        self.why_cannot_run = lambda task: None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._markers = 0

    def write(self, relative, text):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".draft")
        draft.write_text(textwrap.dedent(text))
        return draft.rename(path)

    def define(self, name, program="true"):
        return self.write(f"tasks/{name}", TASK.format(program))

    def settings(self):
        settings = load_settings(self.locations)
        ours = [one for one in settings.sources if one.location != locations.SERVICE_DEFINITIONS_DB]
        return replace(settings, sources=tuple(ours))

    def start(self):
        self.stop()
        self.tasks, self.problems, self.changes = {}, [], []
        self.catalog = Catalog(self.settings(), why_cannot_run=self.why_cannot_run)
        self._call(self.catalog.start(self._changed))
        return self

    def reload(self, allow_empty=False):
        self._call(self.catalog.reload(self.settings(), allow_empty))

    def stop(self):
        async def close():
            self.catalog.close()

        if self.catalog:
            self._call(close())
            self.catalog = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def program(self, key):
        task = self.tasks.get(key)
        return task and task.target.argv[0]

    def wait_program(self, key, program):
        wait_for(lambda: self.program(key) == program, f"{key} to run {program}")

    def wait_problem(self, text):
        return wait_for(lambda: [p for p in self.problems if text in str(p)], text)[0]

    def catch_up(self):
        """Return once all that has happened in the folder so far has been heard of."""
        self._markers += 1
        self.define("marker.yaml", f"marker-{self._markers}")
        self.wait_program("marker", f"marker-{self._markers}")

    def ever_removed(self):
        return [key for change in self.changes for key in change.removed]

    def ever_reported(self):
        return [problem for change in self.changes for problem in change.problems]

    def _changed(self, change):
        tasks = self.tasks | {task.key: task for task in change.updated}
        for key in change.removed:
            del tasks[key]
        self.changes.append(change)
        self.problems, self.tasks = list(change.problems), tasks

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

"""Runs, hosts and `ctx.kv` of a whole fleet, in the form of the history's rows."""

from __future__ import annotations

import json
from typing import Self

from ngnd.api.history import MAX_ID, History, Row
from ngnd.fleet.client import FleetClient

# The columns of `task_runs` that the coordinator may have no value for.
_OPTIONAL_COLUMNS = (
    *("retry_of", "due_at", "result", "unit", "executor", "cpu_ms", "memory_peak", "version_id"),
    *("params", "upstream_runs", "file"),
)


def run_reference(run: Row) -> str | None:
    """How commands name a run on any host, since each numbers its own. None if nobody ran it."""
    return None if run["id"] is None else f"{run['host']}:{run['id']}"


def log_rows(run: Row, lines: int | None = None) -> list[Row]:
    """The end of a run's `output`, as rows of `logs`. It does not say which stream or when."""
    kept = (run["output"] or "").splitlines()
    if lines is not None:
        kept = kept[len(kept) - min(lines, len(kept)) :]
    common = {"task_run_id": run["id"], "status": "info", "stream": "stdout"}
    return [
        common | {"seq": seq, "value": line, "created_at": run["ended_at"]}
        for seq, line in enumerate(kept)
    ]


class FleetView:
    """Reads the coordinator beside this host's history. Calls raise RefusedError in an outage.

    A run's row stands for its fire's last attempt. It also has `ref`, `output`, and `local_id` if
    this history holds the whole run.
    """

    def __init__(self, url: str, history: History | None) -> None:
        self._client = FleetClient(url)
        self._history = history

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def hosts(self) -> list[Row]:
        return self._client.hosts()

    def is_shared(self, task: str) -> bool:
        row = self._history.task(task) if self._history else None
        return not (row and row["each_host"])

    def runs(
        self,
        *,
        task: str | None = None,
        status: str | None = None,
        since: int | None = None,
        until: int | None = None,
        limit: int = 20,
    ) -> list[Row]:
        """All hosts' fires of shared tasks, and this host's runs of the others, newest first."""
        runs = []
        if task is None or self.is_shared(task):
            fires = self._client.runs(
                task=task, status=status, since=since, until=until, limit=limit
            )
            runs = [self._as_run(fire) for fire in fires]
        if history := self._history:
            if task is None:
                own = [
                    key for (key,) in history.db.execute("SELECT key FROM tasks WHERE each_host")
                ]
            else:
                own = [] if runs else [task]  # it may have run only before the fleet began
            for key in own:
                rows = history.runs(task=key, status=status, since=since, until=until, limit=limit)
                if not (rows and self.is_shared(key) and self._client.runs(task=key, limit=1)):
                    runs += [
                        row | {"ref": run_reference(row), "local_id": row["id"]} for row in rows
                    ]
        return sorted(runs, key=lambda run: (-run["scheduled_for"], run["task"]))[:limit]

    def open_runs(self) -> list[Row]:
        """The fires that are running or waiting on any host."""
        return [self._as_run(fire) for fire in self._client.holds()]

    def find(self, host: str, run_id: int, fire: tuple[str, int] | None = None) -> Row | None:
        """It is quicker with `fire`, the run's task and due time."""
        found = self._client.find(host, run_id, fire) if run_id <= MAX_ID else None
        return found and self._as_run(found)

    def latest(self, task: str, status: str | None = None) -> Row | None:
        """A shared task's latest fire with this status, or else that started, or else of all."""
        fire = self._client.latest(task, status) if self.is_shared(task) else None
        return fire and self._as_run(fire)

    def stored_values(self, task: str) -> list[Row]:
        """A shared task's `ctx.kv`, as rows of `kvs`."""
        return self._client.stored_values(task)

    def _as_run(self, fire: Row) -> Row:
        run = dict.fromkeys(_OPTIONAL_COLUMNS) | {"retried": 0, "output": None} | fire
        run["ref"] = run_reference(run)
        run["params"] = json.dumps(run["params"]) if run["params"] else None
        run["local_id"] = None
        own = self._history.run(run["id"]) if self._history and run["id"] else None
        # Schedulers of one machine have one host name, so the fire and its outcome must match too.
        if own and all(own[name] == run[name] for name in ("task", "scheduled_for", "host")):
            assert self._history
            latest = self._history.attempts(own)[-1]
            if latest["status"] != "skipped" or run["status"] == "skipped" or latest["attempt"] > 1:
                run["local_id"] = latest["id"]
        return run

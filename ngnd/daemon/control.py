"""The daemon's end of the control socket. system/control.py has the requests and replies."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from ngnd.core import globs
from ngnd.core.events import EventListener
from ngnd.core.messages import MAX_MESSAGE, encode
from ngnd.core.policy import NEVER
from ngnd.core.problem import InvalidError, RefusedError, refuse_if_rejected
from ngnd.core.run import ALL_TASKS, Outcome, Pause, Run, RunCause, RunRequest, TaskState
from ngnd.core.suggest import did_you_mean
from ngnd.core.task import Task
from ngnd.core.text import storable
from ngnd.system import clock
from ngnd.system.control import short_path
from ngnd.system.credentials import peer_uid

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.daemon.daemon import Daemon

LIVE_KEY = "@live"


class Control(EventListener):
    def __init__(self, daemon: Daemon) -> None:
        self.clients = 0
        self._daemon, self._engine = daemon, daemon.engine
        self._watchers: set[Callable[[Run], None]] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._server: asyncio.Server | None = None

    def bind(self) -> None:
        """From here on clients can connect, and they wait for `open`."""
        listener = self._listener
        os.fchmod(listener.fileno(), 0o600)  # the mode that binding gives the file
        with short_path(self._daemon.settings.locations.socket) as path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
        listener.listen()

    async def open(self) -> None:
        self._server = await asyncio.start_server(
            self._attend, sock=self._listener, limit=MAX_MESSAGE
        )

    def close(self) -> None:
        if self._server:
            self._server.close()
            with contextlib.suppress(OSError):
                os.unlink(self._daemon.settings.locations.socket)

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        for watcher in self._watchers:
            watcher(run)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.clients += 1
        try:
            uid = peer_uid(writer.get_extra_info("socket"))
            if uid not in (0, os.getuid()):
                raise RefusedError("only root and the scheduler's own user may do this")
            request = json.loads(await reader.readline())
            if request["op"] in ("trigger", "live"):
                async for reply in self._run(request, uid):
                    writer.write(encode(reply))
            else:
                writer.write(encode(await self._answer(request)))
        except (RefusedError, InvalidError) as error:
            writer.write(encode({"error": str(error)}))
        except (ValueError, LookupError, TypeError) as error:
            writer.write(encode({"error": f"the scheduler cannot read this request: {error!r}"}))
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self.clients -= 1
            self._daemon.idle()

    async def _answer(self, request: Message) -> Message:
        daemon = self._daemon
        match request["op"]:
            case "status":
                return daemon.status()
            case "reload":
                await daemon.reload(allow_empty=bool(request.get("allow_empty")))
                return {"tasks": len(self._keys()), "problems": daemon.problems}
            case "kill":
                return {"killed": await self._kill(request)}
            case "pause":
                return await self._pause(request)
            case "resume":
                return await self._resume(request["task"])
            case "match":
                await daemon.reload_sources()
                chosen = task_matcher(request["pattern"], daemon.settings.locations.root)
                slots = self._engine.tasks
                return {"tasks": [key for key in self._keys() if chosen(slots[key].task)]}
            case "stop":
                daemon.drain()
            case "hand_over":
                daemon.leave()
            case unknown:
                raise RefusedError(f"this scheduler does not know how to {unknown}; restart it")
        return {}

    def _keys(self) -> list[str]:
        return sorted(key for key, scheduled in self._engine.tasks.items() if scheduled.defined)

    async def _known(self, key: str) -> str:
        if not ((scheduled := self._engine.tasks.get(key)) and scheduled.defined):
            await self._daemon.reload_sources()  # it may have been saved a moment ago
            if key not in (keys := self._keys()):
                refuse_if_rejected(key, self._daemon.problems)
                raise RefusedError(f"there is no task {key}{did_you_mean(key, keys)}")
        return key

    @contextlib.contextmanager
    def _endings(self) -> Iterator[asyncio.Queue[Run]]:
        ended = asyncio.Queue[Run]()
        watcher = ended.put_nowait
        self._watchers.add(watcher)
        try:
            yield ended
        finally:
            self._watchers.remove(watcher)

    async def _run(self, request: Message, uid: int) -> AsyncIterator[Message]:
        engine, store, live = self._engine, self._daemon.store, request["op"] == "live"
        task = await self._draft(request["code"]) if live else None
        key = task.key if task else await self._known(request["task"])
        cause: RunCause = "once" if request.get("trigger") == "once" else "manual"
        run_request = RunRequest(cause, requester_uid=uid, env=request.get("env"))
        with self._endings() as ended:
            run = engine.run_draft(task) if task else engine.trigger(key, run_request)
            first = run.id
            await store.settled()
            yield {"run": first}
            while live or request.get("wait"):
                run = await ended.get()
                if first not in (run.id, run.retry_of):
                    continue
                retries = [a.run.id for a in engine.open if a.run.retry_of == first]
                await store.settled()
                if not run.retried:
                    yield {"done": run.id, "status": run.status}
                    return
                for retry in retries:
                    yield {"run": retry}

    async def _draft(self, code: str) -> Task:
        from ngnd.sources.check import read_task_file

        settings = self._daemon.settings
        if settings.locations.root is None:
            raise RefusedError("the live editor is for projects only")
        path = os.path.join(settings.locations.definitions, "_live.py")
        task = await asyncio.to_thread(read_task_file, path, settings, code=code, timing="@manual")
        if reason := self._daemon.host.veto(task):
            raise RefusedError(reason)
        return dataclasses.replace(task, key=LIVE_KEY, overlap="allow", notify=None, ping=None)

    async def _kill(self, request: Message) -> list[int]:
        key, run_id = request.get("task"), request.get("run")
        if key is not None and key not in self._engine.tasks:
            await self._known(key)
        if key is None and run_id is None:
            raise RefusedError("name a task or a run")
        with self._endings() as ended:
            killed = self._engine.kill(key=key, run_id=run_id, detail="killed by `ngn kill`")
            while any(a.run.id in killed and not a.run.over for a in self._engine.open):
                with contextlib.suppress(TimeoutError):  # a fire that another host took just goes
                    await asyncio.wait_for(ended.get(), 1)
        await self._daemon.store.settled()
        return killed

    async def _pause(self, request: Message) -> Message:
        key, now, duration = request["task"], clock.now(), request.get("duration")
        if key != ALL_TASKS:
            await self._known(key)
        until = None if duration is None else min(now + int(duration), NEVER)
        reason = storable(str(request.get("reason") or "")[:500])
        pause = Pause(now, until, reason)
        await self._daemon.set_pauses([key], pause)
        return {}

    async def _resume(self, key: str) -> Message:
        pauses = self._engine.context.pauses
        if key != ALL_TASKS and key not in pauses:
            await self._known(key)
            if ALL_TASKS in pauses:
                raise RefusedError("all tasks are paused together; use `ngn resume --all`")
        keys = [paused for paused in pauses if key in (paused, ALL_TASKS)]
        await self._daemon.set_pauses(keys, None)
        return {"resumed": keys}


def task_matcher(pattern: str, root: str | None) -> Callable[[Task], bool]:
    """Matches a task by its key, or by its file's path below the project or its tasks folder."""
    matches = globs.matcher([pattern.removeprefix("./")])

    def chosen(task: Task) -> bool:
        file = task.origin.file
        below = file.removeprefix(f"{root}/")
        names = (task.key, file, below, below.removeprefix("tasks/"))
        return task.key == pattern or any(map(matches, names))

    return chosen

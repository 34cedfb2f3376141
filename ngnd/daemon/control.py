"""The daemon's end of the control socket. system/control.py has the requests and replies."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from ngnd.core.messages import MAX_MESSAGE, encode
from ngnd.core.policy import NEVER
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.run import ALL_TASKS, Pause, RunCause, RunRequest
from ngnd.core.task import Task
from ngnd.core.text import storable
from ngnd.scheduler.selection import task_matcher
from ngnd.system import clock
from ngnd.system.control import short_path
from ngnd.system.credentials import peer_uid

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.daemon.daemon import Daemon

LIVE_KEY = "@live"


class Control:
    def __init__(self, daemon: Daemon) -> None:
        self.clients = 0
        self._daemon, self._scheduler = daemon, daemon.scheduler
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
            self._daemon.check_idle()

    async def _answer(self, request: Message) -> Message:
        daemon = self._daemon
        match request["op"]:
            case "status":
                return daemon.status()
            case "reload":
                await daemon.reload(allow_empty=bool(request.get("allow_empty")))
                return {"tasks": len(self._scheduler.tasks()), "problems": self._scheduler.problems}
            case "kill":
                return {"killed": await self._kill(request)}
            case "pause":
                return await self._pause(request)
            case "resume":
                return await self._resume(request["task"])
            case "match":
                await self._scheduler.sync_sources()
                chosen = task_matcher(request["pattern"], daemon.settings.locations.root)
                tasks = self._scheduler.tasks()
                return {"tasks": [key for key in sorted(tasks) if chosen(tasks[key].task)]}
            case "stop":
                daemon.drain()
            case "hand_over":
                daemon.stop()
            case unknown:
                raise RefusedError(f"this scheduler does not know how to {unknown}; restart it")
        return {}

    async def _run(self, request: Message, uid: int) -> AsyncIterator[Message]:
        scheduler, live = self._scheduler, request["op"] == "live"
        task = await self._draft(request["code"]) if live else None
        key = (task or await scheduler.require_task(request["task"])).key
        cause: RunCause = "once" if request.get("trigger") == "once" else "manual"
        run_request = RunRequest(cause, requester_uid=uid, env=request.get("env"))
        with scheduler.watch_ended_runs() as ended:
            run = scheduler.run_draft(task) if task else scheduler.trigger(key, run_request)
            first = run.id
            await scheduler.flush()
            yield {"run": first}
            while live or request.get("wait"):
                run = await ended.get()
                if first not in (run.id, run.retry_of):
                    continue
                retries = [each.id for each in scheduler.open_runs() if each.retry_of == first]
                await scheduler.flush()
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
        if key is None and run_id is None:
            raise RefusedError("name a task or a run")
        return await self._scheduler.kill(key=key, run_id=run_id, detail="killed by `ngn kill`")

    async def _pause(self, request: Message) -> Message:
        key, now, duration = request["task"], clock.now(), request.get("duration")
        if key != ALL_TASKS:
            await self._scheduler.require_task(key)
        until = None if duration is None else min(now + int(duration), NEVER)
        reason = storable(str(request.get("reason") or "")[:500])
        pause = Pause(now, until, reason)
        await self._scheduler.pause(key, pause)
        return {}

    async def _resume(self, key: str) -> Message:
        pauses = self._scheduler.pauses
        if key != ALL_TASKS and key not in pauses:
            await self._scheduler.require_task(key)
            if ALL_TASKS in pauses:
                raise RefusedError("all tasks are paused together; use `ngn resume --all`")
        keys = [paused for paused in pauses if key in (paused, ALL_TASKS)]
        await self._scheduler.resume(keys)
        return {"resumed": keys}

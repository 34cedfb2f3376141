"""Running one command as a job would run, but on its caller's stdin, stdout and stderr.

The caller stands in for the daemon: a real supervisor sets the command up, so that it differs from
a job in as little as it can. Nothing is stored.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from ngnd.core.problem import RefusedError
from ngnd.core.run import Outcome
from ngnd.core.spec import GO, RunSpec
from ngnd.executor import wire
from ngnd.executor.connection import SupervisorConnection
from ngnd.executor.pool import SupervisorPool
from ngnd.system import clock, scope

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_SCOPE_TIMEOUT_S = 30
_SCOPE_POLL_INTERVAL_S = 0.005


class AttachedJob:
    """One command under a supervisor of its own, which ends it if the caller goes away."""

    def __init__(
        self,
        spec: RunSpec,
        scope_properties: Mapping[str, scope.Property] | None,
        read_key: Callable[[str], str | None] = lambda key: None,
    ) -> None:
        """Without `scope_properties` it gets no scope, as under the process executor.

        A Python job's `ctx.kv` starts as `read_key` has it, and its locks are always granted.
        """
        self._read_key = read_key
        self._written_keys: dict[str, str | None] = {}
        self.warnings: list[str] = []  # the supervisor's
        self._spec = spec
        self._scope_properties = scope_properties
        self._messages = asyncio.Queue["Message | None"]()  # None once the supervisor has gone
        self._pool = SupervisorPool()
        self._connection = SupervisorConnection(
            self._pool.spawn(), self._messages.put_nowait, self._on_disconnect
        )

    async def run(self, stdio: Sequence[int]) -> Outcome:
        """Raises RefusedError if there can be no scope, or the supervisor dies."""
        spec, connection = self._spec, self._connection
        born = await self._receive("born")
        if self._scope_properties is not None:
            spec["unit"] = await _make_scope(spec["key"], born["pid"], self._scope_properties)
        gate, gate_writer = os.pipe()
        try:
            connection.send_with_descriptors(dict(spec), [gate, *stdio])
            await self._receive("ready")
            os.write(gate_writer, GO)
        finally:
            os.close(gate)
            os.close(gate_writer)
        connection.send({"op": "started", "at": clock.now()})
        outcome = wire.decode_outcome(await self._receive("end"))
        connection.send({"op": "stored", "seq": None})
        return outcome

    def kill(self, detail: str) -> None:
        self._connection.send({"op": "kill", "detail": detail})

    def close(self) -> None:
        self._connection.detach().close()
        self._pool.close()

    async def _receive(self, op: str) -> Message:
        while message := await self._messages.get():
            if message["op"] == op:
                return message
            if message["op"] == "records":
                self._take_records(wire.decode_records(message))
            elif message["op"] == "kv_get":
                self._answer(message, self._value_of(message["key"]))
            elif message["op"] == "lock":
                self._answer(message, True)
        raise RefusedError("its supervisor has died")

    def _answer(self, request: Message, value: object) -> None:
        self._connection.send({"op": "answer", "id": request["id"], "value": value})

    def _take_records(self, records: Sequence[Message]) -> None:
        for record in records:
            if record["op"] == "log":
                self.warnings.append(record["value"])
            elif record["op"] == "kv_set":
                self._written_keys[record["key"]] = record["value"]
        if records:
            self._connection.send({"op": "stored", "seq": records[-1]["seq"]})

    def _value_of(self, key: str) -> str | None:
        return self._written_keys[key] if key in self._written_keys else self._read_key(key)

    def _on_disconnect(self) -> None:
        self._connection.stop_reading()
        self._messages.put_nowait(None)


async def _make_scope(key: str, pid: int, properties: Mapping[str, scope.Property]) -> str:
    """Have the process moved into a new scope, and return the scope's name."""
    unit = scope.unit_name(f"{key}/shell", pid)
    own: dict[str, scope.Property] = {"Description": f"{key}, ngn shell", "PIDs": [pid]}
    try:
        with contextlib.closing(scope.SystemdManager()) as systemd:
            systemd.start_scope(unit, {**properties, **own})
            async with asyncio.timeout(_SCOPE_TIMEOUT_S):
                while not systemd.scope_contains(unit, pid, str(properties["Slice"])):
                    await asyncio.sleep(_SCOPE_POLL_INTERVAL_S)
    except (scope.BusError, OSError) as error:
        why = str(error) or f"see journalctl -u {unit}"
        raise RefusedError(f"systemd gave it no scope: {why}") from None
    return unit

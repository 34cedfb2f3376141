"""Reading what other hosts have changed: who is up, pauses, outcomes, lost runs and offers."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Container, Iterable

from ngnd.core.hosts import Host
from ngnd.core.run import Pause
from ngnd.fleet import offers
from ngnd.fleet import statements as sql
from ngnd.fleet.connections import Row
from ngnd.fleet.exchange import Exchange, Rows
from ngnd.fleet.listener import FleetListener

_READS = {
    "members": sql.MEMBERS,
    "pauses": sql.PAUSES,
    "task_states": sql.TASK_STATES,
    "lost": sql.LOST,
    "offers": offers.READ_OFFERS,
}


class RemoteChanges:
    """Has each exchange read the changes since the last, and passes them to a `FleetListener`."""

    def __init__(self, member: str) -> None:
        self.live_members: dict[str, Host] = {}
        self._member = member
        self._call_soon = asyncio.get_running_loop().call_soon
        # Changes up to these turns have been read. The keys are the statements' parameters.
        self._turns = {"pause_turn": 0, "task_state_turn": 0, "offer_turn": 0}
        self._announced_hosts: list[Host] | None = None
        self._lost_runs: list[Row] = []  # the latest rows of sql.LOST
        self._resumed = False

    @property
    def has_work(self) -> bool:
        return bool(self._lost_runs)

    def resume(self) -> None:
        """The tasks are loaded. Outcomes that came before were ignored, so they are read again."""
        self._resumed = True
        self._turns["task_state_turn"] = 0

    def read_offers_again(self) -> None:
        self._turns["offer_turn"] = 0

    def is_reporter(self, member: str) -> bool:
        """The member that dropped a fire alerts on it, or else the first live one."""
        if member not in self.live_members:
            member = min(self.live_members, default=self._member)
        return member == self._member

    def add_to(self, exchange: Exchange) -> None:
        exchange.reads |= _READS
        exchange.values |= self._turns
        if self._lost_runs:
            exchange.values["reported"] = [row for row in self._lost_runs if row["teller"]]
            exchange.writes += [sql.MARK_LOST_REPORTED, *sql.TAKE_LOST]

    def finish(self, rows: Rows, listener: FleetListener, unsent_pauses: Container[str]) -> None:
        """`unsent_pauses` has the keys that have been paused or resumed here meanwhile."""
        self._note_members(rows["members"], listener)
        for row in rows["pauses"]:
            self._note_turn("pause_turn", row)
            if row["key"] not in unsent_pauses:
                pause = Pause(row["since"], row["until"], row["reason"]) if row["since"] else None
                self._call_soon(listener.pause_changed, row["key"], pause)
        # Lost runs come first, or their failures would pass for ones that another host reported.
        self._lost_runs = rows["lost"] if self._resumed else []
        for row in self._lost_runs:
            is_alone = json.loads(row["request"] or "{}").get("alone")  # no alert, and no follower
            if row["teller"] and not is_alone:
                details = f"run {row['run_id']} on {row['host']}: {row['detail']}"
                self._call_soon(listener.fire_lost, row["key"], row["at"], details, row["failures"])
        for row in rows["task_states"]:
            self._note_turn("task_state_turn", row)
            counts = row["failures"], row["last_success_at"]
            self._call_soon(listener.outcomes_changed, row["key"], *counts)
        for row in rows["offers"]:
            self._note_turn("offer_turn", row)
            self._call_soon(listener.fire_offered, offers.decode_offer(row))

    def _note_members(self, rows: Iterable[Row], listener: FleetListener) -> None:
        self.live_members = {
            row["member"]: Host(row["host"], tuple(json.loads(row["labels"]))) for row in rows
        }
        if (hosts := list(self.live_members.values())) != self._announced_hosts:
            self._announced_hosts = hosts
            self._call_soon(listener.live_hosts_changed, hosts)

    def _note_turn(self, name: str, row: Row) -> None:
        self._turns[name] = max(self._turns[name], row["turn"])

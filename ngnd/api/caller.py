"""Who made a request."""

from __future__ import annotations

import os
from typing import NamedTuple

from ngnd.core.audit import VIA_COMMAND, Action, AuditEvent, short_detail
from ngnd.system import clock


class Caller(NamedTuple):
    """The process that is connected to the control socket. Its ids come from the kernel."""

    uid: int
    principals: frozenset[str]  # its user and its groups: see core/access.py
    account: str
    login: str | None = None  # the account that became this one, as with sudo
    via: str = VIA_COMMAND

    @property
    def is_admin(self) -> bool:
        return is_admin(self.uid)

    def event(
        self, action: Action, task: str, detail: str = "", run_id: int | None = None
    ) -> AuditEvent:
        """The record of something that this caller has just done."""
        return AuditEvent(
            clock.now(),
            task,
            action,
            short_detail(detail),
            self.account,
            self.login,
            self.via,
            run_id,
        )


def is_admin(uid: int) -> bool:
    """Whether it is root or the scheduler's own user, who may do anything."""
    return uid in (0, os.getuid())

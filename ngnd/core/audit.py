"""The record of who did what: a row of `events`, and an entry in the journal."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ngnd.core.text import storable

Action = Literal[
    "added",
    "changed",
    "rejected",
    "removed",
    "trigger",
    "rerun",
    "backfill",
    "kill",
    "pause",
    "resume",
    "ack",
]

# The interfaces through which a request can come.
VIA_COMMAND = "command"
VIA_DASHBOARD = "dashboard"

_MAX_DETAIL_CHARS = 1000


class AuditEvent(NamedTuple):
    """A change to a definition, or a request that was carried out. The names are the columns'."""

    at: int
    task: str | None  # `*` for all; None for a rejected file whose keys are not known
    action: Action
    detail: str = ""
    account: str | None = None  # None for a change to a definition, whose author is not known
    login: str | None = None  # the account that became `account`, as with sudo
    via: str | None = None
    task_run_id: int | None = None
    version_id: int | None = None


def short_detail(text: str) -> str:
    return storable(text[:_MAX_DETAIL_CHARS])


def describe_actor(account: str | None, login: str | None, via: str | None) -> str:
    """Who made a request, such as "alice as root, in the dashboard"."""
    who = f"{login} as {account}" if login else account or ""
    return f"{who}, in the dashboard" if via == VIA_DASHBOARD else who


def describe_event(event: AuditEvent) -> str:
    """One line that needs no other field to be understood."""
    subject = "all tasks" if event.task == "*" else event.task or "a definition"
    if event.account is None:
        text = f"{subject} was {event.action}"
    else:
        actor = describe_actor(event.account, event.login, event.via)
        text = f"{event.action} of {subject} by {actor}"
    details = [f"run {event.task_run_id}" if event.task_run_id else "", event.detail]
    return ": ".join(filter(None, [text, *details]))

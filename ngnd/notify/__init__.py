"""Alerts and pings.

`notifier` passes the engine's events to `worker`, which runs on a thread of its own. There `rules`
decides what to send, `outbox` stores it, and `dispatcher` delivers it through one of `channels`.
"""

OUTBOX_FILE = "alerts.sqlite"  # in the state folder

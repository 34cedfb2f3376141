"""Alerts and pings.

`notifier` passes the engine's events to `worker`, which runs on a thread of its own. There `rules`
and `scheduler_rules` decide what to send, `incidents` groups and repeats a task's alerts, `outbox`
stores them, and `dispatcher` delivers them through one of `channels`.
"""

OUTBOX_FILE = "alerts.sqlite"  # in the state folder

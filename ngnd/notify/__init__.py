"""Alerts and pings."""

OUTBOX = "alerts.sqlite"  # in the state folder

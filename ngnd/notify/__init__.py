"""Alerts and pings."""

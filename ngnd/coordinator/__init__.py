"""Deciding which of several schedulers runs a fire."""

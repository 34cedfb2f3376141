"""Deciding which of several schedulers runs a fire.

A scheduler uses `coordinator`, and commands use `client`. The rules are SQL, in `statements`.
"""

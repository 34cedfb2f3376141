"""The process that owns one run.

It loads little beyond the standard library, to stay small. All of its ngnd modules are loaded
before its first run, because an upgrade may replace their files while it is running.
"""

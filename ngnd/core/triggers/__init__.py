"""Triggers, which decide when a task fires. Each kind has a module, and a line in `registry`."""

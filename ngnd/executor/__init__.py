"""The daemon's side of a run: starting it, and receiving its reports."""

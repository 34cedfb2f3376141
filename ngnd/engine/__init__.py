"""Ticks, admission, retries and adoption: the state machine that turns tasks into runs."""

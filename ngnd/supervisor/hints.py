"""Explaining errors in a job's output that are caused by how the job is confined."""

from __future__ import annotations

import re

# What programs say when they have not gained their setuid or setgid bit, or their capabilities.
_NO_PRIVILEGES = (
    r'(?m)"no new privileges"'
    r"|^(ping6?|mtr|arping|traceroute|su|newgrp|fusermount3?|newuidmap): .*Operation not permitted"
    r"|^su: Authentication failure"
    r"|^(\S*crontabs/|postdrop: |Failed to create spool file |Cannot open main log file )"
    r".*Permission denied"
)


def setuid_hint(output: str, *, sandboxed: bool) -> str | None:
    """Advice for a job that may not gain privileges, if its output shows that it needed to."""
    # Compiling the pattern would cost more than all the rest of a short run's output.
    if not any(word in output for word in ("privileges", "permitted", "denied", "su: ")):
        return None
    if not re.search(_NO_PRIVILEGES, output):
        return None
    programs = "hint: sudo, ping, crontab, sendmail and the like"
    if sandboxed:
        return f"{programs} cannot gain privileges in a sandbox; run them from a task without one"
    return f"{programs} need `allow_setuid: true`, which a confined source cannot set"

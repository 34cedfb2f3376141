"""The host's programs that ngnd itself runs: bubblewrap, and systemd's own."""

from __future__ import annotations

import os
from collections.abc import Sequence

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_TIMEOUT_S = 20
_BUS_VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS")


def find_bubblewrap() -> str | None:
    """Look on the default PATH, since a task's own could put anything in its place."""
    paths = (f"{folder}/bwrap" for folder in DEFAULT_PATH.split(":"))
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def run_systemd_program(argv: Sequence[str]) -> str:
    """Returns its output. Raises OSError, with its message, if it fails or does not end."""
    import subprocess  # here, since every supervisor loads this module, and few use it

    # Not NOTIFY_SOCKET, to which the program would report its exit status as the daemon's.
    env = {name: os.environ[name] for name in _BUS_VARIABLES if name in os.environ}
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=env,
            timeout=_TIMEOUT_S,
            check=False,
        )
    except FileNotFoundError:
        raise OSError(f"{argv[0]} is not installed") from None
    except subprocess.TimeoutExpired:
        raise OSError(f"{argv[0]} gave no answer in {_TIMEOUT_S}s") from None
    if done.returncode:
        raise OSError(done.stderr.strip().rpartition("\n")[2] or f"{argv[0]} failed")
    return done.stdout

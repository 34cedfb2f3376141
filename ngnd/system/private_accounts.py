"""The system accounts of tasks with `user: private`."""

from __future__ import annotations

import os
import pwd
import re

from ngnd.core.locations import SERVICE_DATA
from ngnd.system.accounts import User
from ngnd.system.programs import run_systemd_program

_PREFIX = "ngn-"
# A name has 31 characters at most. The digest is too long for anyone to find a key that matches it.
_KEY_CHARS = 10
_DIGEST_CHARS = 16
_NAME = rf"{_PREFIX}[a-z0-9_]{{0,{_KEY_CHARS}}}-[0-9a-f]{{{_DIGEST_CHARS}}}"
_UNUSED_ID = 65533  # Debian reserves it


def private_account_name(key: str, confined_source: str | None) -> str:
    """A confined source that takes over a key does not get that task's account and files."""
    import hashlib  # here, since every supervisor loads this module, and none needs OpenSSL

    digest = hashlib.sha256(f"{confined_source or ''}\n{key}".encode()).hexdigest()
    readable = re.sub(r"[^a-z0-9]+", "_", key.rpartition("/")[2].lower())[:_KEY_CHARS]
    return f"{_PREFIX}{readable}-{digest[:_DIGEST_CHARS]}"


def future_account(name: str) -> User:
    """Stands in for a private account that no run has made yet."""
    return User(name, _UNUSED_ID, _UNUSED_ID, (_UNUSED_ID,), _home(name))


def is_private_account(name: str) -> bool:
    return name.startswith(_PREFIX) and re.fullmatch(_NAME, name) is not None


def make_if_private(name: str | None) -> None:
    """If this is a private account that does not exist yet, make it. Raises OSError."""
    if name is None or not is_private_account(name):
        return
    try:
        pwd.getpwnam(name)
    except KeyError:
        line = f'u {name} - "ngnd task" {_home(name)}'
        try:
            run_systemd_program(["systemd-sysusers", "--inline", line])
        except OSError as error:
            raise OSError(f"user: the account {name} could not be made: {error}") from None


def _home(name: str) -> str:
    """Its data folder, which its first run makes."""
    return os.path.join(SERVICE_DATA, name)

"""Finding out who is at the far end of a connection to the control socket."""

from __future__ import annotations

import pwd
import socket
import time
from collections.abc import Mapping
from typing import Any

from ngnd.api.caller import Caller, is_admin
from ngnd.core.access import principals_of
from ngnd.core.audit import VIA_COMMAND, VIA_DASHBOARD
from ngnd.core.text import printable
from ngnd.system import threads
from ngnd.system.credentials import peer_gids, peer_login_uid, peer_uid

_NAME_CACHE_S = 60
_MAX_NAME_CHARS = 256


class CallerIdentifier:
    """Makes a `Caller` of a connection. Names are looked up off the loop, as that can be slow."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {0: "root"}
        self._cached_at = time.monotonic()
        self._pool = threads.ThreadPool("ngn-accounts")

    async def identify(self, link: socket.socket, request: Mapping[str, Any]) -> Caller:
        uid, login_uid = peer_uid(link), peer_login_uid(link)
        principals = principals_of(uid, peer_gids(link))
        account, login = await self._name(uid), None
        if login_uid is not None and login_uid != uid:
            login = await self._name(login_uid)
        elif is_admin(uid) and isinstance(claimed := request.get("sudo_user"), str):
            # A container often has no login ids. Anybody else could put any name here.
            login = printable(claimed[:_MAX_NAME_CHARS])
        via = VIA_DASHBOARD if request.get("via") == VIA_DASHBOARD else VIA_COMMAND
        return Caller(uid, principals, account, login if login and login != account else None, via)

    async def _name(self, uid: int) -> str:
        if time.monotonic() - self._cached_at > _NAME_CACHE_S:
            self._names, self._cached_at = {0: "root"}, time.monotonic()
        if (name := self._names.get(uid)) is None:
            name = self._names[uid] = await self._pool.call(lambda: _look_up_name(uid))
        return name

    def close(self) -> None:
        self._pool.close()


def _look_up_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)

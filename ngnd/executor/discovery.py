"""Finding a scheduler's runs without its ledger, from their supervisors' sockets and spools."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import zlib
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from ngnd.core.launch import Placement
from ngnd.core.messages import encode
from ngnd.core.run import Run
from ngnd.core.stored_requests import decode_request, encode_request
from ngnd.system.credentials import peer_uid

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_HELLO_TIMEOUT_S = 2
_MAX_HELLO_BYTES = 4 << 20


class Survey(NamedTuple):
    """What `survey` has found."""

    addresses: set[str]  # those at which a supervisor listens, or has left a spool
    unlisted_runs: list[Run]


def new_address(spool_dir: str, boot: str, pid: int | None) -> str:
    """Later releases must be able to read this with `boot_and_pid_of`."""
    return f"ngn-{boot}-{pid}-{_scheduler_tag(spool_dir)}{os.urandom(8).hex()}"


def boot_and_pid_of(address: str) -> tuple[str, int]:
    _, boot, pid, _ = address.split("-")
    return boot, int(pid)


def _scheduler_tag(spool_dir: str) -> str:
    """Tells this scheduler's supervisors from all others, even after its state folder is replaced.

    A path would not do: containers can share one set of sockets and use the same paths.
    """
    parent, state_name = os.path.split(os.path.dirname(os.path.abspath(spool_dir)))
    status = os.stat(parent)
    return f"{zlib.crc32(os.fsencode(f'{status.st_dev} {status.st_ino} {state_name}')):08x}"


def describe_run(run: Run, placement: Placement) -> Message:
    """What a supervisor repeats in its `hello`. The names are a released format."""
    return {
        **encode_request(run.request),
        # These can be large, and only a retry needs them. A run that is found this way gets none.
        "given_params": None,
        "from_step": None,
        "id": run.id,
        "task": run.task,
        "scheduled_for": run.scheduled_for,
        "trigger": run.trigger,
        "attempt": run.attempt,
        "retry_of": run.retry_of,
        "due_at": run.due_at,
        "version": run.version,
        "params": dict(run.params) if run.params else None,
        "for_time": run.request.for_time,
        "side_run": run.request.is_side_run,
        "executor": placement.executor,
        "unit": placement.unit,
    }


def survey(spool_dir: str, listed_addresses: Collection[str | None]) -> Survey:
    """Ask each supervisor or spool that the ledger does not list which run it has. This blocks."""
    spools = {name for name in os.listdir(spool_dir) if re.fullmatch(r"ngn(-\w+){3}", name)}
    addresses = spools | _listening_addresses(_scheduler_tag(spool_dir))
    runs = []
    for address in addresses.difference(listed_addresses):
        # In this order, as a supervisor writes its spool before it stops listening.
        hello = _hello_of_supervisor(address) or _hello_of_spool(os.path.join(spool_dir, address))
        if "run" in hello:
            runs.append(_decode_run(hello["run"], address))
    return Survey(addresses, runs)


def _listening_addresses(tag: str) -> set[str]:
    try:
        with open("/proc/net/unix", encoding="latin-1") as sockets:
            listing = sockets.read()
    except OSError:  # a sandbox may hide it
        return set()
    return set(re.findall(rf" @(ngn-\w+-\d+-{tag}[0-9a-f]+)$", listing, re.MULTILINE))


def _hello_of_supervisor(address: str) -> Message:
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as stream:
        stream.settimeout(_HELLO_TIMEOUT_S)
        stream.connect(f"\0{address}")
        if peer_uid(stream) == os.getuid():  # anyone may listen at any address
            with stream.makefile("rb") as lines:
                message: Message = json.loads(lines.readline(_MAX_HELLO_BYTES))
            if message["op"] == "unstarted":  # it was never claimed, so nobody needs to know
                stream.sendall(encode({"op": "drop"}))
            return message
    return {}


def _hello_of_spool(path: str) -> Message:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as lines:
        message: Message = json.loads(lines.readline(_MAX_HELLO_BYTES))
        return message
    return {}


def _decode_run(described: Message, address: str) -> Run:
    return Run(
        id=described["id"],
        task=described["task"],
        scheduled_for=described["scheduled_for"],
        request=decode_request(described),
        attempt=described["attempt"],
        retry_of=described["retry_of"],
        due_at=described["due_at"],
        version=described["version"],
        params=described["params"],
        executor=described["executor"],
        unit=described["unit"],
        address=address,
        request_lost=True,
    )

"""Today's daemon understands the supervisors of release 0.1.0, which outlive an upgrade.

Each fixture holds the bytes that such a supervisor sent or spooled. A `.daemon` file holds
what that release's daemon replied.
"""

import ast
import asyncio
import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ngnd
from ngnd.core.launch import Placement
from ngnd.core.messages import encode
from ngnd.core.run import Outcome
from ngnd.executor.handle import SupervisorHandle
from ngnd.system.socket_writer import SocketWriter

FIXTURES = Path(__file__).parents[1] / "fixtures/0.1.0/supervisor"
RUN_ID = 7


def fixture(name):
    return (FIXTURES / f"{name}.jsonl").read_bytes()


def parse(data):
    return [json.loads(line) for line in data.splitlines()]


class Recorder:
    """Stands for the engine and the executor, and lists the calls that a handle makes to them."""

    def __init__(self, spool=None):
        self.calls = []
        self._spool = spool

    def spool_path(self, handle):
        return self._spool

    def on_idle(self, handle, stream, template):
        stream.close()
        self.calls.append(("on_idle", handle.pid))

    def __getattr__(self, name):
        return lambda run_id, *args: self.calls.append((name, *args))

    def names(self):
        return [name for name, *_ in self.calls]

    def values(self, wanted):
        return [args[0] for name, *args in self.calls if name == wanted]


def new_handle(recorder, address=None):
    handle = SupervisorHandle(recorder, RUN_ID, Placement("process", address=address), recorder)
    handle.on_resumed = recorder.resumed
    return handle


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def exchange(data, *, address=None, before=None):
    """Send a handle a supervisor's bytes. Returns its calls, and what `before` made it send."""

    async def main():
        recorder = Recorder()
        handle = new_handle(recorder, address)
        daemon, supervisor = socket.socketpair()
        daemon.setblocking(False)
        with supervisor:
            handle.connect(daemon)
            if before:
                before(handle)
            supervisor.sendall(data)
            await until(lambda: "ended" in recorder.names())
            handle.close()
            return recorder, supervisor.recv(1 << 16)

    return asyncio.run(main())


def test_a_complete_run():
    recorder, _ = exchange(fixture("complete"))

    order = ["ready", "recorded", "asked", "recorded", "asked", "asked", "ended", "on_idle"]
    assert recorder.names() == order
    (log, timing), (kv_set,) = recorder.values("recorded")
    assert (log["op"], log["stream"], log["value"], log["seq"]) == ("log", "stdout", "héllo", 1)
    assert (timing["op"], timing["label"], timing["duration_ms"]) == ("timing", "work", 0.001)
    assert kv_set == {"op": "kv_set", "key": "seen", "value": "1", "seq": 3}
    assert recorder.values("asked") == [
        {"op": "lock", "id": 1, "name": "site", "wait": None},
        {"op": "kv_get", "id": 2, "key": "seen"},
        {"op": "unlock", "id": 1},
    ]
    assert recorder.values("ended") == [
        Outcome(
            status="success",
            result='{"seen": "1"}',
            exit_code=0,
            cpu_ms=33,
            memory_peak=12607488,
            started_at=1798907704372,
            ended_at=1798907704380,
            tail="héllo",
        )
    ]
    assert recorder.values("on_idle") == [27362]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("skipped", {"status": "skipped", "skip_reason": "condition not met", "reason": None}),
        ("timeout", {"reason": "timeout", "detail": "still running after 1s", "signal": 15}),
        ("setup-failure", {"status": "failure", "reason": "spawn", "cpu_ms": None, "retry": True}),
    ],
)
def test_other_outcomes(name, expected):
    recorder, _ = exchange(fixture(name))
    (outcome,) = recorder.values("ended")
    assert {field: getattr(outcome, field) for field in expected} == expected


def test_an_adopted_run_reports_its_start_and_locks_and_can_be_killed():
    def reply(handle):
        handle.kill("killed by `ngn kill`")
        handle.stored(None)

    recorder, sent = exchange(fixture("adopted"), address="adopted", before=reply)

    assert recorder.values("resumed") == [1798907706694]
    assert [(lock["name"], lock["held"]) for lock in recorder.values("asked")] == [("site", True)]
    assert [(end.reason, end.signal) for end in recorder.values("ended")] == [("killed", 9)]
    assert parse(sent) == parse(fixture("adopted.daemon"))


def test_answers_and_acknowledgements_are_sent_as_the_release_expects():
    def reply(handle):
        handle.answer(1, True)
        handle.answer(2, "1")
        for seq in (2, 3, None):
            handle.stored(seq)

    _, sent = exchange(fixture("complete"), before=reply)
    _started, *expected = parse(fixture("complete.daemon"))  # an adopted run is never sent that
    assert parse(sent) == expected


def test_the_spool_of_a_run_that_never_started():
    async def main():
        recorder = Recorder(spool=str(FIXTURES / "unstarted.jsonl"))
        new_handle(recorder, "adopted").on_disconnect()
        return recorder.names()

    assert asyncio.run(main()) == ["prepare_failed"]


def test_unknown_names_are_ignored():
    messages = [{"op": "from_a_later_release"}]
    for message in parse(fixture("complete")):
        if message["op"] == "records":
            message["items"].insert(0, {"op": "from_a_later_release", "seq": 0})
        elif message["op"] == "end":
            message["from_a_later_release"] = 1
        messages.append(message)

    recorder, _ = exchange(b"".join(map(encode, messages)))
    assert recorder.calls == exchange(fixture("complete"))[0].calls


def test_a_supervisor_imports_no_ngnd_module_after_it_has_started():
    """An upgrade may have replaced the files by then."""
    script = (
        "import sys, ngnd.supervisor.zygote\n"
        "for name, module in sys.modules.items():\n"
        "    if name.startswith('ngnd.'): print(module.__file__)"
    )
    top = Path(ngnd.__file__).parents[1]
    files = subprocess.check_output([sys.executable, "-Sc", script], cwd=top, text=True)
    late_imports = set()
    for file in files.splitlines():
        for function in ast.walk(ast.parse(Path(file).read_text())):
            if isinstance(function, ast.FunctionDef):
                late_imports.update(imported_by(function))
    assert "psutil" in late_imports  # shows that the search works
    assert [name for name in late_imports if name.startswith(("ngnd", "."))] == []


def imported_by(function):
    for node in ast.walk(function):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


@pytest.mark.parametrize("seed", range(5))
def test_a_socket_writer_keeps_order_and_never_blocks(seed):
    rng = random.Random(seed)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        writer = SocketWriter(ours)
        chunks = [rng.randbytes(rng.choice([1, 1000, 500_000])) for _ in range(20)]
        for chunk in chunks:
            writer.write(chunk)
        assert writer.pending_bytes
        expected, received = b"".join(chunks), bytearray()
        while len(received) < len(expected):
            writer.flush()
            received += theirs.recv(rng.choice([100, 1 << 20]))
        assert received == expected and not writer.pending_bytes

        theirs.close()
        writer.write(b"for nobody")
        assert not writer.pending_bytes

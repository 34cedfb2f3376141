import json
import socket

import pytest

from ngnd.api import messages
from ngnd.api.client import ControlClient
from ngnd.api.wire import ControlRequest
from ngnd.core.problem import Problem, RefusedError
from ngnd.system.control import short_path

# As release 0.1.0 sends them. A command may be of another release than the running scheduler.
REQUESTS = [
    (messages.StatusRequest(), {"op": "status"}),
    (messages.ReloadRequest(allow_empty=True), {"op": "reload", "allow_empty": True}),
    (
        messages.TriggerRequest(task="a", wait=True, cause="once", env={"A": "b"}),
        {"op": "trigger", "task": "a", "wait": True, "trigger": "once", "env": {"A": "b"}},
    ),
    (
        messages.TriggerRequest(task="a", params={"A": "b"}, for_time="2030-01-31", alone=True),
        {"op": "trigger with options", "task": "a", "wait": False, "trigger": "manual", "env": None}
        | {"params": {"A": "b"}, "for": "2030-01-31", "alone": True},
    ),
    (
        messages.RerunRequest(run_id=3, first_step="b", alone=True),
        {"op": "rerun", "run": 3, "from": "b", "alone": True},
    ),
    (messages.ChainStatusRequest(fire_ids=[3]), {"op": "chain_status", "runs": [3]}),
    (
        messages.BackfillRequest(task="a", first="1", last="2", params={"A": "b"}, dry_run=True),
        {"op": "backfill", "task": "a", "from": "1", "to": "2", "params": {"A": "b"}}
        | {"alone": False, "dry_run": True},
    ),
    (
        messages.BackfillStatusRequest(task="a", cancel=True),
        {"op": "backfill_status", "task": "a", "cancel": True},
    ),
    (messages.RunCodeRequest(code="pass"), {"op": "live", "code": "pass"}),
    (messages.KillRequest(task="a", run_id=3), {"op": "kill", "task": "a", "run": 3, "wait": True}),
    (
        messages.PauseRequest(task="*", duration_ms=5, until=9, reason="why"),
        {"op": "pause", "task": "*", "duration": 5, "until": 9, "reason": "why"},
    ),
    (messages.ResumeRequest(task="a"), {"op": "resume", "task": "a"}),
    (
        messages.AckRequest(tasks=["a"], reason="why"),
        {"op": "ack", "tasks": ["a"], "reason": "why"},
    ),
    (messages.MatchRequest(pattern="a*"), {"op": "match", "pattern": "a*"}),
    (messages.JobSetupRequest(task="a", step="b"), {"op": "job_setup", "task": "a", "step": "b"}),
    (
        messages.QueueRequest(task="a", name="q", path="/a.db", action="show", older_than_ms=5),
        {"op": "queue", "task": "a", "name": "q", "path": "/a.db", "action": "show", "limit": 20}
        | {"status": None, "job_ids": None, "keys": None, "groups": None, "older_than": 5},
    ),
    (messages.ReadHistoryRequest(), {"op": "read_history"}),
    (messages.StopRequest(), {"op": "stop"}),
    (messages.HandOverRequest(), {"op": "hand_over"}),
]


@pytest.mark.parametrize(("typed", "wire"), REQUESTS, ids=[wire["op"] for _, wire in REQUESTS])
def test_requests_keep_their_wire_names(typed, wire):
    assert typed.to_wire() == wire
    parsed = messages.parse_request(wire | {"from_a_later_release": 1})
    assert (type(parsed), vars(parsed)) == (type(typed), vars(typed))


def test_every_request_is_listed_above():
    assert {type(typed) for typed, _ in REQUESTS} == set(ControlRequest.__subclasses__())


def test_problems_survive_the_wire():
    problems = [Problem("a.yaml", 3, "schedule", "bad", "a")]
    wire = json.dumps(messages.ReloadReply(task_count=2, problems=problems).to_wire())
    assert json.loads(wire) == {"tasks": 2, "problems": [["a.yaml", 3, "schedule", "bad", "a"]]}
    assert messages.ReloadReply.from_wire(json.loads(wire)).problems[0].field == "schedule"


def test_a_bad_request_is_refused_and_the_scheduler_goes_on(project):
    project.start()
    for line, expected in {
        b'{"op": "pause"}': "task is missing",
        b'{"op": "kill", "run": "7"}': "run must be int",
        b'{"op": "kill", "run": true}': "run must be int",
        b'{"op": "kill"}': "name a task or a run",
        b'{"op": "fly"}': "does not know how to fly",
        b"[1]": "cannot read this request",
        b"not json": "cannot read this request",
    }.items():
        with socket.socket(socket.AF_UNIX) as connection:
            with short_path(project.locations.socket) as path:
                connection.connect(path)
            connection.sendall(line + b"\n")
            assert expected in json.loads(connection.recv(1 << 16))["error"]
    client = ControlClient(project.locations.socket)
    assert client.send(messages.StatusRequest()).pid == project.daemon.pid
    with pytest.raises(RefusedError, match="there is no task nope"):
        client.send(messages.TriggerRequest(task="nope"))

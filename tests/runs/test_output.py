"""Seeded properties of a run's log: however the bytes are cut up, the same is kept and masked."""

import json
import random
import socket
from urllib.parse import quote

import pytest

from ngnd.core.messages import MAX_MESSAGE_BYTES, encode
from ngnd.supervisor.channel import JobChannel
from ngnd.supervisor.lines import MAX_ROW_BYTES
from ngnd.supervisor.link import DaemonLink
from ngnd.supervisor.mask import Masker
from ngnd.supervisor.output import RunLog
from ngnd.system.scope import unit_name
from tests.support.logs import logged


@pytest.mark.parametrize("seed", range(50))
def test_no_way_of_cutting_the_output_lets_a_secret_through(seed):
    rng = random.Random(seed)
    secrets = ["".join(rng.choices("ab", k=rng.randint(2, 9))) for _ in range(3)]
    pieces = [*secrets, *(secret[:-1] for secret in secrets), "a", " ", "\n"]
    data = "".join(rng.choices(pieces, k=200)).encode() + b"."
    text = "\n".join(r["value"] for r in logged(data, rng, secrets=secrets, sizes=(1, 2, 5)))
    assert text == Masker(secrets).mask_text(data.decode())
    assert not any(secret in text for secret in secrets)


def test_a_secret_is_masked_as_programs_quote_it():
    secret = 'p@ss "wörd"\nsecond-line-of-it'
    masker = Masker([secret])
    assert masker.mask_text(json.dumps(secret)) == '"***"'
    assert masker.mask_text(f"?key={quote(secret, safe='')} second-line-of-it") == "?key=*** ***"
    assert masker.mask_json({secret: [secret, 1, None]}) == {"***": ["***", 1, None]}
    assert Masker(["12345678"]).mask_json([12345678]) == ["***"]


@pytest.mark.parametrize("seed", range(40))
def test_what_is_kept_and_left_out_adds_up(seed):
    rng = random.Random(seed)
    limit = rng.choice([1, 100, 5000, 100_000])
    lines = [rng.choice("xé€") * rng.choice([20, 80, 30_000]) for _ in range(60)]
    data = "".join(f"{line}\n" for line in lines[: rng.randint(1, 60)]).encode()
    records = logged(data, rng, limit=limit)
    kept = [r["value"].encode() for r in records if r["stream"] == "stdout"]
    gaps = [int(r["value"].split()[0]) for r in records if r["stream"] == "ngn"]
    assert max(map(len, kept), default=0) <= MAX_ROW_BYTES
    size = sum(map(len, kept))
    assert size <= limit + 8 and bool(gaps) == (len(data) > limit)
    assert 0 <= len(data) - sum(gaps) - size <= len(kept)  # less a newline for some rows
    assert limit < 100 or "\ufffd".encode() not in b"".join(kept)


@pytest.mark.parametrize(
    "sent",
    [
        b"not json\n",
        b"[1]\n",
        b"[" * 30_000 + b"\n",
        encode({"op": "end", "status": "success"}),
        encode({"op": "outcome", "status": "running"}),
        encode({"op": "log", "status": "info", "value": {}}),
        encode({"op": "kv_set", "key": "k" * 2000, "value": ""}),
        encode({"op": "lock", "id": [], "name": "x", "wait": None}),
        encode({"op": "timing", "label": "x", "started_at": 1e99, "duration_ms": 1}),
        b"x" * (MAX_MESSAGE_BYTES + 1),
    ],
    ids=lambda sent: sent[:24].decode(),
)
def test_nothing_malformed_from_a_job_reaches_the_daemon(sent):
    (ours, job), (supervisor, daemon) = socket.socketpair(), socket.socketpair()
    link = DaemonLink(supervisor)
    channel = JobChannel(ours, link, RunLog(100, link.queue_record, None))
    with ours, job, daemon, link.daemon:
        with pytest.raises(ValueError):
            for at in range(0, len(sent), 1 << 15):
                job.sendall(sent[at : at + (1 << 15)])
                channel.read()
        assert not (channel.open or link.queued_records or link.requests)


def test_a_read_follows_the_write_before_it_even_if_the_started_message_is_late():
    (ours, job), (supervisor, daemon) = socket.socketpair(), socket.socketpair()
    link = DaemonLink(supervisor)
    channel = JobChannel(ours, link, RunLog(100, link.queue_record, None))
    with ours, job, daemon, supervisor:
        job.sendall(encode({"op": "kv_set", "key": "k", "value": ""}))
        job.sendall(encode({"op": "kv_get", "key": "k", "id": 1}))
        channel.read()
        link.mark_started(1)
        received = [json.loads(line)["op"] for line in daemon.recv(1 << 16).splitlines()]
    assert received == ["records", "kv_get"]


@pytest.mark.parametrize(
    ("key", "unit"),
    [
        ("backup", "ngn-backup-7.scope"),
        ("db/nightly-dump", "ngn-db-nightly\\x2ddump-7.scope"),
        (".é *", "ngn-\\x2e\\xc3\\xa9\\x20\\x2a-7.scope"),
        ("a" + "€" * 99, "ngn-a" + ("\\xe2\\x82\\xac" * 17)[:196] + "-7.scope"),
    ],
)
def test_unit_names_are_escaped_as_systemd_does(key, unit):
    assert unit_name(key, 7) == unit

"""Many crashes, and many runs, on real systemd. NGND_SOAK=1 gives the full sizes."""

import json
import random
import time
from collections import Counter

from tests.support import SOAK, wait_for

NO_OPEN_ROWS = "SELECT 1 FROM task_runs WHERE status IN ('pending', 'running')"


def define_many(box, count, **fields):
    box.write("many.yaml", json.dumps([{"key": f"job-{n}", **fields} for n in range(count)]))
    box.sh("ngn reload")


def pause_and_wait_until_idle(box):
    box.wait_until("ngn pause --all")
    box.wait(lambda: not box.rows(NO_OPEN_ROWS) and not box.scopes(), "all runs to end")


def test_no_fire_runs_twice_through_kill_9(box):
    rng = random.Random(9)
    tasks, kills = (50, 100) if SOAK else (10, 8)
    box.write("/etc/systemd/system/ngnd.service.d/at-once.conf", "[Service]\nRestartSec=0")
    box.sh("systemctl daemon-reload")
    record = 'echo "$NGN_TASK $NGN_SCHEDULED_FOR $NGN_RUN_ID" >> /srv/test/fires'
    define_many(box, tasks, schedule="* * * * * *", command=record, shell="/bin/sh")
    for _ in range(kills):
        time.sleep(rng.uniform(0.2, 2))
        box.wait_until("systemctl kill --kill-who=main --signal=KILL ngnd")
    pause_and_wait_until_idle(box)
    box.wait_until('test -z "$(ls /var/lib/ngn/state/spool)" && ! pgrep -u ngn && ! pgrep ngn-sup')

    fires = [line.split() for line in box.sh("cat /srv/test/fires").splitlines()]
    assert len(fires) > tasks and max(Counter((key, at) for key, at, _ in fires).values()) == 1
    rows = box.rows("SELECT * FROM task_runs")
    ran = [row for row in rows if row["status"] != "skipped"]
    assert {row["status"] for row in ran} == {"success"}
    assert sorted(fires) == sorted([r["task"], str(r["scheduled_for"]), str(r["id"])] for r in ran)
    for key in {row["task"] for row in rows}:
        own = sorted((row["scheduled_for"], row["fires"]) for row in rows if row["task"] == key)
        seconds = [at + 1000 * n for at, count in own for n in range(count)]
        assert seconds == list(range(seconds[0], seconds[-1] + 1, 1000)), (
            "a fire is unaccounted for"
        )


def test_the_daemon_does_not_grow_with_its_runs(box):
    first, last = (1000, 100_000) if SOAK else (300, 900)
    define_many(box, 40, every={"interval": "100ms", "from": "end"}, command=["echo", "hello"])

    def after(runs):
        box.sh("ngn resume --all")
        done = "SELECT sum(successes) AS runs FROM tasks"
        wait_for(lambda: time.sleep(1) or box.rows(done)[0]["runs"] >= runs, "runs", runs)
        pause_and_wait_until_idle(box)
        box.wait_until("! pgrep ngn-supervisor")  # an idle one takes a descriptor, for a while
        process = f"/proc/{box.daemon_pid()}"
        sizes = box.sh(f"awk '/^RssAnon/ {{print $2}}' {process}/status; ls {process}/fd | wc -l")
        return map(int, sizes.split())

    (memory, files), (later_memory, later_files) = after(first), after(last)
    print(f"memory {memory} -> {later_memory} KiB, open files {files} -> {later_files}")
    assert later_files <= files and later_memory < memory + 2048  # SQLite's cache fills up

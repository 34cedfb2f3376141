"""What every coordinator must do."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from ngnd.core.problem import RefusedError
from ngnd.core.run import MISSED, PAUSED, STILL_RUNNING, UNCLAIMED, Pause
from ngnd.core.settings import Retention
from ngnd.core.task import Retry
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.at import OneOffTrigger
from ngnd.core.triggers.cron import CronTrigger
from ngnd.core.triggers.interval_from_end import IntervalFromEndTrigger
from ngnd.fleet import pruning, skipped_ranges
from ngnd.fleet.claims import longest_hold
from ngnd.fleet.client import FleetClient
from ngnd.fleet.connections import open_connection
from ngnd.fleet.coordinator import DatabaseCoordinator
from ngnd.system import clock
from tests.support.fleet import QUICK, FleetHost, at, fires, on_a_loop, select, task, until

JOB = task()


def write(url, sql):
    with contextlib.closing(open_connection(url, 30)) as connection:
        connection.exchange([sql], [], {})


def fall_silent(url, host):
    """As if host `a` had last been heard an hour ago, with nothing still on its way."""
    host.die()
    changes = "seen_at = seen_at - 3600000, serial = serial + 100"
    write(url, f"UPDATE ngn_hosts SET {changes} WHERE host = 'a'")


@on_a_loop
async def test_racing_hosts_make_the_tables_and_each_fire_has_one_winner(url):
    hosts = [FleetHost(url, f"h{n}") for n in range(6)]
    pairs = [(task(f"job{n}"), at(0)) for n in range(50)]
    answers = await asyncio.gather(*(host.claim_all(pairs) for host in hosts))
    for results in zip(*answers, strict=True):
        assert Counter(result.kind for result in results) == {"won": 1, "taken": 5}
    assert select(url, "SELECT version FROM ngn_schema ORDER BY 1") == [(1,), (2,)]


@on_a_loop
async def test_an_outcome_is_shared_and_its_fire_stays_taken(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    assert await a.claim(JOB, at(0)) == "won"
    await a.end(JOB, at(0), "failure", reason="exit", exit_code=7, attempt=2, detail="no room")
    assert fires(url, "status, reason, exit_code, attempt, detail, host") == [
        ("failure", "exit", 7, 2, "no room", "a")
    ]
    assert [await host.claim(JOB, at(0)) for host in (a, b)] == ["taken", "taken"]


@on_a_loop
async def test_odd_text_stays_text(url):
    a = FleetHost(url, "it's")
    odd = task("naïve '; -- %s %(x)s :key {now} \\ 日本", exclusive=("l'é?\"{x}",))
    assert await a.claim(odd, at(0)) == "won"
    other = await FleetHost(url, "b").claim_result(task(exclusive=odd.exclusive), at(0))
    assert other.reason == f'lock "{odd.exclusive[0]}" is held'
    await a.end(odd, at(0), "failure", detail="a\0b\udc80" + "x" * 100_000)
    [(key, detail)] = select(url, "SELECT key, detail FROM ngn_fires WHERE status = 'failure'")
    assert (key, detail[:5], len(detail)) == (odd.key, "a b?x", 1000)


@on_a_loop
async def test_overlap_skip(url):
    a, b, c = (FleetHost(url, name) for name in "abc")
    assert await a.claim(JOB, at(0)) == "won"
    assert await b.claim_result(JOB, at(1)) == ("skip", STILL_RUNNING, "run 1 on a")
    await a.end(JOB, at(0))
    assert await c.claim(JOB, at(1)) == "taken"
    assert await c.claim(JOB, at(2)) == "won"


@on_a_loop
async def test_overlap_allow(url):
    job, a, b = task(overlap="allow"), FleetHost(url, "a"), FleetHost(url, "b")
    results = await a.claim_all([(job, at(0)), (job, at(1))])
    assert [result.kind for result in results] == ["won", "won"]
    assert await b.claim(job, at(2)) == "won"
    a.release(job, at(0), "failure")
    await a.end(job, at(1), "failure")
    await until(lambda: b.task_states.get("job") == (2, None))


@on_a_loop
async def test_overlap_queue_lets_one_fire_wait_in_the_whole_fleet(url):
    job, (a, b, c) = task(overlap="queue"), (FleetHost(url, name) for name in "abc")
    assert await a.claim(job, at(0)) == "won"
    assert await b.claim(job, at(1)) == "wait"
    assert await c.claim(job, at(1)) == "taken"
    assert await c.claim(job, at(2)) == "skip"
    assert await b.claim(job, at(1)) == "wait"
    await a.end(job, at(0))
    assert await c.claim(job, at(3)) == "wait"  # it does not jump the queue
    assert await b.claim(job, at(1)) == "won"
    assert await c.claim(job, at(3)) == "wait"


@on_a_loop
async def test_overlap_replace_has_the_other_host_end_its_run(url):
    job, a, b = task(overlap="replace"), FleetHost(url, "a"), FleetHost(url, "b")
    assert await a.claim(job, at(0)) == "won"
    assert await b.claim(job, at(1)) == "wait"
    await until(lambda: a.killed)
    assert await b.claim(job, at(1)) == "wait"
    await a.end(job, at(0), "failure", reason="killed")
    assert await b.claim(job, at(1)) == "won"
    assert (a.killed, b.killed) == ([1], [])


@on_a_loop
async def test_catching_up_on_all_fires_keeps_their_order(url):
    job, hosts = task(catch_up="all"), [FleetHost(url, name) for name in "abc"]
    kinds = [await host.claim(job, at(n), "catch_up") for n, host in enumerate(hosts)]
    assert kinds == ["won", "wait", "wait"]
    await hosts[0].end(job, at(0))
    assert await hosts[2].claim(job, at(2), "catch_up") == "wait"
    assert await hosts[1].claim(job, at(1), "catch_up") == "won"


@on_a_loop
async def test_locks_are_all_or_none(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    one, both = task("one", exclusive=("x",)), task("both", exclusive=("w", "x"))
    assert await a.claim(one, at(0)) == "won"
    assert await b.claim_result(both, at(0)) == ("skip", 'lock "x" is held', "by one, run 1 on a")
    assert await b.claim(task("other", exclusive=("w",)), at(0)) == "won"


@on_a_loop
async def test_claims_of_one_tick_do_not_share_a_lock(url):
    results = await FleetHost(url, "a").claim_all(
        [(task(key, exclusive=("x",)), at(0)) for key in "pq"]
    )
    assert [result.kind for result in results] == ["won", "skip"]


@on_a_loop
async def test_lock_waiters_take_turns_and_may_give_up(url):
    a, b, c, d = (FleetHost(url, name) for name in "abcd")
    p, q, r, s = (task(key, exclusive=("x",), lock_wait=60_000) for key in "pqrs")
    assert await a.claim(p, at(0)) == "won"
    assert [await b.claim(q, at(1)), await c.claim(r, at(2)), await d.claim(s, at(3))] == [
        "wait"
    ] * 3
    b.skip(q, at(1), reason='lock "x" is held')
    await b.flush()
    assert fires(url, "status, skip_reason", "q") == [("skipped", 'lock "x" is held')]
    await a.end(p, at(0))
    assert [await d.claim(s, at(3)), await c.claim(r, at(2))] == ["wait", "won"]


@on_a_loop
async def test_work_spreads_over_the_hosts_that_are_up(url):
    hosts = [FleetHost(url, name) for name in "abc"]

    def firsts(live):
        lines = [[host.coordinator.delay("job", at(n)) for host in live] for n in range(300)]
        return Counter(line.index(0) for line in lines if line.count(0) == 1)

    await until(lambda: firsts(hosts).total() >= 299)
    assert min(firsts(hosts)[n] for n in range(3)) > 50
    await hosts.pop().coordinator.flush()
    await until(lambda: firsts(hosts).total() >= 299)


@on_a_loop
async def test_a_silent_host_keeps_its_hold_until_its_timeout_has_passed(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    assert await a.claim(JOB, at(0)) == "won"
    fall_silent(url, a)
    assert await b.claim(JOB, at(1)) == "skip"
    write(url, f"UPDATE ngn_fires SET hold_until = hold_until - {longest_hold(JOB)}")
    assert await b.claim(JOB, at(2)) == "won"
    assert fires(url, "status, reason")[0] == ("failure", "lost")


@on_a_loop
async def test_a_host_that_is_up_keeps_its_hold_past_the_timeout(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    assert await a.claim(JOB, at(0)) == "won"
    write(url, "UPDATE ngn_fires SET hold_until = 1")
    assert await b.claim(JOB, at(1)) == "skip"


def test_a_hold_covers_every_attempt():
    job = task(timeout=60_000, kill_after=10_000, retry=Retry(attempts=3))
    assert 3 * 70_000 + 2000 + 4000 <= longest_hold(job) < 4 * 70_000
    assert longest_hold(task(timeout=None)) is None


@on_a_loop
async def test_kill_gives_up_a_silent_hosts_run_until_that_host_reports(url, tmp_path):
    job, a, b = task(timeout=None), FleetHost(url, "a", state=tmp_path), FleetHost(url, "b")
    assert await a.claim(job, at(0)) == "won"
    fall_silent(url, a)
    with contextlib.closing(FleetClient(url, QUICK)) as client:
        assert [run["silent"] for run in client.status()["open"]] == [True]
        client.kill("job")
        assert [run["reason"] for run in client.status()["failing"]] == ["lost"]
    assert await b.claim(job, at(1)) == "won"
    a = FleetHost(url, "a", state=tmp_path, open_run_ids=[1])
    await until(lambda: a.killed == [1])
    await a.end(job, at(0), "failure", reason="killed")
    assert fires(url, "status, reason") == [("failure", "killed"), ("running", None)]


@on_a_loop
async def test_a_restart_keeps_open_runs_and_gives_up_the_rest(url, tmp_path):
    a = FleetHost(url, "a", state=tmp_path)
    kept, forgotten, ended, unstarted = map(task, ("kept", "forgotten", "ended", "unstarted"))
    await a.claim_all([(each, at(0)) for each in (kept, forgotten, ended, unstarted)])
    a.release(ended, at(0))
    a.die()
    a = FleetHost(url, "a", state=tmp_path, open_run_ids=[1, 4], first_id=4)
    assert await a.claim(unstarted, at(0)) == "won"
    assert await a.claim(kept, at(0)) == "taken"
    assert select(url, "SELECT key, status, reason FROM ngn_fires ORDER BY run_id") == [
        ("kept", "running", None),
        ("forgotten", "failure", "lost"),
        ("ended", "success", None),
        ("unstarted", "running", None),
    ]


@on_a_loop
async def test_a_host_cannot_release_anothers_fire(url):
    a, b = FleetHost(url, "same"), FleetHost(url, "same")
    assert [await a.claim(JOB, at(0)), await b.claim(JOB, at(0))] == ["won", "taken"]
    await b.end(JOB, at(0), "failure")
    assert fires(url, "status") == [("running",)]


@on_a_loop
async def test_a_fire_that_one_host_skips_can_still_run_on_another(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    a.skip(JOB, at(0), reason=UNCLAIMED)
    await a.flush()
    assert fires(url, "status, skip_reason") == [("skipped", UNCLAIMED)]
    await b.run(JOB, at(0))
    a.skip(JOB, at(0))
    await a.flush()
    assert fires(url, "status, skip_reason, host") == [("success", None, "b")]


@on_a_loop
async def test_a_long_stop_of_the_whole_fleet_is_one_row(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    year = 365 * 86_400
    for host in (a, b):
        host.skip(JOB, at(-year), year)
        await host.flush()
    assert fires(url, "scheduled_for, last_for, fires, skip_reason") == [
        (at(-year), at(-1), year, MISSED)
    ]
    assert [await b.claim(JOB, at(n)) for n in (-year, -5, -1, 0)] == ["taken"] * 3 + ["won"]


@pytest.mark.parametrize("seed", range(4))
@on_a_loop
async def test_every_fire_is_counted_once_whoever_missed_what(url, seed, monkeypatch):
    monkeypatch.setattr(skipped_ranges, "COVERAGE_PAGE_ROWS", 7)
    rng, hosts = random.Random(seed), [FleetHost(url, name) for name in "abc"]
    job = task(overlap="allow", timing=CronTrigger("* * * * * *")) if seed % 2 else JOB
    known = set(rng.sample(range(120), 25))
    for second in known:
        await rng.choice(hosts).run(job, at(second))
    await hosts[0].run(job, at(50) + 1, trigger="manual")
    for host in hosts * 2:
        first, count = rng.randrange(100), rng.randrange(1, 60)
        host.skip(job, at(first), count)
        known |= set(range(first, first + count))
    await asyncio.gather(*(host.flush() for host in hosts))
    counted = []
    for first, last, count, trigger in fires(url, "scheduled_for, last_for, fires, trigger"):
        assert count == (last - first) // 1000 + 1
        counted += range(first, last + 1, 1000) if trigger != "manual" else ()
    assert counted == [at(second) for second in sorted(known)]


@on_a_loop
async def test_the_row_that_paused_fires_share_is_counted_once(url):
    a = FleetHost(url, "a")
    for count in (1, 2, 3, 6):
        a.skip(JOB, at(0), count, PAUSED)
    await a.flush()
    assert [count for (count,) in fires(url, "fires")] == [1, 1, 1, 3]


@on_a_loop
async def test_a_host_with_a_wrong_clock_takes_nothing_from_the_future(url):
    a, decade = FleetHost(url, "a"), 3650 * 86_400
    result = await a.claim_result(JOB, at(decade))
    assert result.kind == "skip" and "clock" in result.detail
    a.skip(JOB, at(0), decade)
    a.skip(JOB, at(decade))
    await a.flush()
    [(last,)] = fires(url, "last_for")
    assert last <= clock.now()
    assert await a.claim(JOB, last + 1000) == "won"


@on_a_loop
async def test_a_pruned_fire_is_never_claimed_again(url, monkeypatch):
    monkeypatch.setattr(pruning, "DELETE_BATCH_ROWS", 3)
    job, a = task(overlap="allow"), FleetHost(url, "a")
    assert await a.claim(job, at(0)) == "won"
    for second in range(1, 12):
        await a.run(job, at(second))
    await a.run(task("rare"), at(0))
    b = FleetHost(url, "b", retention=Retention(age=60_000, keep=2), prune_s=0.1)
    await until(lambda: fires(url, "scheduled_for") == [(at(0),), (at(10),), (at(11),)])
    assert fires(url, key="rare") == [("success", "a")]
    assert {await b.claim(job, at(second)) for second in range(12)} == {"taken"}
    b.skip(job, at(0), 13)
    await b.flush()
    left = set(fires(url, "scheduled_for, fires")) - {(at(10), 1)}  # its turn may have come too
    assert left == {(at(0), 1), (at(11), 1), (at(12), 1)}


@on_a_loop
async def test_no_row_of_a_one_off_job_outlasts_the_retention(url, monkeypatch):
    def one_off(key, *times):
        return task(key, timing=OneOffTrigger(times, "UTC", even_if_past=True))

    def keys(table):
        return {key for (key,) in select(url, f"SELECT key FROM {table}")}

    monkeypatch.setattr(pruning, "DELETE_BATCH_ROWS", 2)
    monkeypatch.setattr(pruning, "ONE_OFF_STATE_KEPT_MS", 60_000)
    a, now = FleetHost(url, "a"), clock.now()
    for key, status in (("done", "success"), ("failed", "failure"), ("reused", "success")):
        await a.run(one_off(key, at(0)), at(0), status)
    await a.run(task("reused"), at(1))
    await a.run(one_off("young", now - 600_000), now - 600_000)
    await a.run(one_off("twice", at(0), now + 3_600_000), at(0))
    assert await a.claim(one_off("running", at(0)), at(0)) == "won"
    assert await a.claim(one_off("late", at(0)), at(0)) == "won"
    await a.end(one_off("late", at(0)), at(0), ended_at=now)
    a.skip(one_off("missed", at(0)), at(0))
    await a.flush()
    write(url, f"UPDATE ngn_fires SET ended_at = {at(1)} WHERE key = 'missed'")
    write(url, f"INSERT INTO ngn_acks VALUES ('failed', 'failing', {at(1)}, '', 1)")
    pauses = f"('done', NULL, NULL, NULL, {at(1)}, 1), ('failed', 1, NULL, '', {at(1)}, 1)"
    write(url, f"INSERT INTO ngn_pauses VALUES {pauses}")

    FleetHost(url, "b", retention=Retention(age=1_800_000), prune_s=0.1)
    in_use = {"reused", "twice", "running", "late"}
    await until(lambda: keys("ngn_fires") == in_use | {"young"})
    assert keys("ngn_tasks") == in_use
    assert keys("ngn_acks") == set()
    assert keys("ngn_pauses") == {"failed"}  # it is still in force, for the next job with that key


@on_a_loop
async def test_the_table_is_kept_within_its_size(url, monkeypatch):
    monkeypatch.setattr(pruning, "COUNT_PAGE_ROWS", 2)
    job, a = task(overlap="allow"), FleetHost(url, "a")
    await a.run(task("rare"), at(0))
    for second in range(1, 12):
        await a.run(job, at(second))
    b = FleetHost(url, "b", retention=Retention(size=5 * pruning.ROW_BYTES, keep=1), prune_s=0.1)
    await until(lambda: fires(url, "scheduled_for") == [(at(n),) for n in range(7, 12)])
    assert fires(url, key="rare") == [("success", "a")]
    assert {await b.claim(job, at(second)) for second in range(1, 12)} == {"taken"}


@on_a_loop
async def test_an_interval_from_the_end_counts_from_any_hosts_run(url):
    job, a, b = (
        task(timing=IntervalFromEndTrigger(10_000)),
        FleetHost(url, "a"),
        FleetHost(url, "b"),
    )
    assert await a.claim(job, at(0)) == "won"
    assert await b.claim(job, at(1)) == "taken"
    await a.end(job, at(0), ended_at=at(5))
    assert await b.claim(job, at(14)) == "taken"
    assert await b.claim(job, at(15)) == "won"
    await b.end(job, at(15))
    assert await a.claim(job, at(16), "manual") == "won"


@on_a_loop
async def test_after_waits_for_upstreams_on_any_host(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    x, y, job = task("x"), task("y"), task(timing=AfterTrigger(("x", "y")))
    await a.run(x, at(0))
    assert await a.claim(job, at(1), "after") == "taken"
    assert await b.claim(y, at(2)) == "won"
    b.release(y, at(2))
    await b.run(job, at(3), trigger="after")
    await a.run(x, at(4))
    assert await a.claim(job, at(5), "after") == "taken"
    await b.run(x, at(6), "failure")
    await b.run(y, at(7))
    assert await b.claim(job, at(8), "after") == "taken"
    assert fires(url) == [("success", "b")]


@on_a_loop
async def test_failures_in_a_row_are_counted_across_hosts(url):
    a, b, c = (FleetHost(url, name) for name in "abc")
    await a.run(JOB, at(0))
    await b.run(JOB, at(1), "failure")
    await a.run(JOB, at(2), "failure")
    await a.end(JOB, at(2), "failure")  # sent twice, as after a crash
    await c.flush()
    await until(lambda: c.task_states.get("job") == (2, at(0) + 500))


@pytest.mark.parametrize("key", ["job", "*"])
@on_a_loop
async def test_a_pause_holds_on_every_host_and_any_can_lift_it(url, key):
    a, b, pause = FleetHost(url, "a"), FleetHost(url, "b"), Pause(at(0), None, "moving house")
    a.coordinator.pause(key, pause)
    await a.flush()
    assert await b.claim_result(JOB, at(1)) == ("skip", PAUSED, "moving house")
    assert b.pauses == {key: pause}
    await b.run(JOB, at(2), trigger="manual")
    b.coordinator.pause(key, None)
    assert await b.claim(JOB, at(3)) == "won"
    await until(lambda: a.pauses == {key: None})


@on_a_loop
async def test_tables_from_a_newer_release_are_left_alone(url):
    await FleetHost(url, "a").flush()
    write(url, "INSERT INTO ngn_schema VALUES (99)")
    result = await FleetHost(url, "b", reconnect_grace_s=0).claim_result(JOB, at(0))
    assert result.kind == "unreachable" and "upgrade" in result.detail


@pytest.mark.parametrize(
    "bad",
    [
        "mysql://ngn:hunter2@127.0.0.1/x",
        "sqlite::memory:",
        "postgresql://ngn:hun%ter2@127.0.0.1/x",
        "postgresql://ngn:hun@ter2@127.0.0.1/x",
        "postgresql://ngn:hun/ter2@127.0.0.1/x",
        "postgresql://ngn:hun/?ter2@127.0.0.1/x",
    ],
)
@on_a_loop
async def test_a_bad_url_is_refused_without_its_password(bad):
    with pytest.raises(RefusedError, match="postgresql://user") as refusal:
        DatabaseCoordinator(bad, host="a", state_dir=None)
    assert "hun" not in str(refusal.value) and "ter2" not in str(refusal.value)


@on_a_loop
async def test_a_renewal_extends_the_hold_and_takes_new_locks_only_if_free(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    other, edited = task("other", exclusive=("x",)), task(exclusive=("x",), timeout=None)
    assert await a.claim(JOB, at(0)) == await b.claim(other, at(0)) == "won"
    write(url, "UPDATE ngn_fires SET hold_until = 1")
    assert await a.renew(JOB, at(0)) == "won"
    assert fires(url, "hold_until")[0][0] > clock.now()
    assert await a.renew(edited, at(0)) == "skip"
    assert await a.renew(task(exclusive=("x",), lock_wait=5000), at(0)) == "wait"
    await b.end(other, at(0))
    assert await a.renew(edited, at(0)) == "won"
    assert fires(url, "status, hold_until") == [("running", None)]
    assert await b.claim(other, at(1)) == "skip"


@pytest.mark.parametrize("how", ["timeout", "kill"])
@on_a_loop
async def test_a_lost_run_is_counted_and_reported_once_and_cannot_be_renewed(url, tmp_path, how):
    a, b, c = FleetHost(url, "a", state=tmp_path), FleetHost(url, "b"), FleetHost(url, "c")
    assert await a.claim(JOB, at(0)) == "won"
    fall_silent(url, a)
    if how == "kill":
        with contextlib.closing(FleetClient(url, QUICK)) as client:
            client.kill("job")
    else:
        write(url, "UPDATE ngn_fires SET hold_until = 1")
    await until(lambda: b.task_states == c.task_states == {"job": (1, None)})
    await until(lambda: fires(url, "teller") == [(None,)])
    [(key, why, failures)] = b.lost + c.lost
    assert (key, failures) == ("job", 1) and why.startswith("run 1 on a: its host")
    a = FleetHost(url, "a", state=tmp_path, open_run_ids=[1])
    assert await a.renew(JOB, at(0)) == "skip"
    await a.end(JOB, at(0), "failure", reason="unknown")
    assert select(url, "SELECT failures FROM ngn_tasks") == [(1,)]


@on_a_loop
async def test_a_nul_in_a_pause_reason_stops_nothing(url):
    a, b = FleetHost(url, "a"), FleetHost(url, "b")
    a.coordinator.pause("other", Pause(at(0), None, "a\0b \\u0000 \\\0"))
    assert await a.claim(JOB, at(0)) == "won"
    await until(lambda: b.pauses)
    assert b.pauses["other"].reason == "a b \\u0000 \\ "

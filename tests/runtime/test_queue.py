import random
import shutil
import sqlite3
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest

from ngnd.runtime.queue import claims
from ngnd.runtime.queue.job import STATUSES
from tests.support.tasks import local_context

MINUTE = 60_000


def keys(jobs):
    return [job.key for job in jobs]


def test_a_key_is_added_once_in_any_status(ctx):
    queue = ctx.queue("q")
    assert queue.add([{"key": "a", "payload": {"é": [1]}}, {"key": "a"}, {}, {}]) == 3
    (job,) = queue.claim()
    assert (job.payload, job["attempts"], job.status, job.group) == ({"é": [1]}, 1, "leased", None)
    assert queue.complete(job)
    assert (queue.add({"key": "a"}), queue.add([]), ctx.queue("other").add({"key": "a"})) == (
        0,
        0,
        1,
    )
    assert (queue.get("a").status, queue.get("b")) == ("done", None)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"url": "x"}, "no field 'url'"),
        ("text", "a job is a dict"),
        ({"delay": 30}, "no unit"),
        ({"delay": "soon"}, "delay: 'soon' is not a duration"),
        ({"priority": "high"}, "priority must be an integer"),
        ({"max_attempts": 0}, "at least 1"),
        ({"group": ["a"]}, "group must be a string"),
        ({"payload": object()}, "not JSON serializable"),
        ({"payload": float("nan")}, "not JSON compliant"),
    ],
)
def test_one_bad_job_adds_none(ctx, job, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ctx.queue("q").add([{"key": "fine"}, job])
    assert ctx.queue("q").stats()["ready"] == 0


@pytest.mark.parametrize(
    "options", [{"lease": "0s"}, {"lease": 5}, {"backoff": {"max": "1m"}}, {"db": "x.db"}]
)
def test_bad_options_are_named(ctx, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ctx.queue("q", **options)


def test_priority_then_age_and_delay(ctx, clock):
    queue = ctx.queue("q")
    queue.add([{"key": "old"}, {"key": "new"}, {"key": "top", "priority": 5}])
    queue.add({"key": "late", "priority": 9, "delay": timedelta(minutes=1)})
    assert keys(queue.claim(2)) == ["top", "old"]
    clock.now += MINUTE
    assert keys(queue.claim(9)) == ["late", "new"]


def test_a_held_group_gives_no_more(ctx, tmp_path):
    queue, rival = ctx.queue("q"), local_context(tmp_path).queue("q")
    queue.add({"key": name, "group": name[0]} for name in ("a1", "a2", "b1"))
    first, _ = queue.claim(9)
    assert rival.claim(9) == []
    queue.complete(first)
    assert keys(rival.claim(9)) == ["a2"]


def test_a_lost_lease_cannot_be_settled(ctx, clock):
    queue = ctx.queue("q", lease="1m", max_attempts=2)
    queue.add({"key": "a"})
    (stale,) = queue.claim()
    clock.now += MINUTE - 1
    assert queue.claim() == []
    clock.now += 1
    (fresh,) = queue.claim()
    assert (fresh.attempts, fresh.last_error) == (2, "the lease ran out")
    assert [queue.complete(stale), queue.fail(stale), queue.release(stale)] == [False] * 3
    assert queue.get("a").status == "leased"
    clock.now += MINUTE
    assert (queue.claim(), queue.get("a").status) == ([], "dead")


@pytest.mark.parametrize(
    ("backoff", "waits"), [("90s", [90, 90, 90]), ({"base": "1m", "max": "3m"}, [60, 120, 180])]
)
def test_backoff_then_dead(ctx, clock, backoff, waits):
    queue = ctx.queue("q", backoff=backoff)
    queue.add({"key": "a", "max_attempts": 4})
    for seconds in waits:
        queue.fail(*queue.claim(), ValueError("no"))
        clock.now += seconds * 1000 - 1
        assert queue.claim() == []
        clock.now += 1
    queue.fail(*queue.claim(), "never")
    job = queue.get("a")
    assert (job.status, job.attempts, job.last_error) == ("dead", 4, "never")


def test_a_failure_waits_for_the_next_tick(tmp_path, clock):
    queue = local_context(tmp_path, next_at=clock.now + MINUTE).queue("q")
    queue.add({"key": "a"})
    queue.fail(*queue.claim(), KeyError("k"))
    assert queue.claim() == []
    clock.now += MINUTE
    assert queue.claim()[0].last_error == "KeyError: 'k'"


def test_add_statement_shares_its_batch(ctx):
    queue = ctx.queue("q")
    ctx.sqlite.execute("CREATE TABLE t (n UNIQUE)")
    ctx.sqlite.batch([queue.add_statement({"key": "a"}), "INSERT INTO t VALUES (1)"])
    with pytest.raises(sqlite3.IntegrityError):
        ctx.sqlite.batch([queue.add_statement({"key": "b"}), "INSERT INTO t VALUES (1)"])
    assert keys(queue.claim(9)) == ["a"]


def test_park_reopen_prune(ctx, clock):
    queue = ctx.queue("q", max_attempts=1)
    queue.add({"key": name, "group": name[0]} for name in ("a1", "b1", "c1", "c2"))
    assert queue.park({"group_not_in": ["a", "b"]}, "no extractor") == 2
    assert queue.get("c1").last_error == "no extractor"
    done, dead = queue.claim(9)
    queue.complete(done)
    queue.fail(dead)
    assert (queue.reopen({"group": []}), queue.reopen({"group": "c", "key": ["c2"]})) == (0, 1)
    clock.now += MINUTE
    counts = {"ready": 1, "leased": 0, "done": 1, "dead": 1, "parked": 1}
    assert queue.stats() == {**counts, "oldest_age_ms": MINUTE}
    assert (queue.prune("2m"), queue.prune(older_than="1m")) == (0, 1)
    assert (queue.reopen({}, from_=["dead"]), queue.get("b1").attempts) == (1, 0)
    assert (queue.park({"key": "c2"}), queue.add({"key": "a1"})) == (1, 1)
    with pytest.raises(ValueError, match="groupNotIn"):
        queue.park({"groupNotIn": ["a"]})
    with pytest.raises(ValueError, match="leased"):
        queue.reopen(from_=["leased"])


def test_users_own_sql_is_safe(ctx):
    queue = ctx.queue("q")
    queue.add({"key": name, "group": name} for name in "abcd")
    ctx.sqlite.execute("UPDATE _ngn_jobs SET payload = '{' WHERE key = 'a'")
    ctx.sqlite.execute("DELETE FROM _ngn_jobs WHERE key = 'b'")
    ctx.sqlite.execute("UPDATE _ngn_jobs SET priority = -1 WHERE key = 'c'")
    assert keys(queue.claim() + queue.claim(9)) == ["d", "c"]
    assert queue.stats()["dead"] == 1


def test_an_add_writes_little_more_than_one_page(ctx):
    queue = ctx.queue("q")
    ctx.sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for n in range(500):
        queue.add({"payload": n, "group": n % 3})
        assert queue.stats()["ready"] == n + 1
    assert ctx.sqlite.execute("PRAGMA wal_checkpoint").rows[0]["log"] < 500 * 1.5
    assert ctx.sqlite.execute("SELECT 1 FROM _ngn_jobs WHERE group_id IS NULL").rows[128:] == []


def test_pruning_forgets_a_group_and_its_other_jobs_can_come_back(ctx):
    queue = ctx.queue("q", max_attempts=1)
    queue.add({"key": name, "group": "a"} for name in ("done", "dead"))
    queue.complete(*queue.claim())
    queue.fail(*queue.claim())
    assert queue.prune(0) == 1
    assert ctx.sqlite.execute("SELECT * FROM _ngn_groups").rows == []
    queue.add({"key": "new", "group": "b"})  # takes the number that a had
    queue.reopen(from_="dead")
    assert keys(queue.claim(9)) == ["new", "dead"]


def test_finished_jobs_add_no_work(tmp_path):
    def steps(size):
        queue, counted = local_context(tmp_path, database=f"{size}.db").queue("q"), []
        queue.add({"key": n} for n in range(size))
        (oldest,) = queue.claim()
        queue.work(lambda job: None, max=size - 5)
        queue.db.client.set_progress_handler(lambda: counted.append(1), 10)
        queue.release(oldest)
        queue.complete(*queue.claim())
        assert (queue.stats()["ready"], queue.prune("1d")) == (4, 0)
        return len(counted)

    assert steps(5000) <= steps(100) * 1.2


def test_a_queue_written_by_0_1_0_still_works(ctx, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/0.1.0/queue.db", tmp_path / "job.db")
    queue, seen = ctx.queue("pages"), []
    assert queue.work(lambda job: seen.append((job.key, job.payload, job.attempts))).done == 3
    assert seen == [("urgent", {"n": 5}, 1), ("leased", {"n": 2}, 2), ("delayed", {"n": 3}, 1)]
    assert [queue.stats()[status] for status in ("done", "dead", "parked")] == [4, 1, 1]


def test_a_later_layout_is_refused(ctx):
    ctx.queue("q")
    ctx.sqlite.execute("INSERT INTO _ngn_queue_layout VALUES ('999', 0)")
    with pytest.raises(RuntimeError, match="later release"):
        ctx.queue("q")


@pytest.mark.parametrize("seed", range(8))
def test_claims_agree_with_the_plain_rules(ctx, clock, monkeypatch, seed):
    monkeypatch.setattr(claims, "WAKE_BATCH_JOBS", 3)
    rng, queue, held = random.Random(seed), ctx.queue("q", lease="40s", backoff="5s"), []
    for _ in range(300):
        clock.now += rng.randrange(2000)
        group, priority = rng.choice([None, *"abcde"]), rng.randrange(-2, 3)
        queue.add({"group": group, "priority": priority, "delay": rng.choice([0, 0, "9s"])})
        if rng.random() < 0.1:
            rng.choice([queue.park, queue.reopen])({"group": rng.choice("abcde")})
        if rng.random() < 0.3:
            change_at_random(rng, queue)
        if held and rng.random() < 0.8:
            settle = rng.choice([queue.complete, queue.fail, queue.release])
            settle(held.pop(rng.randrange(len(held))))
        limit = rng.choice([1, 1, 3])
        taken = queue.claim(limit) if rng.random() < 0.5 else None
        ctx.sqlite.execute("UPDATE _ngn_jobs SET created_at = id")  # copies too age in order
        rows = ctx.sqlite.execute("SELECT * FROM _ngn_jobs WHERE queue = 'q'").rows
        counts = Counter(row["status"] for row in rows)
        ages = [clock.now - row["created_at"] for row in rows if row["status"] == "ready"]
        assert queue.stats() == {
            **{status: counts[status] for status in STATUSES},
            "oldest_age_ms": max(ages, default=None),
        }
        if taken is not None:
            held += taken
            check_claim(taken, limit, rows, clock.now)


def change_at_random(rng, queue):
    """Prune, or change one job that no worker holds as a user's SQL might."""
    if rng.random() < 0.3:
        queue.prune(0, rng.sample(["done", "dead", "parked"], 2))
        return
    ids = queue.db.execute("SELECT id FROM _ngn_jobs WHERE status != 'leased' ORDER BY id").rows
    columns = [row["name"] for row in queue.db.execute("PRAGMA table_info(_ngn_jobs)")][1:]
    change = rng.choice(
        [
            *(
                f"INSERT OR IGNORE INTO _ngn_jobs SELECT {id}, {', '.join(columns)} FROM _ngn_jobs"
                for id in ("NULL", "id - 1", "id + 500")
            ),
            "DELETE FROM _ngn_jobs",
            "UPDATE _ngn_jobs SET status = 'dead', wake_at = NULL",
            "UPDATE _ngn_jobs SET status = 'ready', attempts = 0",
            f"UPDATE _ngn_jobs SET group_key = '{rng.choice('abcdef')}'",
            "UPDATE _ngn_jobs SET queue = CASE queue WHEN 'q' THEN 'other' ELSE 'q' END",
        ]
    )
    queue.db.execute(f"{change} WHERE id = ?", rng.choice(ids[-3:] if rng.random() < 0.5 else ids))


def check_claim(taken, limit, rows, now):
    busy = Counter(row["group_key"] for row in rows if row["status"] == "leased")
    del busy[""]
    assert set(busy.values()) <= {1}
    left = [row for row in rows if row["status"] == "ready" and (row["wake_at"] or 0) <= now]
    free = [row for row in left if row["group_key"] not in busy]
    assert len(taken) == limit or not free
    for job in taken:
        assert all(row["priority"] <= job.priority for row in free)
        mates = [row for row in left if row["group_key"] == (job.group or "")]
        assert all((row["priority"], -row["id"]) < (job.priority, -job.id) for row in mates)


@pytest.mark.parametrize(
    "shape",
    [
        lambda n: {},
        lambda n: {"group": "held" if n > 40 else n, "priority": n > 40},
        lambda n: {"group": n, "priority": n},
        lambda n: {"delay": "1h", "priority": 1, "group": n} if n > 40 else {},
    ],
)
def test_a_backlog_adds_no_work(tmp_path, shape):
    def steps(size):
        queue, counted = local_context(tmp_path, database=f"{size}.db").queue("q"), []
        queue.add({"key": n, **shape(n)} for n in range(size))
        queue.claim()
        queue.db.client.set_progress_handler(lambda: counted.append(1), 10)
        for job in queue.claim(10):
            queue.complete(job)
        queue.stats()
        queue.park({"key": 7})
        queue.park({"group": 8})
        return len(counted)

    assert steps(10_000) <= steps(100) * 1.2

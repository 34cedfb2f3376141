"""Several processes on one queue, some of which die."""

import fcntl
import multiprocessing
import os
import random
import signal
import time

from tests.support import SOAK, wait_for
from tests.support.tasks import local_context

JOBS = 100_000 if SOAK else 6000
GROUPS = 40
forks = multiprocessing.get_context("fork")


def open_queue(folder):
    return local_context(folder).queue("q", lease="5s" if SOAK else "2s", backoff="10ms")


def unfinished(queue):
    stats = queue.stats()
    return stats["ready"] + stats["leased"]


def serve(folder):
    journal = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def handler(job):
        # The kernel is the judge: it drops a lock when its holder is killed, and not before.
        with open(folder / "locks" / (job.group or f"job{job.payload}"), "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.write(journal, b"clash\n")
            if job.payload % 997 == 0:
                raise ValueError("this one never works")
            if job.payload % 50 == 0:
                time.sleep(0.001)
            os.write(journal, f"{job.payload}:{job.attempts}\n".encode())

    queue = open_queue(folder)
    while unfinished(queue):
        queue.work(handler, concurrency=2)
        time.sleep(0.02)


def start(target, *arguments):
    process = forks.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def in_subprocess(function):
    """Call it in a process of its own: a connection open here would be inherited by the forks."""
    process = start(function)
    process.join()
    assert process.exitcode == 0


def test_four_processes_work_one_queue_while_some_are_killed(tmp_path):
    rng, journal = random.Random(1), tmp_path / "journal"
    (tmp_path / "locks").mkdir()
    journal.touch()
    jobs = [
        {"payload": n, "group": rng.randrange(GROUPS) if n % 9 else None, "priority": n % 3}
        for n in range(JOBS)
    ]
    in_subprocess(lambda: open_queue(tmp_path).add(jobs))
    workers = [start(serve, tmp_path) for _ in range(4)]
    kills = 20 if SOAK else 4
    for kill in range(1, kills + 1):
        enough = JOBS * 4 * kill // kills
        wait_for(lambda size=enough: journal.stat().st_size > size, "progress", 120)
        victim = workers.pop(rng.randrange(4))
        victim.kill()
        victim.join()
        workers.append(start(serve, tmp_path))
    for worker in workers:
        worker.join(300)
    assert [worker.exitcode for worker in workers] == [0] * 4

    lines = journal.read_text().split()
    assert "clash" not in lines
    assert len(set(lines)) == len(lines), "an attempt was made twice"
    queue = open_queue(tmp_path)
    rows = queue.db.execute("SELECT payload, status FROM _ngn_jobs").rows
    assert {status for _, status in rows} == {"done", "dead"}
    done = {payload for payload, status in rows if status == "done"}
    assert done <= {line.split(":")[0] for line in lines}
    hopeless = len(range(0, JOBS, 997))
    assert hopeless <= queue.stats()["dead"] == JOBS - len(done) <= hopeless + kills


def test_a_job_that_kills_its_worker_dies_alone(tmp_path, clock):
    def work():
        queue = open_queue(tmp_path)
        queue.add({"key": n, "max_attempts": 2} for n in range(500))
        queue.work(lambda job: job.key == "300" and os.kill(os.getpid(), signal.SIGKILL))

    for _ in range(3):
        start(work).join()
        clock.now += 60_000
    queue = open_queue(tmp_path)
    assert (queue.stats()["done"], queue.get(300).status) == (499, "dead")

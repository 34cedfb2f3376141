"""The real engine with a fake clock, executor and store, which a test can crash and restart.

Jobs, like supervisors, outlive the scheduler. The store loses what a crash finds unwritten.
"""

import copy
import heapq
import itertools
import random
from dataclasses import dataclass
from typing import NamedTuple

from ngnd.core.launch import Launch, Placement
from ngnd.core.run import Outcome
from ngnd.engine.engine import Engine
from ngnd.engine.state import EngineContext
from tests.support.fake_store import Disk, FakeStore

START = 1_800_000_000_000


class _Event(NamedTuple):
    """Something that will happen outside the engine."""

    at: int
    serial: int
    outlives: bool
    action: object


@dataclass
class JobStart:
    """A job's own record of being started."""

    task: object
    fire: int
    attempt: int
    trigger: str
    run_id: int
    at: int
    elapsed: int
    ended: int | None = None


class FakeJob:
    """A `RunHandle` whose job does nothing but take simulated time."""

    def __init__(self, sim, launch, events):
        self.sim, self.events, self.task, self.run = sim, events, launch.task, launch.run
        self.address = f"job-{next(sim.serial)}"
        self.placement = Placement(None)
        self.record = self.outcome = None
        self.gone = False

    def become_ready(self):
        if not self.gone:
            self.placement = Placement(None, address=self.address)
            self.events.ready(self.run.id)

    def start(self, now):
        sim, run = self.sim, self.run
        assert self.record is None
        if self.gone:
            return
        assert sim.disk.ledger.get(run.id), "started without a claim on disk"
        self.record = JobStart(
            self.task, run.scheduled_for, run.attempt, run.trigger, run.id, now, sim.elapsed
        )
        sim.on_start(self.record)
        sim.starts.append(self.record)
        length, ok = sim.behave(self.record)
        outcome = Outcome(status="success") if ok else Outcome(status="failure", reason="exit")
        sim.later(length, lambda: self.end(outcome), outlives=True)

    def end(self, outcome):
        if self.outcome is None:
            self.outcome, self.record.ended = outcome, self.sim.elapsed
            self.report()

    def report(self):
        if self.events and self.outcome:
            self.events.ended(self.run.id, self.outcome)

    def die(self):
        """Its supervisor is killed before the start."""
        if self.record is None and not self.gone and self.events:
            self.gone = True
            self.sim.later(1, lambda: self.events.prepare_failed(self.run.id))

    def discard(self):
        assert self.record is None, "discarded after its start"
        self.gone = True
        self.sim.jobs.pop(self.address, None)

    def kill(self, detail):
        if self.record:
            killed = Outcome(status="failure", reason="killed", detail=detail)
            self.sim.later(5, lambda: self.end(killed), outlives=True)

    def kept(self):
        pass

    def stored(self, seq):
        self.sim.jobs.pop(self.address, None)

    def answer(self, request, value):
        self.sim.answers.append((self.run.id, request, value))


class Simulation:
    """Drives an engine through simulated time. It is also its executor, adopter and probe.

    `behave` gives each job's length in ms and whether it succeeds. `on_start` sees each start.
    """

    def __init__(self, seed=0, *, max_running=None):
        self.random = random.Random(seed)
        self.max_running = max_running
        self.elapsed, self.offset, self.boot = 0, START, "boot-1"
        self.tasks, self.jobs, self.starts, self.answers = {}, {}, [], []
        self.disk, self.engine, self.claim_error = Disk(), None, None
        self.coordinator = None
        self.has_systemd, self.unmet, self.probes = False, {}, 0
        self.prepare_times, self.write_times = [10], [2]
        self.behave = lambda start: (100, True)
        self.on_start = lambda start: None
        self.serial = itertools.count()
        self._events = []

    def now(self):
        return self.offset + self.elapsed

    def later(self, delay, action, *, outlives=False):
        """Run an action after a delay. A crash cancels it, unless it `outlives` the scheduler."""
        heapq.heappush(
            self._events, _Event(self.elapsed + delay, next(self.serial), outlives, action)
        )

    def advance(self, span):
        end = self.elapsed + span
        while True:
            timer = self.engine and self.engine.context.timers.first()
            timer_at = max(timer.at - self.offset, self.elapsed) if timer else end + 1
            event_at = self._events[0].at if self._events else end + 1
            if min(timer_at, event_at) > end:
                break
            self.elapsed = min(timer_at, event_at)
            if event_at <= timer_at:
                heapq.heappop(self._events).action()
            else:
                self.engine.context.timers.run(self.now())
        self.elapsed = end

    def lead_time_ms(self, task, burst_size):
        return 300

    def prepare(self, launch, events):
        job = FakeJob(self, launch, events)
        self.jobs[job.address] = job
        self.later(self.random.choice(self.prepare_times), job.become_ready)
        return job

    def find_unmet(self, requirements, done):
        self.probes += 1
        answer = {name: self.unmet[name] for name in requirements if name in self.unmet}
        self.later(5, lambda: done(answer))

    def adopt(self, run, events):
        job = self.jobs.get(run.address)
        if job is None:
            lost = Outcome(status="failure", reason="lost")
            self.later(0, lambda: events.ended(run.id, lost))
            return FakeJob(self, Launch(None, run, None, None), None)
        job.run, job.events = run, events
        if job.record is None:
            self.later(0, lambda: events.prepare_failed(run.id))
        else:
            self.later(0, lambda: (events.resumed(run.id, job.record.at), job.report()))
        return job

    def start(self, listeners=(), *, new_boot=False):
        self.recover(listeners)
        self.engine.start(new_boot=new_boot)
        return self

    def recover(self, listeners=()):
        """Make an engine from what is on disk, and let it adopt its runs, but do not start it."""
        disk = copy.deepcopy(Disk(self.disk.ledger, {}, self.disk.task_states, self.disk.pauses))
        self.store = FakeStore(self)
        context = EngineContext(
            now=self.now,
            executor=self,
            store=self.store,
            host="host",
            boot=self.boot,
            listeners=listeners,
            coordinator=self.coordinator,
            probe=self,
            has_systemd=self.has_systemd,
            max_running=self.max_running,
            last_id=self.disk.last_id,
            task_states=disk.task_states,
            pauses=disk.pauses,
        )
        engine = Engine(context)
        engine.update(self.tasks.values())
        engine.recover([disk.ledger[run_id] for run_id in sorted(disk.ledger)], self)
        self.advance(0)
        self.engine = engine

    def crash(self):
        self.engine = None
        self._events = sorted(event for event in self._events if event.outlives)
        for job in self.jobs.values():
            job.events, job.gone = None, job.gone or job.record is None

    def cut_power(self):
        self.crash()
        for job in self.jobs.values():
            if job.record and job.record.ended is None:
                job.record.ended = self.elapsed
        self.jobs, self._events, self.boot = {}, [], f"boot-{next(self.serial) + 2}"

    def step_clock(self, step):
        self.offset += step
        if self.engine:
            self.engine.clock_stepped(step)

    def define(self, *tasks):
        if self.engine:
            self.engine.update(tasks)
        self.tasks |= {task.key: task for task in tasks}

    def remove(self, key):
        if self.engine:
            self.engine.update([], [key])
        self.tasks.pop(key, None)

    def rows(self, key=None):
        return [run for _, run in sorted(self.disk.history.items()) if key in (None, run.task)]

    def started(self, key):
        """When the task's jobs started, in ms from the beginning."""
        return [start.at - START for start in self.starts if start.task.key == key]

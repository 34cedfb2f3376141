"""The engine: tasks in, runs out. The service, `ngn run` and `Schedule` each assemble one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from ngnd.core import policy
from ngnd.core.problem import RefusedError
from ngnd.core.run import ALL_TASKS, PAUSED, Pause, Run, Standing, Trigger
from ngnd.core.task import FileTarget, Task
from ngnd.core.timing import After, FromEnd, Instant, Manual, Millis, Reboot, label
from ngnd.engine.adoption import AdoptingRunner
from ngnd.engine.ports import Adopter
from ngnd.engine.state import Attempt, Phase, Slot, World
from ngnd.engine.ticker import Ticker


class Engine:
    """Call `update` with the tasks, `recover` with any open runs, and then `begin`."""

    def __init__(self, world: World, schedules: Callable[[Task], bool] = lambda task: True) -> None:
        self.world = world
        self.slots: dict[str, Slot] = {}
        self.on_idle: Callable[[], None] = lambda: None  # the last open fire is over
        self._schedules = schedules
        self._runner = AdoptingRunner(world, self._settled)
        self._ticker = Ticker(world, self._runner)
        self._followers: dict[str, set[Slot]] = {}  # by the key that they come after
        self._going = False
        self._sweep_at = policy.NEVER

    @property
    def open(self) -> set[Attempt]:
        """The fires that are past their tick and not over."""
        return self._runner.open

    @property
    def next_due(self) -> tuple[Instant, str] | None:
        return self._ticker.next_due

    # Definitions

    def update(self, tasks: Iterable[Task], removed: Iterable[str] = ()) -> None:
        for key in removed:
            if (slot := self.slots.get(key)) and slot.defined and slot.task.cascade != "keep":
                self._remove(slot)
        if len(self.world.standings) > self._sweep_at:
            self._sweep()
        for task in tasks:
            slot = self._slot(task)
            if not slot.defined or slot.task != task:
                self._define(slot, task)

    def _slot(self, task: Task) -> Slot:
        if (slot := self.slots.get(task.key)) is None:
            standing = self.world.standings.setdefault(task.key, Standing())
            slot = self.slots[task.key] = Slot(task, standing)
        return slot

    def _define(self, slot: Slot, task: Task) -> None:
        self._unplan(slot)
        was_enabled = slot.defined and slot.task.enabled
        slot.task, slot.defined = task, True
        slot.jitter = policy.jitter_of(task, self.world.host)
        slot.version = self.world.books.define(task, self.world.now())
        for key in _upstream(task):
            self._followers.setdefault(key, set()).add(slot)
        self.world.tell("defined", task)
        if self._going:
            self._plan(slot)
        if was_enabled and not task.enabled:
            self._call_off([fire for fire in slot.fires if not fire.by_hand], "it was disabled")

    def _remove(self, slot: Slot) -> None:
        self._unplan(slot)
        slot.defined = False
        self._forget(slot.task.key, slot.standing)
        self._call_off(slot.fires, "its definition is gone", kill=slot.task.cascade == "stop")

    def _forget(self, key: str, standing: Standing) -> None:
        standing.timing = standing.boot = ""
        self.world.books.stand(key, standing, None)
        self.world.books.undefine(key)
        self.world.tell("undefined", key)

    def _sweep(self) -> None:
        """Drop what is left of removed tasks, once no clock step can bring their fires back."""
        standings, long_ago = self.world.standings, self.world.now() - policy.WRONG_CLOCK
        for key, standing in list(standings.items()):
            if not ((slot := self.slots.get(key)) and (slot.defined or slot.fires)):
                self.slots.pop(key, None)
                if standing.cursor < long_ago:
                    del standings[key]
                    self.world.books.stand(key, None, None)
        self._sweep_at = len(standings) * 5 // 4 + 100

    def _unplan(self, slot: Slot) -> None:
        self._ticker.settle_up(slot)
        self._ticker.unplan(slot)
        for key in _upstream(slot.task):
            self._followers.get(key, set()).discard(slot)
            if not self._followers.get(key):
                self._followers.pop(key, None)

    def _plan(self, slot: Slot, *, new_boot: bool = False) -> None:
        task, standing, now = slot.task, slot.standing, self.world.now()
        if not self._schedules(task):
            return
        timing = sys.intern(f"{label(task.timing)} {task.timezone}") if task.enabled else ""
        if timing != standing.timing:  # it owes nothing for the time before
            standing.timing, standing.cursor = timing, max(standing.cursor, now)
            standing.satisfied = ()
        seen, at_boot = standing.boot, task.enabled and isinstance(task.timing, Reboot)
        standing.boot = self.world.boot if at_boot else ""
        if task.enabled:
            self._ticker.plan(slot)
        else:
            self.world.stand(slot)
        if at_boot and seen != self.world.boot and (seen or new_boot):
            self._fire_now(slot, "reboot")

    def _call_off(self, fires: Iterable[Attempt], why: str, *, kill: bool = False) -> None:
        for attempt in reversed(list(fires)):
            attempt.last_try = True
            if kill or attempt.phase is not Phase.RUNNING:
                self._runner.kill(attempt, why)

    # Starting and stopping

    def recover(self, runs: Iterable[Run], adopter: Adopter) -> None:
        for run in runs:
            slot = self._slot(Task(key=run.task, timing=Manual(), target=FileTarget(())))
            self._runner.recover(slot, run, adopter)

    def begin(self, *, new_boot: bool = False) -> None:
        self._going = True
        for attempt in self.open:
            if attempt.run.trigger == "after":
                attempt.needs = self._shared_upstream(attempt.slot)
        self._runner.begin()
        for key, standing in self.world.standings.items():
            if standing.timing and not (key in self.slots and self.slots[key].defined):
                self._forget(key, standing)
        for key, pause in self.world.pauses.items():
            self._await_end(key, pause)
        for slot in self.slots.values():
            if slot.defined and slot.next_fire is None:
                self._plan(slot, new_boot=new_boot)
        for slot in self.slots.values():
            self._follow(slot)
        self._sweep()

    def halt(self, *, call_off: bool) -> None:
        """Fire no more. Fires that wait are called off, or else left for the next scheduler."""
        self._going = False
        for slot in self.slots.values():
            self._ticker.unplan(slot)
        if call_off:
            self._call_off(self._newest_last(), "the scheduler is stopping")

    def _newest_last(self) -> list[Attempt]:
        return sorted(self.open, key=lambda attempt: attempt.run.id)

    def clock_stepped(self, step: Millis) -> None:
        self.world.agenda.shift(step)
        for slot in self.slots.values():
            if slot.next_fire is not None:
                self._ticker.unplan(slot)
                self._ticker.plan(slot)

    def limit(self, max_running: int | None) -> None:
        self.world.max_running = max_running
        self._runner.gates.fill()

    # What an operator asks for

    def trigger(self, key: str, *, once: bool = False, env: Mapping[str, str] | None = None) -> Run:
        """Fire a task now. With `once`, the run takes no notice of the task's next fire."""
        return self._by_hand(self.slots[key], "once" if once else "manual", env)

    def _by_hand(self, slot: Slot, trigger: Trigger, env: Mapping[str, str] | None = None) -> Run:
        if not self._going:
            raise RefusedError("the scheduler is stopping")
        return self._fire_now(slot, trigger, env=env).run

    def try_out(self, task: Task) -> Run:
        """Fire a task that no source holds."""
        slot = self._slot(task)
        slot.task, slot.version = task, self.world.books.define(task, self.world.now())
        self.world.books.undefine(task.key)
        return self._by_hand(slot, "live")

    def _fire_now(
        self,
        slot: Slot,
        trigger: Trigger,
        *,
        env: Mapping[str, str] | None = None,
        needs: tuple[str, ...] = (),
    ) -> Attempt:
        attempt = Attempt(slot, slot.task, self._run_now(slot, trigger), env=env, needs=needs)
        if isinstance(slot.task.timing, FromEnd):
            self._ticker.unplan(slot)
        if not attempt.by_hand:
            attempt.run.due_at += slot.jitter
        self._runner.fire(attempt)
        return attempt

    def _run_now(self, slot: Slot, trigger: Trigger) -> Run:
        # A fire is named by its time. Scheduled ones fall on even milliseconds, so these do not.
        now = self.world.now()
        fire = now - 1 | 1
        if abs(slot.last_by_hand - fire) < 1000:
            fire = max(fire, slot.last_by_hand + 2)
        slot.last_by_hand = fire
        return self.world.new_run(slot, fire, now, trigger)

    def kill(self, *, key: str | None = None, run_id: int | None = None, detail: str) -> list[int]:
        """End a task's fires, or one fire, or all; returns the ids of their runs."""
        chosen = [
            attempt
            for attempt in self._newest_last()
            if key in (None, attempt.run.task)
            and run_id in (None, attempt.run.id, attempt.fire_id)
            and not attempt.run.over
        ]
        self._call_off(chosen, detail, kill=True)
        return [attempt.run.id for attempt in chosen]

    def pause(self, key: str, pause: Pause) -> None:
        slots = [slot for name, slot in self.slots.items() if key in (name, ALL_TASKS)]
        for slot in slots:
            self._ticker.settle_up(slot)
        self.world.pauses[key] = pause
        self.world.books.pause(key, pause)
        self._await_end(key, pause)
        for slot in slots:
            self._runner.withdraw(slot)
            for attempt in reversed(slot.fires):
                if not attempt.by_hand and attempt.phase in (Phase.QUEUED, Phase.WAITING):
                    self._runner.skip(attempt, PAUSED, pause.reason or None)

    def _await_end(self, key: str, pause: Pause) -> None:
        def expire() -> None:
            if self.world.pauses.get(key) is pause:
                self.resume([key], pause.until)

        if pause.until is not None:
            self.world.agenda.add(pause.until, expire)

    def resume(self, keys: Sequence[str], since: Instant | None = None) -> None:
        slots = [slot for key, slot in self.slots.items() if key in keys or ALL_TASKS in keys]
        for slot in slots:
            self._ticker.settle_up(slot, since)
        for key in keys:
            self.world.pauses.pop(key, None)
            self.world.books.pause(key, None)
        for slot in slots:
            if slot.standing.paused_row and not self.world.pause_of(slot.task.key):
                slot.standing.paused_row = ()
                self.world.stand(slot)

    def learn(self, key: str, failures: int, last_success_at: Instant | None) -> Standing | None:
        """Another scheduler has ended one of this task's fires."""
        if (slot := self.slots.get(key)) is None:
            return None
        standing = slot.standing
        standing.failures, standing.held_back = failures, 0
        standing.last_success_at = last_success_at
        self.world.stand(slot)
        return standing

    # What follows from a fire's end

    def _settled(self, slot: Slot, run: Run) -> None:
        if run.ended_at and isinstance(slot.task.timing, FromEnd) and slot.standing.timing:
            slot.standing.cursor = max(slot.standing.cursor, run.ended_at)
            self.world.stand(slot)
            if self._going and slot.defined and self._schedules(slot.task):
                self._ticker.unplan(slot)
                self._ticker.plan(slot)
        failed = run.status == "failure" or (run.status == "skipped" and run.attempt > 1)
        if failed or run.status == "success":
            self._tell_followers(run, failed=failed)
        if not self.open:
            self.on_idle()

    def _tell_followers(self, run: Run, *, failed: bool) -> None:
        for slot in sorted(self._followers.get(run.task, ()), key=lambda slot: slot.task.key):
            if not (slot.task.enabled and self._schedules(slot.task)):
                continue
            others = tuple(key for key in slot.standing.satisfied if key != run.task)
            slot.standing.satisfied = others if failed else (*others, run.task)
            self.world.stand(slot)
            if failed:
                reason = f'"{run.task}" failed'
                self._runner.miss(slot, self._run_now(slot, "after"), f"run {run.id}", reason)
            self._follow(slot)

    def _follow(self, slot: Slot) -> None:
        keys, satisfied = _upstream(slot.task), slot.standing.satisfied
        if not (keys and self._going and slot.defined and self._schedules(slot.task)):
            return
        # In a fleet, shared tasks may have succeeded elsewhere: one here is reason enough to ask.
        shared = self._shared_upstream(slot)
        local = all(key in satisfied for key in keys if key not in shared)
        if local and (not shared or any(key in satisfied for key in shared)):
            slot.standing.satisfied = ()
            self.world.stand(slot)
            self._fire_now(slot, "after", needs=shared)

    def _shared_upstream(self, slot: Slot) -> tuple[str, ...]:
        shares = self.world.arbiter_of
        return tuple(
            key
            for key in _upstream(slot.task)
            if shares(slot.task) and key in self.slots and shares(self.slots[key].task)
        )


def _upstream(task: Task) -> tuple[str, ...]:
    return task.timing.keys if isinstance(task.timing, After) else ()

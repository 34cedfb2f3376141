"""The simulation's store, which writes late and loses what a crash catches unwritten."""

import copy
from dataclasses import dataclass, field


@dataclass
class Disk:
    ledger: dict = field(default_factory=dict)
    history: dict = field(default_factory=dict)
    task_states: dict = field(default_factory=dict)
    pauses: dict = field(default_factory=dict)
    last_id: int = 0


class FakeStore:
    def __init__(self, sim):
        self.sim, self.disk = sim, sim.disk
        self.runs, self.task_states, self.pauses, self.done = {}, {}, {}, []
        self.due = False

    def soon(self):
        if not self.due:
            self.due = True
            self.sim.later(self.sim.random.choice(self.sim.write_times), self.flush)

    def flush(self):
        disk, done = self.disk, self.done
        for run_id, (run, has_row) in self.runs.items():
            disk.last_id = max(disk.last_id, run_id)
            disk.ledger[run_id] = copy.copy(run)
            if run is None or (run.over and has_row):
                del disk.ledger[run_id]
            if has_row:
                old = disk.history.get(run_id)
                assert not (old and old.over) or run.fires > old.fires, "an outcome was replaced"
                disk.history[run_id] = copy.copy(run)
        disk.task_states |= copy.deepcopy(self.task_states)
        disk.task_states = {key: each for key, each in disk.task_states.items() if each}
        disk.pauses = {key: pause for key, pause in (disk.pauses | self.pauses).items() if pause}
        self.runs, self.task_states, self.pauses, self.done, self.due = {}, {}, {}, [], False
        for callback in done:
            self.sim.later(0, callback)

    def claim(self, run, done, *, needed_by):
        self.runs[run.id] = (run, self.runs.get(run.id, (run, False))[1])
        self.done.append(lambda: done(self.sim.claim_error))
        self.soon()

    def withdraw(self, run, done):
        self.runs[run.id] = (None, False)
        self.done.append(done)
        self.soon()

    def save(self, run, done=None):
        self.runs[run.id] = (run, True)
        self.done += [done] if done else []
        self.soon()

    def save_task_state(self, key, task_state, next_at):
        self.task_states[key] = task_state
        self.soon()

    def pause(self, key, pause):
        self.pauses[key] = pause
        self.soon()

    def define(self, task, now):
        return task.description

    def undefine(self, key):
        pass

    def lock(self, name, holder, now):
        pass

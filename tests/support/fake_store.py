"""The simulation's store. tests/store/test_contract.py holds it to the real one's behaviour."""

import copy
from dataclasses import dataclass, field


@dataclass
class Disk:
    """What survives a simulated crash."""

    ledger: dict = field(default_factory=dict)  # open runs, by id
    history: dict = field(default_factory=dict)  # runs that have a row, by id
    task_states: dict = field(default_factory=dict)
    pauses: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)  # those of `ctx.kv`, by task and key
    last_id: int = 0


class FakeStore:
    """Writes to a `Disk` after a simulated delay, so a crash loses what is still unwritten."""

    def __init__(self, sim):
        self.sim, self.disk = sim, sim.disk
        self._start_batch()

    def _start_batch(self):
        self._runs = {}  # by id: the run, or None if it was withdrawn
        self._saved_ids = set()  # the runs that get a row
        self._task_states, self._pauses, self._values = {}, {}, {}
        self._callbacks = []
        self._flush_scheduled = False

    def _flush_soon(self):
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self.sim.later(self.sim.random.choice(self.sim.write_times), self.flush)

    def flush(self):
        disk, callbacks = self.disk, self._callbacks
        for run_id, run in self._runs.items():
            self._write_run(run_id, run)
        disk.task_states = _updated(disk.task_states, copy.deepcopy(self._task_states))
        disk.pauses = _updated(disk.pauses, self._pauses)
        disk.values = _updated(disk.values, self._values)
        self._start_batch()
        for callback in callbacks:
            self.sim.later(0, callback)

    def _write_run(self, run_id, run):
        disk, has_row = self.disk, run_id in self._saved_ids
        if run is not None:
            disk.last_id = max(disk.last_id, run_id)
        if run is None or (run.over and has_row):
            disk.ledger.pop(run_id, None)
        else:
            disk.ledger[run_id] = copy.copy(run)
        if has_row:
            # The real store would ignore such a write. Here it shows a fault in the engine.
            old = disk.history.get(run_id)
            assert not (old and old.over) or run.fires > old.fires, "an outcome was replaced"
            disk.history[run_id] = copy.copy(run)

    def claim(self, run, done, *, needed_by):
        self._runs[run.id] = run
        self._callbacks.append(lambda: done(self.sim.claim_error))
        self._flush_soon()

    def withdraw(self, run, done):
        self._runs[run.id] = None
        self._saved_ids.discard(run.id)
        self._callbacks.append(done)
        self._flush_soon()

    def save(self, run, done=None, *, delayed=None):
        self._runs[run.id] = run
        self._saved_ids.add(run.id)
        if done:
            self._callbacks.append(done)
        self._flush_soon()

    def save_task_state(self, key, task_state, next_at):
        self._task_states[key] = task_state
        self._flush_soon()

    def pause(self, key, pause):
        self._pauses[key] = pause
        self._flush_soon()

    def record(self, run, records, done):
        self._callbacks.append(done)
        self._flush_soon()

    def write_keys(self, run, values):
        self._values |= {(run.task, key): value for key, value in values.items()}
        self._runs[run.id] = run
        self._flush_soon()

    def read_key(self, run, key, done):
        done((self.disk.values | self._values).get((run.task, key)), None)

    def reserve_result(self, result):
        return None

    def define(self, task, now):
        return task.description

    def undefine(self, key):
        pass

    def lock(self, name, holder, now):
        pass


def _updated(stored, changes):
    """None deletes a key."""
    return {key: value for key, value in (stored | changes).items() if value is not None}

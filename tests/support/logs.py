"""A run's log without processes: bytes go through a supervisor's `RunLog` into a real history."""

import contextlib

from ngnd.api.database import empty_history
from ngnd.store.log_rows import save_log_record
from ngnd.supervisor.output import OutputStream, RunLog

RUN_ID = 1


class StoredLog:
    """`records` are all that a daemon would have been sent. `history` has what is left of them."""

    def __init__(self, limit=1 << 20, secrets=(), journal=None):
        self.records = []
        self.history = empty_history()
        self.log = RunLog(limit, self._emit, journal)
        self.log.masker.add(secrets)
        self.stdout = OutputStream("stdout", "info", self.log)

    def _emit(self, record):
        record["seq"] = len(self.records) + 1
        self.records.append(record)
        save_log_record(self.history.db, RUN_ID, record)

    @property
    def rows(self):
        return self.history.logs(RUN_ID)

    def print(self, data, rng, sizes, flush_chance=0.0):
        """Feed `data` in pieces of random sizes."""
        at = 0
        while at < len(data):
            size = rng.choice(sizes)
            self.stdout.feed(data[at : at + size])
            at += size
            if rng.random() < flush_chance:
                self.log.flush()

    def finish(self):
        """Returns the text that an alert would get."""
        self.stdout.close()
        return self.log.close(1 << 20)

    def close(self):
        self.history.close()


def logged(data, rng, *, limit=1 << 20, secrets=(), sizes=(1, 2, 7, 100, 70_000)):
    """The rows that are kept of `data`."""
    with contextlib.closing(StoredLog(limit, secrets)) as stored:
        stored.print(data, rng, sizes, flush_chance=rng.choice([0, 0.2]))
        stored.finish()
        return stored.rows

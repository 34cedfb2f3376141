"""The history's backlog keeps to its limit, and loses nothing but output."""

import random

import pytest

from ngnd.core.run import Run
from ngnd.store import backlog as backlog_module
from ngnd.store.backlog import Backlog
from ngnd.store.history_batch import HistoryBatch, RunRecords
from ngnd.store.keys import KeyWrite
from ngnd.store.records import encode_run

LIMIT_BYTES = 3 << 20


@pytest.mark.parametrize("seed", range(5))
def test_past_its_limit_every_run_and_key_still_arrives_in_order(monkeypatch, seed):
    monkeypatch.setattr(backlog_module, "MAX_BATCH_BYTES", LIMIT_BYTES)
    chance, ledger, called = random.Random(seed), {}, []
    backlog, written = Backlog(ledger.get, ()), []

    def write_oldest():
        transaction = backlog.oldest()
        written.extend(transaction.batches)
        backlog.remove(transaction)

    for run_id in range(300):
        result = "x" * chance.choice([0, 100, 200_000])
        run = ledger[run_id] = encode_run(Run(run_id, "job", 0, status="success", result=result))
        line = {"op": "log", "seq": 1, "value": "y" * chance.choice([10, 100_000])}
        batch = HistoryBatch(
            runs={run_id: run},
            records=[RunRecords(run_id, "job", [line])],
            keys={("job", "count"): KeyWrite(str(run_id), 0, None)},
            callbacks=[run_id],
            is_in_ledger=True,
        )
        called += backlog.add(batch, is_failing=True)
        assert sum(len(held["result"]) for held in backlog.runs().values()) <= LIMIT_BYTES
        if chance.random() < 0.02:
            write_oldest()
    while backlog:
        write_oldest()

    assert [run for batch in written for run in batch.runs.values()] == list(ledger.values())
    assert sorted(called + [each for batch in written for each in batch.callbacks]) == list(ledger)
    counts = [int(write.value) for batch in written for write in batch.keys.values()]
    assert counts == sorted(counts) and counts[-1] == 299
    lines = {group.run_id: group.records[0] for batch in written for group in batch.records}
    left_out = [run_id for run_id in ledger if "left out" in lines[run_id]["value"]]
    assert left_out == called != []

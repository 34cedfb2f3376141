"""The background writer: order, batching, retries and closing."""

import operator
import random
import threading

import pytest

from ngnd.system.write_behind import WriteBehind
from tests.support import wait_for


class Destination:
    """Records the batches written to it, and fails or blocks when told to."""

    def __init__(self):
        self.batches, self.errors = [], []
        self.full = False
        self.writing, self.unblocked = threading.Event(), threading.Event()
        self.unblocked.set()

    def write(self, batch):
        self.writing.set()
        assert self.unblocked.wait(30)
        if self.full:
            raise OSError("full")
        self.batches.append(batch)

    def writer(self, retry_s=600, **options):
        options |= {"retry_s": retry_s, "on_error": self.errors.append}
        return WriteBehind("test-writer", self.write, operator.add, **options)


def writer_threads():
    return [thread for thread in threading.enumerate() if thread.name == "test-writer"]


def test_batches_that_arrive_during_a_write_are_written_together():
    destination, results = Destination(), []
    destination.unblocked.clear()
    writer = destination.writer()
    writer.put([1], results.append)
    assert destination.writing.wait(30)
    writer.put([2], results.append)
    writer.put([3], results.append)
    destination.unblocked.set()
    assert writer.close(30)
    assert (destination.batches, results, destination.errors) == ([[1], [2, 3]], [None] * 3, [])


def test_a_failed_batch_goes_with_the_next_and_its_error_is_reported_once():
    destination, results = Destination(), []
    destination.full = True
    writer = destination.writer()
    for number in (1, 2):
        writer.put([number], results.append)
        wait_for(lambda number=number: len(results) == number)
    destination.full = False
    writer.put([3], results.append)
    assert writer.close(30)
    assert destination.batches == [[1, 2, 3]]
    assert list(map(str, results)) == ["full", "full", "None"]
    assert list(map(str, destination.errors)) == ["full", "None"]


def test_a_failed_batch_is_retried_when_nothing_follows():
    destination = Destination()
    destination.full = True
    destination.writer(retry_s=0.01).put([1])
    wait_for(lambda: destination.errors)
    destination.full = False
    assert wait_for(lambda: destination.batches) == [[1]]


@pytest.mark.parametrize("recovers", [False, True])
def test_closing_makes_one_last_attempt(recovers):
    destination = Destination()
    destination.full = True
    writer = destination.writer()
    writer.put([1])
    wait_for(lambda: destination.errors)
    destination.full = not recovers
    assert writer.close(30)
    assert destination.batches == ([[1]] if recovers else [])


def test_the_thread_ends_when_idle_unless_it_is_kept():
    destination = Destination()
    destination.writer().put([1])
    wait_for(lambda: destination.batches and not writer_threads())
    writer = destination.writer(keep_thread=True)
    writer.put([2])
    wait_for(lambda: len(destination.batches) == 2)
    assert len(writer_threads()) == 1
    assert writer.close(30)


@pytest.mark.parametrize("seed", range(5))
def test_random_failures_lose_repeat_and_reorder_nothing(seed):
    chance, destination, results = random.Random(seed), Destination(), []
    writer = destination.writer(retry_s=0.001)
    for number in range(300):
        destination.full = chance.random() < 0.5
        done = threading.Event()
        writer.put([number], lambda error, done=done: (results.append(error), done.set()))
        if chance.random() < 0.3:
            assert done.wait(30)
    destination.full = False
    assert writer.close(30)
    assert [number for batch in destination.batches for number in batch] == list(range(300))
    assert len(results) == 300

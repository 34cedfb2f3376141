import asyncio

from ngnd.core.definitions.reconcile import TaskChanges
from ngnd.sources.change_queue import TASKS_PER_BATCH, ChangeQueue


def test_changes_keep_their_order_and_the_loop_turns_between_batches():
    delivered = []

    def changed(change):
        delivered.append((len(change.updated), len(change.removed)))
        asyncio.get_running_loop().call_later(0, delivered.append, "timer")

    async def main():
        queue, done = ChangeQueue(), asyncio.Event()
        await asyncio.to_thread(
            queue.put, TaskChanges(range(3 * TASKS_PER_BATCH + 1), range(TASKS_PER_BATCH + 2), [])
        )
        assert delivered == []
        queue.open(changed)
        await asyncio.to_thread(queue.put, TaskChanges([], [], []))
        queue.call_when_delivered(done.set)
        await done.wait()
        queue.put(TaskChanges([1], [], []))
        queue.close()
        queue.call_when_delivered((closed := asyncio.Event()).set)
        await closed.wait()

    asyncio.run(main())
    batches = [
        (TASKS_PER_BATCH, TASKS_PER_BATCH),
        (TASKS_PER_BATCH, 2),
        (TASKS_PER_BATCH, 0),
        (1, 0),
        (0, 0),
    ]
    assert [each for each in delivered if each != "timer"] == batches
    assert delivered.index("timer") < delivered.index((TASKS_PER_BATCH, 0))

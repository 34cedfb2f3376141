import asyncio

from ngnd.core.definitions.reconcile import TaskChanges
from ngnd.sources.relay import SLICE, Relay


def test_changes_keep_their_order_and_the_loop_turns_between_slices():
    heard = []

    def changed(change):
        heard.append((len(change.updated), len(change.removed)))
        asyncio.get_running_loop().call_later(0, heard.append, "timer")

    async def main():
        relay, done = Relay(changed), asyncio.Event()
        await asyncio.to_thread(relay.send, TaskChanges(range(3 * SLICE + 1), range(SLICE + 2), []))
        assert heard == []
        relay.open()
        await asyncio.to_thread(relay.send, TaskChanges([], [], []))
        relay.after(done.set)
        await done.wait()
        relay.send(TaskChanges([1], [], []))
        relay.close()
        relay.after((closed := asyncio.Event()).set)
        await closed.wait()

    asyncio.run(main())
    slices = [(SLICE, SLICE), (SLICE, 2), (SLICE, 0), (1, 0), (0, 0)]
    assert [each for each in heard if each != "timer"] == slices
    assert heard.index("timer") < heard.index((SLICE, 0))

"""What a command printed, as an event's `raw`."""

from tests.support.fleet import on_a_loop
from tests.support.schedules import App, row


@on_a_loop
async def test_raw_has_whole_lines_and_no_earlier_state_of_one():
    command = "printf 'one '; sleep 0.6; echo two; printf %040000d 7"
    app = App(row(command=command))
    async with app.chain():
        event = await app.wait_for_event()
    assert event.raw == f"one two\n{7:040000}"

"""`requires` for a handler that runs inside the program."""

from tests.support.fleet import on_a_loop
from tests.support.schedules import App, row


@on_a_loop
async def test_a_handler_runs_only_with_what_it_requires():
    rows = row("met", requires="/proc"), row("unmet", requires="/no/such/mount", wait="0s")
    app = App(*rows, met=lambda: 42, unmet=lambda: 42)
    async with app.chain():
        met, unmet = await app.wait_for_event("met"), await app.wait_for_event("unmet")
    assert (met.raw, unmet.detail) == (42, "/no/such/mount is not a mount point")

"""`at` and `watch` under a `Schedule`."""

from datetime import UTC, datetime, timedelta

from tests.support.fleet import on_a_loop, until
from tests.support.schedules import App, tasks

HANDLER = {"type": "handler", "key": "job"}


@on_a_loop
async def test_a_datetime_that_is_past_can_fire_once_across_restarts(tmp_path):
    when = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)
    once = {"key": "job", "at": {"times": [when], "even_if_past": True}, "target": HANDLER}
    app = App(once, job=lambda: 42)
    async with app.chain.history(tmp_path / "history.db")():
        event = await app.wait_for_event()
    assert (event.raw, event.scheduled_for) == (42, when)
    app.rows.append({"key": "later", "every": "100ms", "target": HANDLER})
    async with app.chain.history(tmp_path / "history.db")():
        await until(lambda: any(event.key == "later" for event in app.events))
    assert [event.key for event in app.events].count("job") == 1


@on_a_loop
async def test_a_watch_runs_a_command_and_refuses_a_handler(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").touch()
    watch = {"path": f"{tmp_path}/in/*", "settle": "10ms"}
    command = {"key": "command", "watch": watch, "command": 'rm "$NGN_FILE"'}
    app = App(command, {"key": "job", "watch": watch, "target": HANDLER}, job=lambda: None)
    async with app.chain.history(tmp_path / "history.db")() as schedule:
        assert (await app.wait_for_event("command")).ok
        assert list(tasks(schedule)) == ["command"]
    assert not (tmp_path / "in/a").exists()
    assert "NGN_FILE" in str(app.errors)

"""Pages stay readable when keys and descriptions are as long as they can be."""

import pytest
from playwright.sync_api import expect

from ngnd.core.definitions.keys import MAX_KEY_CHARS
from tests.support.browser import fits
from tests.support.histories import DAY, insert
from tests.support.history_rows import NOW, add_logs, add_run, add_task

KEYS = [name.rjust(MAX_KEY_CHARS, "x") for name in ("/dump", "/upload")]
MIN_KEY_WIDTH_PX = 200
MIN_SHORT_KEY_WIDTH_PX = 150
CLIPPED = "cards => cards.filter(card => card.scrollWidth > card.clientWidth).length"


@pytest.fixture
def root(db, tmp_path, open_ui):
    for key in KEYS:
        add_task(db, key)
        run = add_run(db, key, "failure", reason="exit", exit_code=1)
        add_logs(db, run, ["y" * 300])
    insert(db, "locks", name="z" * 60, task=key, task_run_id=run, acquired_at=NOW)
    db.execute(
        "UPDATE tasks SET failures_in_row = 1, description = ?, schedule = ?",
        ["words " * 50, f"after {KEYS[0]}"],
    )
    return open_ui("--db", tmp_path / "ngn.sqlite")


@pytest.mark.parametrize("width", [1280, 360])
def test_nothing_is_cut_off_and_keys_have_room(tab, root, width):
    tab.set_viewport_size({"width": width, "height": 740})
    for page in ("", "tasks", "runs", "logs", f"task?key={KEYS[0]}"):
        tab.goto(root + page)
        assert fits(tab), page
        assert tab.locator(".card, .scroll").evaluate_all(CLIPPED) == 0, page
        for cell in tab.locator("td.name").all():
            assert cell.bounding_box()["width"] > MIN_KEY_WIDTH_PX, page


def test_shortened_keys_can_be_told_apart(tab, root):
    labels = tab.locator(".lanes > .key")
    expect(labels).to_contain_text(["/upload", "/dump"])
    assert [label.get_attribute("title") for label in labels.all()] == sorted(KEYS)
    assert labels.evaluate_all(CLIPPED) == 0


def test_a_form_that_opens_below_the_screen_is_brought_into_view(tab, open_ui, project):
    description = "Copies the shop's database to the other site. " * 4
    project.write("tasks/job.yaml", f"schedule: '@daily'\ncommand: x\ndescription: {description}")
    project.start()
    tab.set_viewport_size({"width": 360, "height": 400})
    tab.goto(open_ui("--root", project.root) + "task?key=job")
    tab.get_by_text("Pause…").click()
    expect(tab.locator(".menu[open] form")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("width", [1280, 360])
def test_a_long_time_zone_leaves_room_for_the_key_of_the_next_fire(tab, db, root, width):
    zone = "America/Argentina/Buenos_Aires"
    db.execute("UPDATE tasks SET timezone = ?, next_at = ?", [zone, NOW + 2 * DAY])
    tab.set_viewport_size({"width": width, "height": 740})
    tab.reload()
    expect(tab.locator("#next")).to_contain_text(zone)
    assert tab.locator("#next td").first.bounding_box()["width"] > MIN_SHORT_KEY_WIDTH_PX


def test_a_shortened_schedule_keeps_the_end_of_the_key_that_it_follows(tab, root):
    tab.goto(root + "tasks")
    expect(tab.locator("td.schedule").first).to_contain_text("/dump")

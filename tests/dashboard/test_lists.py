"""History, Logs, the timeline and Versions in a browser."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import follow, forget_failed_requests, press
from tests.support.histories import DAY, HOUR, MINUTE
from tests.support.history_rows import add_logs, add_run, add_task


@pytest.fixture
def now():
    return time.time_ns() // 1_000_000


@pytest.fixture
def open_db(db, tmp_path, open_ui, monkeypatch):
    """Opens the dashboard of the history `db`, for a reader in UTC."""
    monkeypatch.setenv("TZ", "UTC")
    return lambda: open_ui("--db", tmp_path / "ngn.sqlite")


def search(tab, **fields):
    for label, text in fields.items():
        tab.get_by_label(label, exact=True).fill(text)
    with tab.expect_event("load"):
        press(tab, "Search")


def bars(tab, kind):
    """The first cell and the width of each bar of one kind on the timeline."""
    place = "all => all.map(bar => [bar.x.baseVal.value, bar.width.baseVal.value])"
    return tab.locator(f".lanes a.{kind} rect").evaluate_all(place)


def test_a_range_of_time_is_exact_and_counted(tab, db, open_db, now):
    midnight = now - now % DAY - DAY
    # Out of the order of their ids, as after a catch-up.
    minutes = [*range(180, 300), *range(60, 180)]
    for minute in minutes:
        at = midnight + minute * MINUTE
        run = add_run(db, status="failure" if minute % 2 else "success", at=at)
        add_logs(db, run, [f"minute {minute}"])
        db.execute("UPDATE logs SET created_at = ? WHERE task_run_id = ?", [at, run])
    day = time.strftime("%Y-%m-%d", time.gmtime(midnight / 1000))
    root = open_db()
    tab.goto(root + "runs?status=failure")
    search(tab, From=f"{day}T02:00", To=f"{day}T04:00")
    expect(tab.locator("#total")).to_have_text("60 runs")
    tab.get_by_role("link", name="Older runs").click()
    expect(tab.locator("[data-rows] tr")).to_have_count(60)
    times = re.findall(r"(\d\d:\d\d):00", tab.locator("[data-rows]").inner_text())
    assert (min(times), max(times)) == ("02:01", "03:59")

    tab.goto(root + "logs")
    search(tab, From=f"{day}T02:00", To=f"{day}T04:00")
    expect(tab.locator("#total")).to_have_text("121 lines")


def test_missed_fires_and_later_runs_are_drawn_at_their_times(tab, db, open_db, now):
    add_task(db)
    db.execute("UPDATE tasks SET schedule = '* * * * *'")
    start = now - now % MINUTE - 20 * MINUTE
    for minute in (0, 1, 6, 7):
        add_run(db, at=start + minute * MINUTE)
    missed = {"skip_reason": "missed", "fires": 4, "took": 4 * MINUTE}
    gap = add_run(db, status="skipped", at=start + 2 * MINUTE, **missed)
    tab.goto(open_db() + "?span=1h")
    [first, _], *_ = successes = bars(tab, "success")
    assert successes == [[first, 2], [first + 6, 2]]
    assert bars(tab, "skipped") == [[first + 2, 4]]
    tab.locator(".lanes a.skipped").click()
    expect(tab.locator("h1")).to_contain_text(f"run {gap}")


def test_the_coming_day_shows_which_runs_will_clash(tab, db, open_db, now):
    hour = now // HOUR % 24
    for key, minute, hours_ahead, took in [
        ("backup", 0, 3, HOUR),
        ("vacuum", 30, 3, 10 * MINUTE),
        ("report", 0, 9, 10 * MINUTE),
        ("quick", 40, 3, 100),
        ("paused", 0, 9, HOUR),
    ]:
        add_task(db, key)
        db.execute(
            "UPDATE tasks SET schedule = ?, next_at = ?, last_duration_ms = ? WHERE key = ?",
            [f"{minute} {(hour + hours_ahead) % 24} * * *", now + HOUR, took, key],
        )
    db.execute("INSERT INTO pauses (task, since, reason) VALUES ('paused', 0, '')")
    open_db()
    follow(tab, "next 24h")
    expect(tab.locator(".lanes > .key")).to_have_text(["backup", "quick", "report", "vacuum"])
    [start, _], _ = clashes = bars(tab, "clash")
    assert clashes == [[start, 4], [start + 2, 1]]
    assert bars(tab, "planned") == [[start + 2, 1], [start + 24, 1]]
    expect(tab.locator(".clash title").first).to_contain_text("1h, while these run: vacuum")
    expect(tab.locator("#timeline .foot")).to_contain_text("tasks: those that are due")


def test_back_finds_the_page_as_it_was(tab, open_ui, busy_history):
    tab.goto(open_ui("--db", busy_history) + "runs")
    search(tab, Search="backup")
    rows = tab.locator("[data-rows]").inner_text()
    search(tab, Search="health")
    tab.go_back()
    expect(tab.get_by_label("Search")).to_have_value("backup")
    expect(tab.locator("[data-rows]")).to_contain_text(rows[:200], use_inner_text=True)

    search(tab, Search="")
    tab.get_by_role("link", name="Older runs").click()
    link = tab.locator("[data-rows] tr").nth(90).get_by_role("link").first
    run = link.inner_text()
    follow(tab, run)
    tab.go_back()
    expect(tab.locator("[data-rows] tr")).to_have_count(100)
    expect(link).to_have_text(run)
    expect(link).to_be_in_viewport()


def test_part_of_a_key_matches_in_any_case_and_keys_are_offered(tab, open_ui, busy_history):
    tab.goto(open_ui("--db", busy_history) + "runs")
    tab.get_by_label("Task").fill("RE")
    offered = ["renew-certs", "reports/sales", "search/reindex"]
    expect(tab.locator("#keys option")).to_have_text(offered)
    search(tab)
    expect(tab.locator("#matching-keys a")).to_have_text(offered)
    assert set(tab.locator("[data-rows] .key").all_inner_texts()) == set(offered)
    follow(tab, "reports/sales", "#matching-keys")
    expect(tab.locator("h1")).to_have_text("reports/sales")


def test_older_rows_that_fail_to_load_can_be_asked_for_again(tab, open_ui, busy_history):
    tab.goto(open_ui("--db", busy_history) + "runs")
    tab.route(re.compile("before="), lambda route: route.abort(), times=1)
    tab.get_by_role("link", name="Older runs").click()
    expect(tab.get_by_text("could not be loaded")).to_be_visible()
    tab.get_by_role("link", name="Older runs").click()
    expect(tab.locator("[data-rows] tr")).to_have_count(100)
    expect(tab.get_by_text("could not be loaded")).to_be_hidden()
    forget_failed_requests(tab)


def test_times_name_their_zone_where_the_tasks_differs(tab, db, open_db, now):
    at = now - now % DAY - DAY + 2 * HOUR
    add_task(db, "here")
    add_task(db, "there")
    db.execute("UPDATE tasks SET timezone = 'Asia/Tokyo' WHERE key = 'there'")
    here, there = add_run(db, "here", at=at), add_run(db, "there", at=at)
    root = open_db()
    tab.goto(f"{root}runs/{there}")
    expect(tab.locator("#facts")).to_contain_text("02:00:00 UTC 11:00 Asia/Tokyo")
    tab.goto(f"{root}runs/{here}")
    expect(tab.locator("#facts")).not_to_contain_text("UTC")


def test_each_edit_is_a_version_and_a_hidden_change_is_noted(tab, open_ui, project):
    def save(word, token="one", comment=""):
        text = f"schedule: '@manual'\ncommand: echo {word}\nenv: {{TOKEN: {token}}}\n{comment}"
        project.write("tasks/job.yaml", text)
        project.trigger("job")

    project.start()
    for word in "ABAC":
        save(word)
    save("C", comment="# only a comment")
    save("C", token="two")
    tab.goto(open_ui("--root", project.root) + "task/versions?key=job")
    expect(tab.locator("#version .notice")).to_contain_text("has changed, in: env")
    versions = tab.locator("#versions a.mono")
    expect(versions).to_have_count(5)
    for index, (old, new) in enumerate(["AC", "BA", "AB"], 1):
        with tab.expect_navigation():
            versions.nth(index).click()
        expect(tab.locator(".removed pre")).to_have_text(f"command: echo {old}")
        expect(tab.locator(".added pre")).to_have_text(f"command: echo {new}")

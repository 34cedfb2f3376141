"""Chromium walks every page and action, against a real scheduler."""

import json
import re
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from ngnd.daemon.live import token_file
from tests.support import wait_for
from tests.support.browser import fits, follow, press

MARKUP = "</pre></textarea><img src=x onerror=console.log(1)><b>'\"&amp;"
PAGES = (
    *("", "?span=1h", "?span=6h", "?span=7d", "tasks", "runs", "logs", "sql"),
    *("?span=next+24h", "queues", "events"),
    *("tasks?q=zz", "runs?q=zz", "logs?q=zz", "sql?sql=SELECT+*+FROM+task_runs+LIMIT+5"),
)
TASK_TABS = ("Runs", "Logs", "Events", "Stored keys", "Versions", "Summary")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_loads_and_fits(tab, open_ui, busy_history, scheme, width):
    tab.emulate_media(color_scheme=scheme)
    tab.set_viewport_size({"width": width, "height": 740})
    asked = []
    tab.on("request", lambda request: asked.append(request.url))
    root = open_ui("--db", busy_history)
    assert "token" not in root
    key = "key=scrape/prices"
    for page in (
        *PAGES,
        f"task?{key}",
        f"task/keys?{key}",
        f"task/versions?{key}",
        "runs/2999",
    ):
        assert tab.goto(root + page).ok
        expect(tab.locator("[data-auto-load]")).to_have_count(0)
        assert fits(tab), page
    assert all(url.startswith(root) for url in asked[1:])


def test_a_project_with_no_history_has_every_page_too(tab, open_ui, project):
    open_ui("--root", project.root)
    expect(tab.get_by_text("No tasks yet")).to_be_visible()
    root = tab.url
    for page in PAGES:
        assert tab.goto(root + page).ok


def test_marks_lead_to_runs_and_searches_go_on(tab, open_ui, busy_history):
    open_ui("--db", busy_history)
    tab.locator('.lanes a.failure[href*="task=backup"]').last.click()
    expect(tab.locator("#output")).to_contain_text("No space left")
    follow(tab, "backup")
    tab.locator(".plot a.success").first.click()
    expect(tab.locator("#status")).to_have_text("success")

    follow(tab, "History", "body > header")
    tab.get_by_role("link", name="Older runs").click()
    expect(tab.locator("[data-rows] tr")).to_have_count(100)

    follow(tab, "Logs", "body > header")
    tab.keyboard.press("/")
    tab.keyboard.type("STARTING: renew\n")
    expect(tab.locator("#pagination")).to_contain_text("the start of the history")
    sql = "SELECT count(*) FROM task_runs WHERE task = 'renew-certs'"
    expect(tab.locator("mark")).to_have_count(
        sqlite3.connect(busy_history).execute(sql).fetchone()[0]
    )

    tab.locator('[data-rows] a[href*="#row"]').first.click()
    expect(tab.locator("#output :target")).to_contain_text("starting: Renew")

    follow(tab, "SQL", "body > header")
    for example in ("Latest failures", "Slowest of the last day", "Why fires were skipped"):
        follow(tab, example)
        expect(tab.locator(".grid tbody tr").first).to_be_visible()
    tab.get_by_label("Query").fill("SELECT 6 * 7")
    tab.keyboard.press("Control+Enter")
    expect(tab.locator(".grid td")).to_have_text(["42"])


def test_the_theme_is_switched_by_keyboard_and_remembered(tab, open_ui, busy_history):
    background = "getComputedStyle(document.body).backgroundColor"
    open_ui("--db", busy_history)
    light = tab.evaluate(background)
    for _ in range(10):
        tab.keyboard.press("Tab")
    expect(tab.locator("#theme")).to_be_focused()
    tab.keyboard.press("Enter")
    tab.reload()
    assert tab.evaluate(background) != light


def test_another_server_on_this_host_learns_nothing(tab, open_ui, servers, busy_history):
    heard = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()

    neighbour = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Neighbour))
    threading.Thread(target=neighbour.serve_forever, daemon=True).start()
    servers.callback(neighbour.shutdown)
    open_ui("--db", busy_history)
    with tab.expect_navigation():
        tab.evaluate("url => location = url", f"http://127.0.0.1:{neighbour.server_port}/")
    assert (heard[0]["Cookie"], heard[0]["Referer"]) == (None, None)


def test_run_now_follows_the_output_and_kill_ends_it(tab, open_ui, project):
    script = "echo first; until test -e go; do sleep 0.1; done; echo second; sleep 600"
    project.write("tasks/slow.yaml", f"schedule: '@manual'\ncommand: {script}")
    project.start()
    root = open_ui("--root", project.root)
    follow(tab, "slow")
    press(tab, "Run now")
    expect(tab.locator("#output")).to_contain_text("first")
    project.write("go", "")
    expect(tab.locator("#output pre")).to_have_text(["first", "second"])
    project.ask("kill", task="slow")
    expect(tab.locator("#status")).to_have_text("failure (killed)")

    for page in (None, "", "task?key=slow"):
        tab.goto(root + "task?key=slow")
        press(tab, "Run now")
        expect(tab.locator("#status")).to_have_text("running")
        if page is not None:
            tab.goto(root + page)
        with tab.expect_navigation():
            press(tab, "Kill")
    wait_for(lambda: [run["reason"] for run in project.runs("slow")] == ["killed"] * 4)


def test_pause_and_resume(tab, open_ui, project):
    project.write("tasks/nightly.yaml", "schedule: '@yearly'\ncommand: 'true'")
    project.start()
    open_ui("--root", project.root)
    tab.get_by_text("Pause all…").click()
    press(tab, "Pause")
    expect(tab.get_by_text("All tasks are paused until resumed")).to_be_visible()
    with tab.expect_navigation():
        press(tab, "Resume all")
    follow(tab, "nightly")
    tab.get_by_text("Pause…").press("Enter")
    tab.get_by_label("For", exact=True).fill("2h")
    tab.get_by_label("Reason").fill(MARKUP)
    tab.keyboard.press("Enter")
    expect(tab.locator("#heading")).to_contain_text(MARKUP)
    [pause] = project.rows("SELECT * FROM pauses")
    assert (pause["task"], pause["until"] - pause["since"]) == ("nightly", 7_200_000)
    press(tab, "Resume")
    expect(tab.get_by_text("Pause…")).to_be_visible()
    assert project.rows("SELECT * FROM pauses") == []

    project.stop()  # the page notices by itself
    expect(tab.locator("#scheduler")).to_have_text("Scheduler down")
    expect(tab.get_by_role("button", name="Run now")).to_have_count(0)


def test_markup_is_text_and_any_key_has_its_pages(tab, open_ui, project):
    keys = [MARKUP, "a/../b c.d?x=1#y%2F+é", ".."]
    for index, key in enumerate(keys):
        project.write(
            f"tasks/odd{index}.py",
            f"""
            ngn = {{"key": {key!r}, "description": {MARKUP!r}, "schedule": "@manual"}}
            retry = {{"attempts": 2, "delay": "1ms"}}

            def task(ctx):
                print({MARKUP!r})
                ctx.timing.start({MARKUP!r})()
                ctx.kv.set({MARKUP!r}, {MARKUP!r})
                if ctx.env["NGN_ATTEMPT"] == "1":
                    raise ValueError({MARKUP!r})
                return {MARKUP!r}
            """,
        )
    project.write("tasks/bad.yaml", f"schedule: '@manual'\ncommand: x\n{json.dumps(MARKUP)}: 1")
    project.start()

    def is_inert():
        expect(tab.locator("main")).to_contain_text("log(1)><b>")  # a shortened key keeps this
        assert tab.locator("main img, main b").count() == 0

    root = open_ui("--root", project.root)
    for key in keys:
        tab.goto(root + "tasks")
        follow(tab, key)
        press(tab, "Run now")
        [done] = wait_for(lambda key=key: project.runs(key, "success"))
        tab.goto(f"{root}runs/{done['id']}")
        expect(tab.locator("[data-rows] .state")).to_have_text(["failure", "success"])
        expect(tab.locator("#output")).to_contain_text(MARKUP)
        expect(tab.locator("#run-result")).to_contain_text(json.dumps(MARKUP))
        is_inert()
        follow(tab, key)
        for name in TASK_TABS:
            follow(tab, name, "main .tabs")
            expect(tab.locator("h1")).to_have_text(key)
            is_inert()
    sql = f"SELECT value AS [{MARKUP}] FROM kvs"
    for page in ("", "tasks", "runs", f"logs?q={quote(MARKUP)}", f"sql?sql={quote(sql)}"):
        tab.goto(root + page)
        is_inert()


def test_the_editor_runs_code_as_a_limited_run(tab, open_ui, project):
    project.configure("port: 0\ndefaults: {kill_after: 100ms}")
    project.start()
    url = json.loads(Path(token_file(project.locations)).read_text())["url"]

    def run(code):
        tab.get_by_label("Code").fill(code)
        tab.keyboard.press("Control+Enter")

    open_ui("--root", project.root, "--live", url)
    follow(tab, "Editor", "body > header")
    press(tab, "Run")
    expect(tab.locator("#run-result")).to_contain_text('"total": 499999500000')

    run("def task(ctx:\n")
    expect(tab.get_by_role("alert")).to_contain_text(re.compile(r":1\b"))
    expect(tab.locator("#quoted pre")).to_have_text("def task(ctx:")

    endless = "import time\nngn = {'timeout': '%s'}\ndef task(ctx):\n    time.sleep(600)\n"
    run(endless % "200ms")
    expect(tab.locator("#status")).to_have_text("failure (timeout)")
    run(endless % "10m")
    expect(tab.locator("#status")).to_have_text("running")
    press(tab, "Kill")
    expect(tab.locator("#status")).to_have_text("failure (killed)")
    expect(tab.get_by_label("Code")).to_have_value(endless % "10m")

    project.stop()
    run("def task(ctx): pass")
    expect(tab.get_by_role("alert")).to_have_text("the scheduler is not running")
    assert {row["trigger"] for row in project.rows("SELECT trigger FROM task_runs")} == {"live"}

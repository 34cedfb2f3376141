"""Faults and their causes in a browser, and pages that stay current or say that they do not."""

import json
import re

from playwright.sync_api import expect

from tests.support import wait_for
from tests.support.browser import follow, forget_failed_requests, press
from tests.support.dashboard import serving


def define(project, key, command, **fields):
    task = {"schedule": "@manual", "command": command, **fields}
    project.write(f"tasks/{key}.yaml", json.dumps(task))


def test_the_overview_quotes_the_lines_that_status_quotes(tab, open_ui, project):
    define(
        project, "job", "echo old; echo deprecated >&2; sleep 0.2; echo ERROR: disk full; exit 1"
    )
    project.start().trigger("job")
    open_ui("--root", project.root)
    quoted = tab.locator(".faults .quote").all_inner_texts()
    assert quoted[-1] == "ERROR: disk full"
    status = project.ngn("status").stdout
    assert [line for line in ("old", "deprecated", quoted[-1]) if f" {line}\n" in status] == quoted


def test_every_failing_task_has_a_cause_and_a_lane_and_can_be_acknowledged(tab, open_ui, project):
    keys = [f"job{number}" for number in range(8)]
    for key in keys:
        define(project, key, f"echo {key} broke; exit 1")
    for number in range(25):  # these run later, and would take all the lanes
        define(project, f"fine{number}", "true")
    project.start()
    for key in [*keys, *(f"fine{number}" for number in range(25))]:
        project.trigger(key)
    root = open_ui("--root", project.root)
    causes = [f"{key} broke" for key in keys]
    assert sorted(tab.locator(".faults .quote").all_inner_texts()) == causes
    assert set(keys) <= set(tab.locator(".lanes > .key").all_inner_texts())
    tab.locator(".faults tr", has_text="job0").get_by_role("button", name="Acknowledge").click()
    expect(tab.locator("#acknowledged")).to_contain_text("job0")

    tab.goto(root + "tasks?kind=failing")
    expect(tab.locator(".quote")).to_have_text(causes[1:])
    follow(tab, "job1")
    tab.get_by_text("Acknowledge…").click()
    tab.get_by_label("Note").fill("the disk is on order")
    press(tab, "Acknowledge")
    expect(tab.locator("#heading")).to_contain_text(re.compile("Acknowledged: failing.*on order"))
    expect(tab.locator("#heading .state")).to_have_text("ok")
    expect(tab.locator("#events")).to_contain_text(re.compile("ack by .*in the dashboard"))
    follow(tab, "Events", "body > header")
    expect(tab.locator("#events tbody tr").first).to_contain_text(
        re.compile("job1.*ack.*the disk is on order", re.DOTALL)
    )


def test_behind_stale_and_paused_tasks_say_why(tab, open_ui, project):
    project.configure("channels: {log: {command: 'cat > /dev/null'}}")
    define(project, "holder", "sleep 600", exclusive="db")
    define(project, "first", "exit 1")
    project.write("tasks/second.yaml", "after: first\ncommand: 'true'")
    define(project, "quiet", "true", notify={"to": ["log"], "stale": "1s"})
    project.start().trigger("first")
    project.ask("pause", task="holder", reason="moving the database")
    root = open_ui("--root", project.root)
    for page in ("", "tasks"):
        tab.goto(root + page)
        main = tab.locator("main")
        expect(main.locator("tr", has_text="second").first).to_contain_text("a fire was dropped")
        expect(main.locator("tr", has_text="quiet").first).to_contain_text("no success for")
        expect(main).to_contain_text("until resumed: moving the database")


def test_a_rejected_edit_is_shown_before_and_after_a_run(tab, open_ui, project):
    define(project, "job", "echo old")
    project.start()
    define(project, "job", "echo new", timeout="soon")
    define(project, "newcomer", "true", retyr=3)
    project.ask("reload")
    root = open_ui("--root", project.root)
    tab.goto(root + "tasks")
    expect(tab.locator(".faults")).to_contain_text(re.compile(r"newcomer.yaml:1: retyr"))
    follow(tab, "job")
    expect(tab.locator("#heading .state")).to_have_text("rejected")
    expect(tab.locator("#heading .notice")).to_contain_text(re.compile("job.yaml:1: timeout"))
    asked = []
    tab.on("dialog", lambda dialog: asked.append(dialog.message))
    press(tab, "Run now")
    expect(tab.locator("#output")).to_contain_text("old")
    expect(tab.locator("#heading .notice")).to_contain_text("last good version")
    assert "rejected" in asked[0]


def test_a_job_that_is_slow_to_die_is_stopping_for_every_viewer(tab, open_ui, project):
    stubborn = "trap '' TERM; echo up; until test -e go; do sleep 0.05; done"
    define(project, "job", stubborn, kill_after="130s")
    project.start()
    run = project.ask("trigger", task="job")["run"]
    root = open_ui("--root", project.root)
    tab.goto(f"{root}runs/{run}")
    expect(tab.locator("#output")).to_contain_text("up")
    press(tab, "Kill")
    expect(tab.locator("#status")).to_have_text("stopping")
    expect(tab.get_by_role("button", name="Kill")).to_have_count(0)
    assert "stopping" in project.ngn("show", run).stdout

    other_root = open_ui("--root", project.root)
    for page in ("", "task?key=job", "runs"):
        tab.goto(other_root + page)
        expect(tab.locator(".state.stopping").first).to_have_text("stopping")
    project.write("go", "")
    expect(tab.locator("[data-rows] .state")).to_have_text("failure")


def test_a_run_that_is_retried_leads_on_to_the_next_attempt(tab, open_ui, project):
    script = "echo attempt $NGN_ATTEMPT; until test -e go$NGN_ATTEMPT; do sleep 0.05; done; exit 1"
    define(project, "job", script, retry={"attempts": 2, "delay": "1ms"})
    project.start()
    run = project.ask("trigger", task="job")["run"]
    tab.goto(f"{open_ui('--root', project.root)}runs/{run}")
    expect(tab.locator("#status")).to_have_text("running")
    project.write("go1", "")
    expect(tab.locator("#retried")).to_have_text("retried: go to attempt 2 running")
    follow(tab, "go to attempt 2")
    expect(tab.locator("#output")).to_contain_text("attempt 2")


def test_every_tab_of_a_task_keeps_its_state_current(tab, open_ui, project):
    define(project, "job", "true")
    project.start().trigger("job")
    tab.goto(open_ui("--root", project.root) + "task?key=job")
    changes = [("pause", "paused"), ("resume", "ok")] * 3
    tabs = ("Runs", "Logs", "Events", "Stored keys", "Versions", "Summary")
    for name, (op, state) in zip(tabs, changes, strict=True):
        follow(tab, name, "main .tabs")
        project.ask(op, task="job")
        expect(tab.locator("#heading .state")).to_have_text(state)
    follow(tab, "SQL", "body > header")
    project.stop()
    expect(tab.locator("#scheduler")).to_have_text("Scheduler down")


def test_a_page_says_when_it_is_not_updating_and_recovers(tab, open_ui, project):
    define(project, "job", "exit 1")
    project.start()
    root = open_ui("--root", project.root)
    tab.locator("#faults .figures").select_text()
    project.trigger("job")
    expect(tab.get_by_text("Updates are paused")).to_be_in_viewport()
    tab.evaluate("getSelection().removeAllRanges()")
    expect(tab.locator(".faults")).to_contain_text("exit code 1")
    expect(tab.get_by_text("Updates are paused")).to_be_hidden()

    tab.route(root, lambda route: route.abort())
    expect(tab.get_by_text("no longer updating")).to_be_in_viewport()
    tab.unroute(root)
    expect(tab.get_by_text("no longer updating")).to_be_hidden()
    forget_failed_requests(tab)


def test_an_expired_link_is_explained(tab, busy_history):
    with serving("--db", busy_history) as (link, _):
        tab.goto(link + "old")
    expect(tab.get_by_role("heading")).to_contain_text("This link has expired")
    assert tab.evaluate("getComputedStyle(document.body).maxWidth") != "none"
    wait_for(lambda: tab.console_errors)
    forget_failed_requests(tab)

"""Forms, reruns, queues and the editor in a browser, against a real scheduler."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from ngnd.daemon.live import token_file
from tests.support import wait_for
from tests.support.browser import fits, follow, press


def refusal_beside(tab, name):
    return tab.locator(f'.menu[open] label:has([name="{name}"]) + .refusal')


def test_the_pause_form_is_in_view_and_explains_a_bad_length(tab, open_ui, project):
    description = "Copies the shop's database to the other site. " * 4
    project.write("tasks/job.yaml", f"schedule: '@daily'\ncommand: x\ndescription: {description}")
    project.start()
    tab.goto(open_ui("--root", project.root) + "task?key=job")
    tab.get_by_text("Pause…").click()
    for width in (1280, 800, 360):
        tab.set_viewport_size({"width": width, "height": 740})
        expect(tab.locator(".menu[open] form")).to_be_in_viewport(ratio=1)
    for text, message in {"2x": "not a unit of time", "0m": "more than zero"}.items():
        tab.get_by_label("For", exact=True).fill(text)
        press(tab, "Pause")
        expect(refusal_beside(tab, "for")).to_contain_text(message)
    assert project.rows("SELECT * FROM pauses") == []


def test_a_run_takes_parameters_and_a_date_and_is_run_again_with_them(tab, open_ui, project):
    project.write(
        "tasks/job.yaml",
        """
        schedule: "@manual"
        params:
          DB: {required: true, pattern: "[a-z]+", description: Which database}
          MODE: {default: full, choices: [quick, full]}
          RATE: 1.50
        command: echo $DB $MODE $RATE $NGN_DATE
        """,
    )
    project.start()
    tab.goto(open_ui("--root", project.root) + "task?key=job")
    expect(tab.get_by_role("button", name="Run now")).to_have_count(0)
    tab.get_by_text("Run with…").click()
    tab.get_by_label("DB").fill("Shop!")
    tab.get_by_label("MODE").select_option("quick")
    tab.get_by_label("Date or time").fill("2020-02-30")
    press(tab, "Run")
    expect(refusal_beside(tab, "for")).to_contain_text("not a date or time that exists")
    tab.get_by_label("Date or time").fill("2020-02-29")
    press(tab, "Run")
    expect(refusal_beside(tab, "param.DB")).to_contain_text("must match the pattern")
    assert project.runs("job") == []

    tab.get_by_label("DB").fill("shop")
    press(tab, "Run")
    printed = "shop quick 1.50 2020-02-29"
    expect(tab.locator("#output pre")).to_have_text(printed)
    expect(tab.locator("#facts")).to_contain_text("DB=shop")
    with tab.expect_navigation():
        press(tab, "Run again")
    expect(tab.locator("#output pre")).to_have_text(printed)
    assert [run["trigger"] for run in project.runs("job")] == ["manual", "rerun"]


def test_steps_lie_on_a_time_axis_lead_to_their_output_and_can_be_resumed(tab, open_ui, project):
    project.write(
        "tasks/job.yaml",
        """
        schedule: "@manual"
        steps:
          - {name: dump, command: "sleep 0.3; echo shop.dump", output: FILE}
          - {name: upload, command: "echo sending $FILE; test -e fixed"}
          - {name: tidy, command: echo tidied}
        """,
    )
    run = project.start().trigger("job")
    tab.goto(f"{open_ui('--root', project.root)}runs/{run['id']}")
    expect(tab.locator("#steps .state")).to_have_text(["success", "failure", "skipped"])
    dump, upload = (bar.bounding_box() for bar in tab.locator("#steps rect").all())
    assert dump["x"] + dump["width"] <= upload["x"] + upload["width"]
    assert dump["x"] + dump["width"] / 2 < upload["x"]
    follow(tab, "upload")
    expect(tab.locator("#output")).to_contain_text("sending shop.dump")
    expect(tab.locator("#output").get_by_text("shop.dump", exact=True)).to_have_count(0)
    tab.set_viewport_size({"width": 360, "height": 740})
    assert fits(tab)

    project.write("fixed", "")
    tab.locator("#steps tr", has_text="upload").get_by_role("button").click()
    expect(tab.locator("#steps .state")).to_have_text(["skipped", "success", "success"])
    expect(tab.locator("#output")).to_contain_text("sending shop.dump")


def test_a_chain_is_a_graph_that_grows_and_has_each_outcome(tab, open_ui, project):
    tasks = [
        {"key": "extract", "schedule": "@manual", "command": "true"},
        {"key": "left", "after": "extract", "command": "until test -e go; do sleep 0.05; done"},
        {"key": "right", "after": "extract", "command": "exit 1"},
        {"key": "publish", "after": ["left", "right"], "command": "true"},
    ]
    project.write("tasks/all.yaml", json.dumps(tasks))
    run = project.start().trigger("extract")
    tab.goto(f"{open_ui('--root', project.root)}runs/{run['id']}")
    expect(tab.locator(".chain .running .key")).to_have_text("left")
    project.write("go", "")
    expect(tab.locator(".chain .success .key")).to_have_text(["extract", "left"])
    expect(tab.locator(".chain .failure .key")).to_have_text("right")
    expect(tab.locator(".chain .skipped .key")).to_have_text("publish")
    places = "all => all.map(e => [e.textContent, e.x.baseVal[0].value])"
    x = dict(tab.locator(".chain .key").evaluate_all(places))
    assert x["extract"] < x["left"] == x["right"] < x["publish"]
    tab.locator(".chain .failure").click()
    expect(tab.locator("h1")).to_contain_text("right")

    tab.set_viewport_size({"width": 360, "height": 740})
    tab.goto(tab.locator(".chain .skipped").evaluate("a => new URL(a.href.baseVal, location).href"))
    expect(tab.locator(".chain [aria-current] .key")).to_be_in_viewport(ratio=1)


def test_dead_jobs_show_their_errors_and_are_retried(tab, open_ui, project):
    project.write(
        "tasks/worker.py",
        """
        timing = "@manual"

        def send(job):
            raise ConnectionError(f"no route to <b>{job.payload['to']}</b>")

        def task(ctx):
            queue = ctx.queue("mail", db=ctx.sqlite.init_db("app.db"), max_attempts=1)
            for name in "abc":
                queue.add({"payload": {"to": name}})
            queue.work(send)
        """,
    )
    project.start().trigger("worker")
    open_ui("--root", project.root)
    expect(tab.locator(".faults .state")).to_have_text("dead")
    follow(tab, "Queues")
    follow(tab, "mail")
    jobs = tab.locator(".faults tr")
    expect(jobs).to_have_count(3)
    jobs.filter(has_text="no route to <b>b</b>").get_by_role("button", name="Retry").click()
    expect(jobs).to_have_count(2)
    expect(tab.locator(".faults")).not_to_contain_text("<b>b</b>")
    press(tab, "Retry all")
    expect(tab.get_by_text("No job is dead")).to_be_visible()
    assert json.loads(project.ngn("queue", "list", "--json").stdout)[0]["ready"] == 3

    project.stop()
    tab.reload()
    expect(tab.locator("main .notice")).to_contain_text("the scheduler is not running")


@pytest.fixture
def code(tab, open_ui, project):
    """The editor's text box."""
    project.configure("port: 0\ndefaults: {kill_after: 10m}")
    project.start()
    url = json.loads(Path(token_file(project.locations)).read_text())["url"]
    tab.goto(open_ui("--root", project.root, "--live", url) + "live")
    return tab.get_by_label("Code")


def test_a_double_click_runs_once_and_a_killed_run_leaves_a_newer_result(tab, project, code):
    code.fill(
        "import os, signal, time\n"
        "def task(ctx):\n"
        "    signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "    print('up', flush=True)\n"
        "    while not os.path.exists('go'): time.sleep(0.05)\n"
    )
    tab.get_by_role("button", name="Run").hover()
    for count in (1, 2):  # the first is answered before the second comes
        tab.mouse.down(click_count=count)
        tab.mouse.up(click_count=count)
        expect(tab.locator("#output")).to_contain_text("up")
    press(tab, "Kill")
    code.fill("def task(ctx):\n    return 'newer'\n")
    press(tab, "Run")
    expect(tab.locator("#run-result")).to_contain_text("newer")
    project.write("go", "")
    outcomes = "SELECT status, reason FROM task_runs ORDER BY id"
    wait_for(lambda: project.rows(outcomes)[0]["reason"] == "killed")
    with tab.expect_request_finished(lambda request: "live?run=" in request.url):
        pass
    expect(tab.locator("#run-result")).to_contain_text("newer")
    assert [row["status"] for row in project.rows(outcomes)] == ["failure", "success"]


def test_the_editor_numbers_and_indents_lines(tab, code):
    code.fill("")
    tab.keyboard.type("def task(ctx):\nif ctx:\nx = 1\n")
    tab.keyboard.press("Shift+Tab")
    tab.keyboard.type("return x")
    text = "def task(ctx):\n    if ctx:\n        x = 1\n    return x"
    expect(code).to_have_value(text)
    assert tab.locator("#line-numbers").inner_text() == "1\n2\n3\n4"
    tab.keyboard.press("Control+a")
    tab.keyboard.press("Tab")
    expect(code).to_have_value("    " + text.replace("\n", "\n    "))
    tab.keyboard.press("Control+z")
    expect(code).to_have_value(text)
    tab.keyboard.press("Escape")
    tab.keyboard.press("Tab")
    expect(tab.get_by_role("button", name="Run")).to_be_focused()

"""The installed dashboard in a browser, on real systemd and Debian's own Flask and waitress."""

# ruff: noqa: F811 (pytest finds the imported fixtures by their names)

import re

from playwright.sync_api import expect

from tests.support.browser import browser, follow, press, servers, tab  # noqa: F401
from tests.support.tunnel import serving_on

PAGES = (
    *("?span=next+24h", "tasks", "task?key=job", "task/versions?key=job"),
    *("runs", "logs", "queues", "events", "sql"),
)
TRIGGER = """async address => {
    const body = new URLSearchParams({task: "job"}), headers = {Accept: "application/json"};
    return (await fetch(address, {method: "POST", body, headers})).json();
}"""


def open_on(tab, servers, service, user="root"):
    tab.set_default_timeout(service.timeout_s * 1000)
    tab.goto(servers.enter_context(serving_on(service.host, user)))
    return tab.url


def test_adm_may_look_and_only_root_may_act(box, tab, servers):
    box.sh("id auditor || useradd -G adm auditor")
    box.define("job", command="echo $((6 * 7)) rows")
    run = box.trigger("job")

    root = open_on(tab, servers, box, "auditor")
    expect(tab.locator("#heading")).to_contain_text("read-only")
    for page in (*PAGES, f"runs/{run['id']}"):
        assert tab.goto(root + page).ok
        expect(tab.locator("#scheduler")).to_have_text("Scheduler up")
        expect(tab.locator("form[method=post]")).to_have_count(0)
    expect(tab.locator("#output")).to_contain_text("42 rows")
    assert "error" in tab.evaluate(TRIGGER, root + "trigger")
    assert len(box.runs("job")) == 1

    tab.goto(f"{open_on(tab, servers, box)}runs/{run['id']}")
    with tab.expect_navigation():
        press(tab, "Run again")
    expect(tab.locator("#status")).to_have_text("success")
    assert len(box.runs("job")) == 2


def test_kill_ends_the_whole_scope(box, tab, servers):
    box.define("job", command="setsid sleep 6001 & echo started; sleep 6002")
    run = box.start("job")
    tab.goto(f"{open_on(tab, servers, box)}runs/{run['id']}")
    expect(tab.locator("#output")).to_contain_text("started")
    expect(tab.locator("#facts")).to_contain_text(run["unit"])
    assert run["unit"] in box.scopes()
    press(tab, "Kill")
    expect(tab.locator("#status")).to_have_text("failure (killed)")
    box.wait(lambda: run["unit"] not in box.scopes(), "the scope to go")
    assert box.run("pgrep -f 'sleep 600[12]'").stdout == ""


def test_plots_show_an_oom_kill_and_a_cpu_limit(vm, tab, servers):
    vm.define("hog", command="dd if=/dev/zero of=/dev/null bs=200M", limits={"memory": "50M"})
    vm.define("spin", command="while :; do :; done", limits={"cpu": "20%"}, timeout="8s")
    vm.trigger("hog")
    vm.trigger("spin")

    def plot(title):
        """The figure, its one bar's height, and its limit's, as percentages."""
        figure = tab.locator("figure", has=tab.get_by_role("heading", name=title, exact=True))
        bar = figure.locator("a.failure rect").get_attribute("height")
        line = figure.locator(".limit").get_attribute("y1")
        return figure.inner_text(), float(bar[:-1]), 100 - float(line[:-1])

    root = open_on(tab, servers, vm)
    follow(tab, "hog")
    text, bar, limit = plot("Peak memory")
    assert "limit 50M" in text
    assert 0.8 * limit <= bar <= 1.05 * limit
    assert "memory limit of 50M" in tab.locator("#summary .notice").inner_text()
    with tab.expect_navigation():
        tab.locator("figure a.failure").last.click()
    assert tab.locator("#status").inner_text() == "failure (oom)"

    tab.goto(root + "task?key=spin")
    text, bar, limit = plot("CPU")
    assert re.search(r"highest \d+% · limit 20%", text)
    assert 0.25 * limit <= bar <= 1.25 * limit

"""A fleet's pages in a browser, on a host that did not run the task."""

import contextlib

import pytest
from playwright.sync_api import expect

from tests.support import wait_for
from tests.support.browser import fits, follow
from tests.support.project import Project

JOB = """
    timing = "@manual"

    def task(ctx):
        ctx.kv.set("cursor", "4711")
        print("half done")
        raise OSError("disk full")
"""


@pytest.fixture
def hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        projects = []
        for label in ("gpu", "web"):
            settings = f"coordinator: sqlite:{tmp_path}/fleet.sqlite\nlabels: [{label}]\n"
            projects.append(project := Project(tmp_path / label, settings))
            stack.callback(project.close)
            project.write("tasks/job.py", JOB)
            project.start()
        yield projects


def test_hosts_and_another_hosts_run_cause_and_keys_are_shown(tab, open_ui, hosts):
    other, this = hosts
    other.trigger("job")
    wait_for(lambda: this.rows("SELECT 1 FROM tasks WHERE failures_in_row"))
    assert this.runs("job") == []
    root = open_ui("--root", this.root)
    expect(tab.locator(".faults")).to_contain_text("disk full")
    tab.goto(root + "task/keys?key=job")
    expect(tab.locator("#keys pre")).to_contain_text("4711")

    follow(tab, "Fleet", "body > header")
    expect(tab.locator("#hosts .state")).to_have_text(["up", "up"])
    other.stop()
    expect(tab.locator("#hosts tr", has_text="gpu")).to_contain_text("stopped")
    tab.set_viewport_size({"width": 360, "height": 740})
    assert fits(tab)
    tab.locator("#fleet-runs tbody a").first.click()
    expect(tab.locator("#status")).to_have_text("failure (throw)")
    expect(tab.locator("#fleet-run .card")).to_contain_text("half done")


def test_a_coordinator_that_cannot_be_read_is_named(tab, open_ui, project, tmp_path):
    project.configure(f"coordinator: sqlite:{tmp_path}/absent.sqlite")
    open_ui("--root", project.root)
    follow(tab, "Fleet", "body > header")
    expect(tab.locator("#hosts")).to_contain_text("no scheduler has used the coordinator")

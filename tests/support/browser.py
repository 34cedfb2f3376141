"""Fixtures and steps for tests that use the dashboard in Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import need
from tests.support.dashboard import serving

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    need(chromium, "chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def servers(tmp_path):
    """Holds what must outlive the page, which would complain if its server or history went."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def open_ui(tab, servers):
    """Starts `ngn ui`, follows its link, and gives the address below which its pages are."""

    def start(*args):
        link, _ = servers.enter_context(serving(*args))
        tab.goto(link)
        return tab.url

    return start


@pytest.fixture
def tab(browser, servers):
    """A page that accepts confirmations, and fails its test on anything in the console."""
    context = browser.new_context()
    # The scripts' own waits between refreshes are all that is shortened.
    context.add_init_script(
        "const wait = setTimeout; window.setTimeout = (call, ms) => wait(call, Math.min(ms, 1000))"
    )
    page = context.new_page()
    page.console_errors = []
    page.on("console", lambda message: page.console_errors.append(message.text))
    page.on("pageerror", lambda error: page.console_errors.append(str(error)))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    context.close()
    assert page.console_errors == [], page.console_errors


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def follow(tab, name, within="main"):
    # Not expect_navigation, which a list satisfies when it saves its rows in the history.
    with tab.expect_event("load"):
        tab.locator(within).get_by_role("link", name=name, exact=True).first.click()


def fits(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def forget_failed_requests(tab):
    """For a test that makes requests fail, each of which the browser reports."""
    tab.console_errors[:] = [text for text in tab.console_errors if "Failed to load" not in text]

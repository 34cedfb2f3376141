import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ngnd.dashboard.site import Site
from tests.support import histories, need
from tests.support.dashboard import DashboardClient, serving

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def busy_history(tmp_path_factory):
    path = tmp_path_factory.mktemp("busy") / "ngn.sqlite"
    histories.build(path, runs=3000)
    return path


@pytest.fixture
def db(tmp_path):
    """An empty history, open for writing."""
    made = histories.create(tmp_path / "ngn.sqlite")
    made.execute("PRAGMA synchronous = OFF")
    yield made
    made.close()


@pytest.fixture
def dashboard(db, tmp_path):
    return DashboardClient(Site(str(tmp_path / "ngn.sqlite")))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    need(chromium, "chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def servers():
    """Holds what must outlive the page, which would complain of a server that is gone."""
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
    page = context.new_page()
    page.console_errors = []
    page.on("console", lambda message: page.console_errors.append(message.text))
    page.on("pageerror", lambda error: page.console_errors.append(str(error)))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    context.close()
    assert page.console_errors == []

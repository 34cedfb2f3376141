import pytest

from ngnd.dashboard.site import Site
from tests.support import histories
from tests.support.browser import browser, open_ui, servers, tab  # noqa: F401
from tests.support.dashboard import DashboardClient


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

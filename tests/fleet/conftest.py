import pytest

from tests.support import postgres
from tests.support.named_hosts import NamedHosts


@pytest.fixture(params=["postgres", "sqlite"])
def url(request, tmp_path):
    """Each coordinator, empty."""
    if request.param == "postgres":
        return postgres.shared().database()
    return f"sqlite:{tmp_path}/fleet.sqlite"


@pytest.fixture
def hosts(tmp_path):
    made = NamedHosts(tmp_path)
    yield made
    made.close()

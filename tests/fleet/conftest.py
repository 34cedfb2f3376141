import pytest

from tests.support import postgres


@pytest.fixture(params=["postgres", "sqlite"])
def url(request, tmp_path):
    """Each coordinator, empty."""
    if request.param == "postgres":
        return postgres.shared().database()
    return f"sqlite:{tmp_path}/fleet.sqlite"

import contextlib

import pytest

from tests.notify.receivers import Mailbox, Web


@pytest.fixture
def web():
    with contextlib.closing(Web()) as server:
        yield server


@pytest.fixture
def mailbox():
    with contextlib.closing(Mailbox()) as server:
        yield server

"""Fixtures for all areas: a project folder, and the installed package on real systemd."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import SOAK, need, release, testbed
from tests.support.images import CHECKOUT
from tests.support.project import project  # noqa: F401
from tests.support.service import Service

# Tests that share a host go to one worker, which boots it once.
SUITES = [
    pytest.param(suite, marks=pytest.mark.xdist_group(suite)) for suite in ("bookworm", "trixie")
]
VM_SUITES = [
    pytest.param(suite, marks=pytest.mark.xdist_group(f"vm-{suite}"))
    for suite in (("bookworm", "trixie") if SOAK else ("bookworm",))
]


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would each command that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "boot" in item.fixturenames:
            item.add_marker(pytest.mark.hosts)


@pytest.fixture(scope="session")
def deb(tmp_path_factory):
    """The package: $NGND_DEB, or else one built from the work tree."""
    if built := os.environ.get("NGND_DEB"):
        return Path(built).resolve()
    build = [CHECKOUT / "packaging/build-deb", tmp_path_factory.mktemp("deb")]
    return Path(subprocess.check_output(build, text=True).strip())


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """The files of release 0.1.0."""
    return release.export(tmp_path_factory.mktemp("released"))


@pytest.fixture(params=["current", "released"])
def manual(request):
    """The folder of today's manual, and then of 0.1.0's, whose examples must keep working."""
    top = CHECKOUT if request.param == "current" else request.getfixturevalue("released_source")
    return top / "man"


@pytest.fixture(scope="session")
def boot():
    """Boots hosts under names of their own, and sees that none outlives the tests."""
    obstacle = testbed.obstacle()
    need(not obstacle, obstacle)
    hosts = []

    def up(kind, suite="bookworm", extra=(), fresh=False):
        hosts.append(kind(f"test-{os.getpid()}-{len(hosts)}-{suite}"))
        return hosts[-1].up(suite, extra, fresh)

    yield up
    for host in hosts:
        host.down()


@pytest.fixture(scope="session", params=SUITES)
def suite(request):
    return request.param


@pytest.fixture(scope="session")
def shared_box(boot, deb, suite):
    host = boot(testbed.Box, suite, [deb])
    yield host
    host.down()


@pytest.fixture(scope="session", params=VM_SUITES)
def shared_vm(request, boot, deb):
    host = boot(testbed.Vm, request.param, [deb, "systemd-coredump"])
    yield host
    host.down()


@pytest.fixture
def box(shared_box):
    """A newly reset service in a container, once for each release of Debian."""
    yield from _in_use(Service(shared_box))


@pytest.fixture
def vm(shared_vm):
    """A newly reset service in a slow machine with a kernel and a clock of its own.

    It runs Debian 12, and in a soak Debian 13 too.
    """
    yield from _in_use(Service(shared_vm, timeout_s=400, poll_interval_s=1.5))


def _in_use(service):
    service.reset()
    yield service
    log = service.sh(
        """systemctl stop ngnd.service ngn.slice; journalctl --sync
        journalctl -q --no-hostname -o short-precise -u ngnd"""
    )
    print(*log.splitlines()[-60:], sep="\n")  # shown if the test has failed
    assert "Traceback" not in log, log

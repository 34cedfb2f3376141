"""Where things are, for the system service and for a project folder."""

from __future__ import annotations

from os.path import join
from typing import NamedTuple


class Locations(NamedTuple):
    """The paths that one scheduler uses."""

    root: str | None  # the project's folder; None for the system service
    settings: str
    definitions: str
    history: str  # unless the settings give a db_path
    state: str  # for the daemon's user only: ledger, spools, last good versions, alerts
    runtime: str  # the control socket's folder

    @property
    def socket(self) -> str:
        return join(self.runtime, "control.sock")

    @property
    def health_errors(self) -> str:
        """The file of the scheduler's health errors, for readers who may not use the socket."""
        return join(self.runtime, "troubles")

    @property
    def last_good_settings(self) -> str:
        return join(self.state, "last-good.yaml")

    @property
    def history_link(self) -> str:
        """A symbolic link to the history that the running scheduler uses."""
        return join(self.runtime, "history")


SERVICE = Locations(
    root=None,
    settings="/etc/ngn.yaml",
    definitions="/etc/ngn.d",
    history="/var/lib/ngn/ngn.sqlite",
    state="/var/lib/ngn/state",
    runtime="/run/ngn",
)
SERVICE_USER = "ngn"
PRIVATE_USER = "private"  # as a `user`, it stands for an account of the task's own
SERVICE_DATA = "/var/lib/ngn-data"
SERVICE_DEFINITIONS_DB = "/var/lib/ngn/definitions.sqlite"


def project(root: str) -> Locations:
    """The paths of the project in the folder `root`."""
    state = join(root, ".ngn")
    return Locations(
        root, join(root, "ngn.yaml"), join(root, "tasks"), join(root, "ngn.sqlite"), state, state
    )

"""What a coordinator tells its owner about the other hosts and the database."""

from __future__ import annotations

from collections.abc import Sequence

from ngnd.core.fleet import OfferedFire, SharedTaskState
from ngnd.core.hosts import Host
from ngnd.core.run import Pause
from ngnd.core.timing import Instant


class FleetListener:
    """Override the events that you need. Each is called on the loop, and must return at once."""

    def kill_requested(self, fire_id: int) -> None:
        """A fire of this host is to be ended, for `ngn kill` or for `overlap: replace`."""

    def pause_changed(self, key: str, pause: Pause | None) -> None:
        """A task has been paused, or with None resumed."""

    def outcomes_changed(self, key: str, failures: int, last_success_at: Instant | None) -> None:
        """Another host has ended one of a task's fires."""

    def fire_lost(self, key: str, fire: Instant, details: str, failures: int) -> None:
        """A fire was lost with its host, and this process is the one to report that."""

    def shared_state_read(self, shared: SharedTaskState) -> None:
        """A task has been loaded here, or its dropped fires or acknowledgements have changed."""

    def fire_offered(self, offer: OfferedFire) -> None:
        """A follower's fire is waiting for a host that may run it."""

    def live_hosts_changed(self, hosts: Sequence[Host]) -> None:
        """These are now the hosts that are up."""

    def health_changed(self, error: str | None) -> None:
        """The database cannot be reached, or with None it can. An error may be repeated."""

    def outage_ended(self) -> None:
        """The database answers again, so claims that got no answer may be repeated."""

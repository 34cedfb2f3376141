"""The private folder in which a scheduler keeps its ledger and its spools."""

from __future__ import annotations

import fcntl
import os

from ngnd.core.problem import RefusedError


class StateDir:
    """Creates a state folder and holds it open, so that one scheduler at a time can lock it.

    With `enforce_private`, the folder must be this user's own and not a symbolic link, and its
    mode is reset to 0700.
    """

    def __init__(self, path: str, *, spools: str, enforce_private: bool = False) -> None:
        self.path = path
        self.spools = spools
        self.ledger = os.path.join(path, "ledger.sqlite")
        for folder in (path, spools):
            os.makedirs(folder, 0o700, exist_ok=True)
        no_follow = os.O_NOFOLLOW if enforce_private else 0
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | no_follow)
        if enforce_private:
            self._make_private()

    def _make_private(self) -> None:
        if os.fstat(self._fd).st_uid != os.getuid():
            self.close()
            raise RefusedError(f"{self.path} is another user's; run the scheduler as that user")
        os.fchmod(self._fd, 0o700)

    def try_lock(self) -> bool:
        """Lock the folder until `close`. Returns False if another scheduler has it."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        os.close(self._fd)

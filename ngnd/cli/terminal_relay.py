"""A pseudo-terminal that stands between the user's terminal and another account's shell.

Given the user's own terminal, that account could type commands into it for the user's shell.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import termios
import tty
from collections.abc import Iterator

_STDIN, _STDOUT = 0, 1
_READ_BYTES = 64 << 10


@contextlib.contextmanager
def relayed_terminal() -> Iterator[int]:
    """Yields a new terminal, and copies to and from it on the running event loop."""
    loop = asyncio.get_running_loop()
    settings = termios.tcgetattr(_STDIN)
    master, terminal = os.openpty()
    termios.tcsetattr(terminal, termios.TCSANOW, settings)
    relay = _Relay(loop, master)
    relay.copy_size()
    loop.add_signal_handler(signal.SIGWINCH, relay.copy_size)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield terminal
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
        relay.close()
        os.close(terminal)
        with contextlib.suppress(termios.error):  # the user's terminal may have gone
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, settings)


class _Relay:
    """Copies keys to a pseudo-terminal's master side, and its output to the screen."""

    def __init__(self, loop: asyncio.AbstractEventLoop, master: int) -> None:
        self._loop = loop
        self._master = master
        self._unsent_keys = b""
        os.set_blocking(master, False)
        loop.add_reader(_STDIN, self._read_keys)
        loop.add_reader(master, self._copy_output)

    def copy_size(self) -> None:
        termios.tcsetwinsize(self._master, termios.tcgetwinsize(_STDIN))

    def _read_keys(self) -> None:
        self._loop.remove_reader(_STDIN)
        with contextlib.suppress(OSError):  # a terminal ends with EIO
            self._unsent_keys = os.read(_STDIN, _READ_BYTES)
        if self._unsent_keys:
            self._loop.add_writer(self._master, self._send_keys)

    def _send_keys(self) -> None:
        """This never blocks, or a long paste would deadlock with its own echo."""
        with contextlib.suppress(BlockingIOError):
            self._unsent_keys = self._unsent_keys[os.write(self._master, self._unsent_keys) :]
        if not self._unsent_keys:
            self._loop.remove_writer(self._master)
            self._loop.add_reader(_STDIN, self._read_keys)

    def _copy_output(self) -> bool:
        """Returns whether there was any."""
        try:
            data = os.read(self._master, _READ_BYTES)
            had_output = bool(data)
            while data:
                data = data[os.write(_STDOUT, data) :]
        except OSError:
            return False
        return had_output

    def close(self) -> None:
        self._loop.remove_reader(_STDIN)
        self._loop.remove_reader(self._master)
        self._loop.remove_writer(self._master)
        while self._copy_output():
            pass
        os.close(self._master)

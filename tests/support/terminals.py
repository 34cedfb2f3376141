"""Running a command on a real pseudo-terminal, or in the background."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import termios
import threading

from tests.support import wait_for


class Running:
    """A command whose stdout and stderr are gathered, together, in `text`."""

    def __init__(self, argv, *, columns=None, **options):
        """With `columns` it gets a terminal that wide, and otherwise a pipe."""
        ours, theirs = pty.openpty() if columns else os.pipe()
        if columns:
            fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 50, columns, 0, 0))
            argv = ["setsid", "--ctty", *argv]
        self.process = subprocess.Popen(
            list(map(str, argv)),
            stdin=theirs if columns else subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            **options,
        )
        os.close(theirs)
        self._end, self._bytes = ours, bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):  # a terminal ends with EIO
            while data := os.read(self._end, 1 << 16):
                self._bytes += data

    @property
    def text(self):
        return self._bytes.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys):
        os.write(self._end, keys.encode())

    def expect(self, text):
        try:
            wait_for(lambda: text in self.text, repr(text))
        except BaseException:
            print(self.text)
            raise

    def finish(self):
        """Wait for its end, and return its exit status."""
        status = self.process.wait(60)
        self._reader.join(10)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.finish()
        os.close(self._end)

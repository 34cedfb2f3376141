"""The start and the end of a run that was forked from a template."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import gc
import io
import os
import socket
import sys
import time
from importlib.machinery import PathFinder

from ngnd.core.messages import CHANNEL_FD, RUN_ID_PLACEHOLDER
from ngnd.system import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_OPENSSL_INIT_NO_ATEXIT = ctypes.c_uint64(0x80000)


class TemplateState:
    """What a template had before it forked, and what each of its runs must do about that."""

    def __init__(self) -> None:
        self._run_id_address = libc.address_of_variable("NGN_RUN_ID")
        os.environ.pop("NGN_RUN_ID", None)
        self._is_frozen = False
        self._log_files: set[str] = set()
        self._files: list[io.IOBase] = []

    def freeze(self, log_files: Iterable[str] = ()) -> None:
        """Call this in the template, once it has imported everything."""
        self._is_frozen = True
        self._log_files = set(log_files)
        self._files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
        self._flush_files()  # or every run would write what is buffered
        gc.freeze()  # or a collection in a run would copy every page that it shares

    def begin_run(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        time.tzset()
        # /proc shows the variables that the template started with. The scheduler looks there for
        # the run's id, to find a job whose supervisor has died.
        run_id = os.environ["NGN_RUN_ID"].encode() + b"\0"
        if self._run_id_address and len(run_id) < len(RUN_ID_PLACEHOLDER):
            libc.write_memory(self._run_id_address, run_id)
        # The standard library's generator takes a new seed after a fork. NumPy's does not.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()

    def end_run(self, exit_code: int) -> int:
        """Exit as the interpreter would, but without freeing what the template had loaded.

        Freeing it copies every shared page, which costs more than all the rest of a short run.
        Returns the exit code if the run has left something that needs the interpreter's own exit.
        """
        if not self._is_frozen:
            return exit_code
        if threading := sys.modules.get("threading"):
            threading._shutdown()
        atexit._run_exitfuncs()
        if self._has_loose_ends():
            return exit_code
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except Exception:
            return exit_code
        self._flush_files()
        return libc.exit(exit_code)

    def _has_loose_ends(self) -> bool:
        """Whether the run has left a thread, an open file or an object with a finalizer."""
        try:
            opened = {path for path in open_files().values() if path.startswith("/")}
        except OSError:  # it has used up its descriptors, or changed its user or root folder
            return True
        return (
            has_other_threads()
            or any(not path.startswith("/dev/") for path in opened - self._log_files)
            or any(map(_needs_finalizing, gc.get_objects()))  # it leaves out what is frozen
        )

    def _flush_files(self) -> None:
        for file in self._files:
            with contextlib.suppress(Exception):  # it is closed, or not for writing
                file.flush()


def skip_openssl_cleanup() -> None:
    """OpenSSL frees all its memory at exit, unless it is told not to before its first use."""
    if (module := PathFinder.find_spec("_ssl")) and module.origin:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(module.origin).OPENSSL_init_crypto(_OPENSSL_INIT_NO_ATEXIT, None)


def has_other_threads() -> bool:
    """Threads that a C library keeps to itself do not count."""
    return _thread._count() > 0 or len(sys._current_frames()) > 1


def open_files() -> dict[int, str]:
    """The paths of this process's descriptors, other than those that every job has."""
    paths = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > CHANNEL_FD:
            with contextlib.suppress(FileNotFoundError):  # the one that listed the folder
                paths[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}")
    return paths


def _needs_finalizing(value: Any) -> bool:
    if not hasattr(type(value), "__del__") or isinstance(value, socket.socket):
        return False
    if not isinstance(value, io.IOBase):
        return True
    try:
        return not value.closed and value.fileno() > 2
    except Exception:
        return not isinstance(value, (io.BytesIO, io.StringIO))

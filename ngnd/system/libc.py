"""System calls that Python's standard library lacks. Each raises OSError if it fails."""

from __future__ import annotations

import ctypes
import os
import sys

TYPE_CHECKING = False  # spares the start of a sandboxed job the import of typing
if TYPE_CHECKING:
    from typing import NoReturn

PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 4, 15, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)
_with_gil = ctypes.PyDLL(None, use_errno=True)  # also has the interpreter's own functions
_prctl, _syscall, _exit = _libc.prctl, _libc.syscall, _libc.exit
_prctl.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong)


def prctl(option: int, value: int | bytes) -> None:
    _checked(_prctl(option, value, 0, 0, 0))


def syscall_number(numbers: dict[str, int], *, generic: int) -> int:
    """A call's number here. `numbers` has it by the start of the interpreter's platform triplet.

    `generic` is for AArch64, RISC-V, LoongArch and every later architecture.
    """
    triplet: str = getattr(sys.implementation, "_multiarch", "")
    return next((numbers[prefix] for prefix in numbers if triplet.startswith(prefix)), generic)


def syscall(number: int, *arguments: int | bytes | None) -> int:
    """Bytes are passed as a pointer to them, and None as a null pointer."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return _checked(_syscall(ctypes.c_long(number), *words))


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags))


def mount(file_system: str | None, target: str, flags: int, options: str = "") -> None:
    """Mount a file system that has no device, or with None change an existing mount."""
    kind = file_system and file_system.encode()
    _checked(_libc.mount(kind, os.fsencode(target), kind, ctypes.c_ulong(flags), options.encode()))


def fork_orphan() -> int:
    """Fork twice, and end the process in between. Returns that one's pid, or 0 in its child.

    Python's fork hooks run as for one `os.fork`. The caller must have no other thread.
    """
    _with_gil.PyOS_BeforeFork()
    if pid := _with_gil.fork():
        _with_gil.PyOS_AfterFork_Parent()
        return _checked(pid)
    if _with_gil.fork():
        os._exit(0)
    _with_gil.PyOS_AfterFork_Child()
    return 0


def execvpe(argv: list[bytes], variables: list[bytes]) -> NoReturn:
    """Unlike Python's, it opens no file, and it gives a script with no #! line to the shell."""
    arguments = (ctypes.c_char_p * (len(argv) + 1))(*argv)
    environment = (ctypes.c_char_p * (len(variables) + 1))(*variables)
    _libc.execvpe(argv[0], arguments, environment)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def address_of_variable(name: str) -> int | None:
    """Where a variable's value is. For one that the process started with, /proc reads it there."""
    _libc.getenv.restype = ctypes.c_void_p
    address: int | None = _libc.getenv(name.encode())
    return address


def write_memory(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))


def exit(code: int) -> NoReturn:
    """Unlike `os._exit`, it flushes C's streams and calls the libraries' exit handlers."""
    _exit(code)
    raise AssertionError("exit returned")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

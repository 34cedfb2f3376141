"""Runs inside a sandbox, by its path: loads the filter of system calls, and execs the command.

Its arguments are a socket to the supervisor, the number of the call seccomp(2), and the command.
They must stay so, since a supervisor of an earlier release may start this file.
bubblewrap can load a filter too, but not one whose refusals the supervisor hears of.
"""

import _thread
import ctypes
import os
import signal
import socket
import struct
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

from ngnd.system import landlock, libc

_SET_MODE_FILTER, _FLAG_NEW_LISTENER = 1, 1 << 3
_INSTRUCTION_BYTES = 8
_MAX_PROGRAM_BYTES = 4096 * _INSTRUCTION_BYTES
_SANDBOX_INIT_PID = 1


def _load_filter(supervisor: socket.socket, seccomp_call: int) -> None:
    """The filter may refuse sendmsg, so its listener is sent by a thread that has no filter."""
    program = supervisor.recv(_MAX_PROGRAM_BYTES)
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(buffer))
    listeners: list[int] = []
    loaded, sent = _thread.allocate_lock(), _thread.allocate_lock()
    loaded.acquire()
    sent.acquire()

    def send_listener() -> None:
        loaded.acquire()
        try:
            socket.send_fds(supervisor, [b"."], listeners)
        finally:
            sent.release()

    _thread.start_new_thread(send_listener, ())
    listeners.append(libc.syscall(seccomp_call, _SET_MODE_FILTER, _FLAG_NEW_LISTENER, header))
    loaded.release()
    sent.acquire()


def main(supervisor_fd: str, seccomp_call: str, *argv: str) -> str:
    """Returns only if the command cannot be started, with the reason."""
    supervisor = socket.socket(fileno=int(supervisor_fd))
    supervisor.set_inheritable(False)
    # Python has changed these signals, and may have added a variable for the locale.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with open("/proc/self/environ", "rb") as file:
        variables = file.read().split(b"\0")[:-1]
    try:
        # bubblewrap's first process has no filter, so the job must not be able to control it.
        if os.getppid() == _SANDBOX_INIT_PID and landlock.is_available():
            landlock.enter_new_domain()
        _load_filter(supervisor, int(seccomp_call))
    except (OSError, RuntimeError) as error:
        return f"sandbox.syscalls: the filter cannot be loaded: {error}"
    try:
        libc.execvpe([os.fsencode(argument) for argument in argv], variables)
    except OSError as error:
        return f"{argv[0]}: {error.strerror}"


if __name__ == "__main__":
    sys.exit(f"ngn-gate: exec: {main(*sys.argv[1:])}")  # as the launcher reports its own errors

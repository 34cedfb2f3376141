"""The supervisor's side of `sandbox.syscalls`. See seccomp_unotify(2).

The kernel hands each filtered call to the supervisor, which refuses it and so can name it.
filter_loader.py is the job's side.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import socket
import struct
from typing import Any

from ngnd.core.spec import SyscallsSpec
from ngnd.supervisor.output import RunLog

_IOCTL_RECEIVE, _IOCTL_SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("=Q8xi60x")  # its id, and the number of the call
_RESPONSE = struct.Struct("=QqiI")  # the id, the value to return, minus the error, flags


class SyscallRefuser:
    """Answers and names the calls that one command's filter stops."""

    def __init__(self, spec: SyscallsSpec) -> None:
        self.refused: list[str] = []
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.send(_compile(spec))
        self._loader_socket: socket.socket | None = ours
        self.loader_fd = theirs.detach()  # for the job to inherit; the caller closes it
        self.descriptor: int | None = ours.fileno()  # to poll; later it is the filter's listener

    def loader_arguments(self) -> list[str]:
        seccomp = libseccomp()
        return [str(self.loader_fd), str(seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp"))]

    def serve(self, events: int, log: RunLog) -> None:
        """Call this when `descriptor` is ready."""
        if self._loader_socket:
            listeners: list[int] = []
            with contextlib.suppress(ConnectionResetError):  # the sandbox did not start
                listeners = socket.recv_fds(self._loader_socket, 1, 1)[1]
            self.close()
            if listeners:
                self.descriptor = listeners[0]
                os.set_inheritable(self.descriptor, False)
        elif events & select.POLLIN:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # by a signal
                self._refuse_next(log)
        else:
            self.close()

    def _refuse_next(self, log: RunLog) -> None:
        assert self.descriptor is not None
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self.descriptor, _IOCTL_RECEIVE, notification)
        call_id, number = _NOTIFICATION.unpack(notification)
        name = _name_of(number)
        if name and name not in self.refused:
            self.refused.append(name)
            log.warn(f"sandbox.syscalls refused the system call {name}")
        # For a call that is too new to be listed, ENOSYS makes the C library use an older one.
        error = errno.EPERM if name else errno.ENOSYS
        fcntl.ioctl(self.descriptor, _IOCTL_SEND, _RESPONSE.pack(call_id, 0, -error, 0))

    def close(self) -> None:
        """From now on, the kernel itself fails each filtered call."""
        if self._loader_socket:
            self._loader_socket.close()
        elif self.descriptor is not None:
            os.close(self.descriptor)
        self._loader_socket = self.descriptor = None


def libseccomp() -> Any:
    """It is optional, and would make every supervisor larger."""
    try:
        import seccomp
    except ImportError:
        raise OSError("sandbox: python3-seccomp is not installed") from None
    return seccomp


def _compile(spec: SyscallsSpec) -> bytes:
    """The filter as a BPF program."""
    seccomp = libseccomp()
    listed, others = seccomp.NOTIFY, seccomp.ALLOW
    if spec["is_allow_list"]:
        listed, others = others, listed
    program = seccomp.SyscallFilter(others)
    program.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
    for name in spec["calls"]:
        # systemd also lists the calls of other architectures.
        if (number := seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)) != -1:
            program.add_rule(listed, number)
    return export_bpf(program)


def export_bpf(program: Any) -> bytes:
    with open(os.memfd_create("ngn"), "w+b") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()


def _name_of(number: int) -> str | None:
    seccomp = libseccomp()
    try:
        name: bytes = seccomp.resolve_syscall(seccomp.Arch.NATIVE, number)
    except ValueError:
        return None
    return name.decode()

"""Asking about a pipe or a socket without reading from it."""

import fcntl
import sys
import termios


def unread_bytes(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)

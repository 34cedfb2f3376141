"""Loopback ports for servers that a test starts later, or restarts."""

import atexit
import socket


def reserve_port():
    """A port that the kernel gives to no other socket for as long as this process lives.

    A server that sets SO_REUSEADDR can listen on it. While none does, connections are refused.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return holder.getsockname()[1]

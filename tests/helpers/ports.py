"""A port for a process that takes a while to start."""

import socket
import sys
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """It stays bound, or the system could give it to another test meanwhile. A server can still listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # no other lets two sockets share it
            holder.close()
        yield port

"""Connections between the driver, which is the run's process, and the learner's ranks, which it starts.

Messages are pickled, and unpickling can run code. So each end first proves that it knows `key`, a random
secret that the driver gave the ranks.
"""

import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from torch.distributed import TCPStore  # type: ignore[attr-defined]

_CONNECT_SECONDS = 60
_HANDSHAKE_SECONDS = 5
_IDLE_SECONDS_BEFORE_KEEPALIVE = 30
_SECONDS_BETWEEN_KEEPALIVES = 10


def accept(listener: socket.socket, key: bytes) -> Connection | None:
    """Accept a rank. Return None if the listener times out, or if the caller lacks the key."""
    try:
        link, _ = listener.accept()
        return _authenticate(link, key, listening=True)
    except (OSError, EOFError, AuthenticationError, AssertionError):
        return None


def connect(host: str, port: int, key: bytes) -> Connection:
    """Connect a rank to the driver."""
    link = socket.create_connection((host, port), timeout=_CONNECT_SECONDS)
    return _authenticate(link, key, listening=False)


def own_address(connection: Connection) -> str:
    """Return the IP address of this end of a connection."""
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as link:
        return str(link.getsockname()[0])


def serve_store(host: str) -> TCPStore:
    """Open the store through which the ranks find each other, on a free port of `host`.

    The socket is made here because torch by itself would listen on all addresses.
    """
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _authenticate(link: socket.socket, key: bytes, *, listening: bool) -> Connection:
    """Turn a socket into a connection on which each end has proved to the other that it has the key."""
    with link:
        link.setblocking(True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A machine that loses its power or its network does not close its connections.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS_BEFORE_KEEPALIVE)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SECONDS_BETWEEN_KEEPALIVES)
        connection = Connection(link.dup().detach())
        if listening:
            # A stranger that says nothing must not hold up the ranks.
            _set_receive_timeout(link, _HANDSHAKE_SECONDS)
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            _set_receive_timeout(link, 0)
        else:
            answer_challenge(connection, key)
            deliver_challenge(connection, key)
    return connection


def _set_receive_timeout(link: socket.socket, seconds: int) -> None:
    """Set the kernel's own timeout, which holds for a `Connection` too. With 0 there is none."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

"""Connections between the driver and its ranks. Both ends prove the key before anything is unpickled."""

import socket
import struct
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from torch.distributed import TCPStore  # type: ignore[attr-defined]

_HANDSHAKE_SECONDS = 5


def _open(link: socket.socket, key: bytes, *, listening: bool) -> Connection:
    with link:
        link.setblocking(True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A machine that loses its power or its network sends no goodbye.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
        connection = Connection(link.dup().detach())
        if listening:  # A stranger that says nothing must not hold up the ranks.
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_SECONDS, 0))
        for prove in (deliver_challenge, answer_challenge)[:: 1 if listening else -1]:
            prove(connection, key)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return connection


def accept(listener: socket.socket, key: bytes) -> Connection | None:
    """None if nobody came in the listener's time, or somebody without the key."""
    try:
        return _open(listener.accept()[0], key, listening=True)
    except (OSError, EOFError, AuthenticationError, AssertionError):
        return None


def connect(host: str, port: int, key: bytes) -> Connection:
    return _open(socket.create_connection((host, port), timeout=60), key, listening=False)


def serve_store(host: str) -> TCPStore:
    """A rendezvous on this one address. Left to itself, torch would listen on all."""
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

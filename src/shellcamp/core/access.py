"""Decide who may use one of shellcamp's servers.

A server with a token admits whoever has the token. One without admits only the user who started it.
"""

import base64
import os
import re
import secrets
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from shellcamp.core.addresses import is_loopback
from shellcamp.core.errors import InputError

Address = tuple[str, int]
"""An IP address and a port."""

_VISIBLE_ASCII = re.compile(r"[!-~]*")

# These are from netlink(7) and sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST = 1
_HEADER_BYTES = 16
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_LISTENING = 10


def read_token(variable: str) -> str:
    """Return the token in an environment variable, which is empty if there is none."""
    token = os.environ.get(variable, "").strip()
    if not _VISIBLE_ASCII.fullmatch(token):
        raise InputError(f"{variable}: no header can carry it; use ASCII without spaces")
    return token


def has_token(authorization: bytes, token: str) -> bool:
    """Say whether an Authorization header holds the token, as a bearer token or as any user's password."""
    scheme, _, value = authorization.partition(b" ")
    given = b""
    if scheme.lower() == b"bearer":
        given = value.strip()
    # A client that cannot be given headers builds this one from the password in the URL.
    elif scheme.lower() == b"basic":
        with suppress(ValueError):
            given = base64.b64decode(value).partition(b":")[2]
    return secrets.compare_digest(given, token.encode())


def names_loopback(host_header: str) -> bool:
    """Say whether a request's Host header names this machine's loopback.

    A web page can make its own domain resolve to 127.0.0.1. Its requests then arrive on loopback, but their
    Host header still holds that domain.
    """
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    return False


def is_from_owner(client: Address, server: Address) -> bool:
    """Say whether a TCP connection on loopback was opened by this user, or by root.

    `client` and `server` are the connection's two ends. Root is admitted because it could read a token
    anyway, and because root forwards ports under WSL. If the system does not name an owner, the answer is no.
    """
    with suppress(OSError):
        if sys.platform == "linux":
            return _user_of(client, server) in (os.geteuid(), 0)
        return _is_listed_by_lsof(client, server)
    return False


def _user_of(client: Address, server: Address) -> int | None:
    """Ask Linux who owns the client's socket. /proc/net/tcp would skip rows while other sockets change."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, host) for host, _ in (client, server))
    # The three parts are the structs inet_diag_sockid, inet_diag_req_v2 and nlmsghdr.
    identity = struct.pack("!HH16s16s4x8s", client[1], server[1], *hosts, _NO_COOKIE)
    request = struct.pack("BB2xI", family, socket.IPPROTO_TCP, _ALL_STATES) + identity
    header = struct.pack("IHH8x", _HEADER_BYTES + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(4096)
    (reply_type,) = struct.unpack_from("4xH", reply)
    if reply_type != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = struct.unpack_from("xB62xII", reply, _HEADER_BYTES)  # This is an inet_diag_msg.
    # A closed socket has no inode, and Linux reports it as root's. If the socket is gone altogether, Linux
    # may answer with a listening socket. Neither tells who opened the connection.
    return int(user) if inode and state != _LISTENING else None


def _is_listed_by_lsof(client: Address, server: Address) -> bool:
    """Say whether lsof lists the connection among this user's. That is the way to ask on macOS."""
    ends = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in (client, server)]
    argv = ["lsof", "-nP", "-Fn", "-a", f"-u{os.geteuid()}", f"-iTCP:{client[1]}"]
    listed = subprocess.run(argv, capture_output=True, text=True).stdout.split()
    return f"n{'->'.join(ends)}" in listed

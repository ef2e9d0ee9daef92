"""Who may use a server of ours: whoever has its token, or without one, the user who started it."""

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

# These are from sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE, _LISTENING = 0xFFFFFFFF, b"\xff" * 8, 10


def read_token(variable: str) -> str:
    """Return the token in an environment variable, which is empty if there is none."""
    token = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(f"{variable}: no header can carry it; use ASCII without spaces")
    return token


def has_token(authorization: bytes, token: str) -> bool:
    """Say whether an Authorization header holds the token, as a bearer token or as any user's password."""
    scheme, _, value = authorization.partition(b" ")
    given = value.strip() if scheme.lower() == b"bearer" else b""
    if scheme.lower() == b"basic":  # Clients that take no headers make this from the address.
        with suppress(ValueError):
            given = base64.b64decode(value).partition(b":")[2]
    return secrets.compare_digest(given, token.encode())


def names_loopback(host_header: str) -> bool:
    """Say whether a request was meant for this machine, since a web page can point its own name here."""
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    return False


def is_from_owner(client: Address, server: Address) -> bool:
    """Say whether a TCP connection on loopback was opened by this user, or by root.

    Root can read a token anyway, and forwards ports under WSL. If the system does not tell, the answer is no.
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
    identity = struct.pack("!HH16s16s4x8s", client[1], server[1], *hosts, _NO_COOKIE)
    request = struct.pack("BB2xI", family, socket.IPPROTO_TCP, _ALL_STATES) + identity
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST) + request)
        reply = kernel.recv(4096)
    if struct.unpack_from("4xH", reply)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, user, inode = struct.unpack_from("xB62xII", reply, 16)
    # A socket that was closed has no inode, and shows as root's. If it is gone, a listener may be found.
    return int(user) if inode and state != _LISTENING else None


def _is_listed_by_lsof(client: Address, server: Address) -> bool:
    ends = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in (client, server)]
    argv = ["lsof", "-nP", "-Fn", "-a", f"-u{os.geteuid()}", f"-iTCP:{client[1]}"]
    return f"n{'->'.join(ends)}" in subprocess.run(argv, capture_output=True, text=True).stdout.split()

"""Messages between a sandbox's owner and its init: plain values, with descriptors beside them."""

import array
import marshal
import socket
from collections.abc import Sequence
from typing import Any, TypedDict


class Cgroup(TypedDict):
    parent: str
    limits: dict[str, str]
    """A file that this kernel lacks is left out."""
    join: str


class LaunchPlan(TypedDict):
    """The first message, which describes the sandbox."""

    scratch: str
    layers: dict[str, list[str]]
    """Mount point -> the folders of its overlay, topmost first."""
    read_only: dict[str, str]
    devices: list[str]
    files: dict[str, str]
    workdir: str
    guarded: bool
    storage_mb: int
    in_memory: bool
    processes: int
    cgroups: list[Cgroup]
    seccomp: bytes
    firewall: list[str]


def send(channel: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    body = marshal.dumps(message)
    data = len(body).to_bytes(4) + body
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    if rest := data[channel.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]:
        channel.sendall(rest, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Raises EOFError once the other side has gone."""
    try:
        header, rights, _, _ = channel.recvmsg(4, socket.CMSG_SPACE(32), socket.MSG_CMSG_CLOEXEC)
        size, body = int.from_bytes(header), b""
        while len(body) < size and (part := channel.recv(size - len(body), socket.MSG_WAITALL)):
            body += part
    except ConnectionError:
        raise EOFError from None
    return marshal.loads(body), [fd for _, _, data in rights for fd in array.array("i", data)]

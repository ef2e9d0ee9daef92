"""The messages between a sandbox's owner, which is the shellcamp process, and the launcher's processes.

A message is a plain Python value, encoded with `marshal` and preceded by its length. It travels over a Unix
socket, which can also carry open file descriptors to the other process (the kernel calls that SCM_RIGHTS).

A sandbox's socket first carries a `LaunchPlan`. Each later request is `(number, operation, arguments)`. Each
reply is `(the request's number, None, value)`, or on failure `(the request's number, errno, text)`.
"""

import array
import marshal
import socket
from collections.abc import Sequence
from typing import Any, TypedDict

PLAN_NUMBER = 0
"""The number of the reply to the `LaunchPlan`, which says whether the sandbox has started."""
_LENGTH_BYTES = 4
_DESCRIPTOR_BYTES = 32
"""The room for the descriptors of one message, which is enough for eight."""


class Cgroup(TypedDict):
    """A cgroup to make for a sandbox. A cgroup is a folder, and its limits are files in that folder."""

    parent: str
    """The folder in which to make the cgroup."""
    limits: dict[str, str]
    """The text to write to each file. A file that this kernel lacks is left out."""
    join: str
    """The file to which a process writes in order to join the cgroup."""


class LaunchPlan(TypedDict):
    """The first message on a sandbox's socket, which describes the sandbox."""

    scratch: str
    """The host's folder in which the sandbox gets a folder for its files."""
    layers: dict[str, list[str]]
    """The folders of each overlay, topmost first, by mount point."""
    read_only: dict[str, str]
    """The host's files and folders to show read-only, by mount point."""
    devices: list[str]
    """The host's devices to show besides the usual ones."""
    files: dict[str, str]
    """The text of files that replace the image's, such as /etc/hosts."""
    workdir: str
    guarded: bool
    """Whether the verifier's folders are kept out of the agent's reach."""
    storage_mb: int
    in_memory: bool
    """Whether the files that the sandbox writes are held in memory, and not on disk."""
    processes: int
    """The limit to set as RLIMIT_NPROC where no cgroup limits the processes, or 0."""
    cgroups: list[Cgroup]
    seccomp: bytes
    """The compiled seccomp filter."""
    firewall: list[str]
    """The routing rules, as `firewall.install` takes them."""


def send(channel: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    """Send a message, and give the other process copies of the descriptors `fds`."""
    body = marshal.dumps(message)
    data = len(body).to_bytes(_LENGTH_BYTES) + body
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sent = channel.sendmsg([data], rights, socket.MSG_NOSIGNAL)
    if sent < len(data):
        channel.sendall(data[sent:], socket.MSG_NOSIGNAL)


def send_start_error(channel: socket.socket, error: OSError) -> None:
    """Reply to the `LaunchPlan` that the sandbox could not be started."""
    send(channel, (PLAN_NUMBER, error.errno or 0, str(error)))


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Wait for a message, and return it with its descriptors. Raise EOFError once the other side has gone."""
    try:
        header, rights, _, _ = channel.recvmsg(
            _LENGTH_BYTES, socket.CMSG_SPACE(_DESCRIPTOR_BYTES), socket.MSG_CMSG_CLOEXEC
        )
        size = int.from_bytes(header)
        body = b""
        while len(body) < size:
            part = channel.recv(size - len(body), socket.MSG_WAITALL)
            if not part:
                break
            body += part
    except ConnectionError:
        raise EOFError from None
    message = marshal.loads(body)  # This raises EOFError if the body is empty or cut short.
    fds: list[int] = []
    for _, _, packed_fds in rights:
        fds += array.array("i", packed_fds)
    return message, fds

"""User namespaces, and the users inside them."""

import os
import socket
from contextlib import suppress

from . import kernel, wire


def own_maps() -> dict[str, str]:
    """Maps that give a nested namespace every id of this one, under the same numbers."""
    maps = {}
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}") as file:
            maps[name] = "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, file))
    # pam_loginuid takes one full range for the host's own namespace, and then locks out sshd and cron.
    return {name: text.replace("0 0 4294967295", "0 0 1\n1 1 4294967294") for name, text in maps.items()}


class Nesting:
    """A child cannot write its own maps, so it waits for its parent to. Make this before the fork."""

    def __init__(self) -> None:
        self._parent, self._child = socket.socketpair()

    def enter(self, others: int = 0) -> None:
        self._parent.close()
        with self._child:
            kernel.unshare(kernel.NEWUSER | others)
            with open("/proc/self/ns/user", "rb", 0) as namespace:
                wire.send(self._child, None, [namespace.fileno()])
            if not self._child.recv(1):
                raise OSError("the user namespace got no ids")

    def admit(self, pid: int, maps: dict[str, str]) -> int | None:
        """The child's new namespace, or None if it ended first."""
        self._child.close()
        with self._parent, suppress(OSError, EOFError):
            namespace = wire.receive(self._parent)[1][0]
            for name, text in maps.items():
                kernel.write(f"/proc/{pid}/{name}", text)
            self._parent.send(b".")
            return namespace
        return None


def _table(path: str, width: int) -> list[list[str]]:
    with suppress(OSError):
        text = os.fsdecode(os.read(os.open(path, os.O_NONBLOCK), 1 << 20))  # The coming exec closes it.
        rows = [line.split(":") for line in text.splitlines()]
        return [row for row in rows if len(row) >= width and row[2].isdigit()]
    return []


def become(user: str) -> str:
    """`user` is a name or a number, perhaps with `:group`, as in Docker. Returns its home."""
    name, _, group = user.partition(":")
    name = "0" if name in ("", "root") else name
    entry = next((row for row in _table("/etc/passwd", 6) if name in (row[0], row[2])), None)
    if entry is None and not name.isdigit():
        raise OSError(f"no user {name!r} in /etc/passwd")
    name, _, uid, gid, _, home, *_ = entry or ["", "", name, "0", "", "/root" if name == "0" else "/"]
    groups = _table("/etc/group", 4)
    others = [] if group else [int(row[2]) for row in groups if name and name in row[3].split(",")]
    gid = next((row[2] for row in groups if row[0] == group), group or gid)
    with suppress(PermissionError):  # A namespace with one id has no groups to set.
        os.setgroups([int(gid), *others])
    os.setgid(int(gid))
    os.setuid(int(uid))
    return home

"""Make user namespaces, and become one of the users inside them.

A new user namespace has no users until its id maps are written, to /proc/PID/uid_map and gid_map. Each line
of a map is a range of ids: the first id inside, the first id outside, and their number.
"""

import os
import socket
from contextlib import suppress

from . import kernel, wire

IdMaps = dict[str, str]
"""The texts of the files `uid_map` and `gid_map`, by those names."""
FULL_RANGE = "0 0 4294967295"
"""The id map of the host's own user namespace."""
_FULL_RANGE_IN_TWO_PARTS = "0 0 1\n1 1 4294967294"
_MAX_TABLE_BYTES = 1 << 20


def identity_maps() -> IdMaps:
    """Return the maps that give a nested user namespace every id of this one, under the same numbers."""
    id_maps = {}
    for name in ("uid_map", "gid_map"):
        with open(f"/proc/self/{name}") as file:
            text = "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, file))
        # The full range is split in two. Otherwise the login module pam_loginuid would mistake this namespace
        # for the host's, and lock out sshd and cron.
        id_maps[name] = text.replace(FULL_RANGE, _FULL_RANGE_IN_TWO_PARTS)
    return id_maps


class NewUserNamespace:
    """The handshake by which a child process enters a new user namespace.

    The child has no right to write its own id maps, so it waits for its parent to do so. Make this object
    before the fork. Then the child calls `enter`, and the parent calls `write_maps`.
    """

    def __init__(self) -> None:
        self._parent_end, self._child_end = socket.socketpair()

    def enter(self, other_kinds: int = 0) -> None:
        """In the child, enter a new user namespace and new ones of `other_kinds`, and wait for the maps."""
        self._parent_end.close()
        with self._child_end:
            kernel.unshare(kernel.CLONE_NEWUSER | other_kinds)
            with open("/proc/self/ns/user", "rb", 0) as namespace:
                wire.send(self._child_end, None, [namespace.fileno()])
            if not self._child_end.recv(1):
                raise OSError("the user namespace got no ids")

    def write_maps(self, pid: int, id_maps: IdMaps) -> int | None:
        """In the parent, write the child's maps. Return a descriptor of its namespace, or None on failure."""
        self._child_end.close()
        with self._parent_end, suppress(OSError, EOFError):
            _, fds = wire.receive(self._parent_end)
            namespace_fd = fds[0]
            for name, text in id_maps.items():
                kernel.write_setting(f"/proc/{pid}/{name}", text)
            self._parent_end.send(b".")
            return namespace_fd
        return None


def become(user: str) -> str:
    """Change this process's user and groups, and return the user's home folder.

    As in Docker, `user` is a name or a number, perhaps followed by `:group`. An empty one means root.
    """
    wanted_user, _, wanted_group = user.partition(":")
    name, uid, gid, home = _find_account("0" if wanted_user in ("", "root") else wanted_user)
    groups = _read_table("/etc/group", min_columns=4)  # A row is name:password:gid:members.
    other_gids = []
    if name and not wanted_group:
        other_gids = [int(row[2]) for row in groups if name in row[3].split(",")]
    named_gids = [row[2] for row in groups if row[0] == wanted_group]
    if named_gids:
        gid = named_gids[0]
    elif wanted_group:
        gid = wanted_group
    # The user changes last, since only root may change the groups.
    with suppress(PermissionError):  # A namespace with one id has no groups to set.
        os.setgroups([int(gid), *other_gids])
    os.setgid(int(gid))
    os.setuid(int(uid))
    return home


def _find_account(name_or_uid: str) -> tuple[str, str, str, str]:
    """Return a user's name, uid, gid and home folder. A uid need not be listed in /etc/passwd."""
    for name, _, uid, gid, _, home, *_ in _read_table("/etc/passwd", min_columns=6):
        if name_or_uid in (name, uid):
            return name, uid, gid, home
    if not name_or_uid.isdigit():
        raise OSError(f"no user {name_or_uid!r} in /etc/passwd")
    return "", name_or_uid, "0", "/root" if name_or_uid == "0" else "/"


def _read_table(path: str, min_columns: int) -> list[list[str]]:
    """Read the well-formed rows of the sandbox's /etc/passwd or /etc/group.

    The modules `pwd` and `grp` would load libraries from the image. The agent may have replaced the file,
    so the read neither blocks nor goes on without end.
    """
    with suppress(OSError):
        fd = os.open(path, os.O_NONBLOCK)  # The coming exec closes it.
        text = os.fsdecode(os.read(fd, min(os.fstat(fd).st_size, _MAX_TABLE_BYTES)))
        rows = [line.split(":") for line in text.splitlines()]
        return [row for row in rows if len(row) >= min_columns and row[2].isdigit()]
    return []

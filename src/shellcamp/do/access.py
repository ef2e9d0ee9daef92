"""Decide who owns each new entry and who may use it.

The list of changes shows modes, but no owners and no access control lists (ACLs). So the model must not
choose those. A new entry takes them from the sandbox only if they are those of an entry of the user's that
goes away, as after a move. Otherwise a changed file keeps its own, and any other entry inherits its folder's.

A `location` here is a path from `Tree.location`. A link at its end is never followed.
"""

import logging
import os
import stat
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from shellcamp.do.changes import FolderChange
from shellcamp.do.tree import Stamp, Tree

logger = logging.getLogger(__name__)
_ACL = "system.posix_acl_access"
_DEFAULT_ACL = "system.posix_acl_default"
_CAPABILITIES = "security.capability"


class Access(NamedTuple):
    """All that decides, besides its permissions, who may use an entry and the entries that are made in it."""

    owner: int
    group: int
    passes_group_on: bool = False
    """Whether the entry is a folder with the set-group-id bit."""
    acl: bytes | None = None
    default_acl: bytes | None = None

    @classmethod
    def at(cls, location: str) -> "Access":
        """Read an entry's access."""
        status = os.lstat(location)
        passes_group_on = stat.S_ISDIR(status.st_mode) and bool(status.st_mode & stat.S_ISGID)
        acls = _attribute(location, _ACL), _attribute(location, _DEFAULT_ACL)
        return cls(status.st_uid, status.st_gid, passes_group_on, *acls)

    def give_to(self, location: str) -> None:
        """Give an entry this access. An owner or a group that the user may not set is left as it is."""
        with suppress(OSError):
            os.lchown(location, -1, self.group)
            os.lchown(location, self.owner, -1)
        for name, value in ((_ACL, self.acl), (_DEFAULT_ACL, self.default_acl)):
            if value:
                os.setxattr(location, name, value, follow_symlinks=False)
            elif _attribute(location, name):
                os.removexattr(location, name, follow_symlinks=False)
        mode = os.lstat(location).st_mode
        if stat.S_ISDIR(mode) and bool(mode & stat.S_ISGID) != self.passes_group_on:
            os.chmod(location, stat.S_IMODE(mode) ^ stat.S_ISGID)


def inherit_like(real: str, stand_in: str) -> None:
    """Make the folder `stand_in` pass on to new entries the group and the ACL that the folder `real` does."""
    Access.at(real)._replace(owner=os.geteuid(), acl=None).give_to(stand_in)


class AccessKeeper:
    """Gives the new versions of `changes` their owner, group, extended attributes and permissions."""

    def __init__(self, folder: Tree, view: Tree, changes: Sequence[FolderChange]) -> None:
        self._folder = folder
        self._view = view
        self._plain = Access(os.geteuid(), os.getegid())
        """The access of an entry that the model makes in an ordinary folder."""
        self._displaced: dict[Access, set[int]] = defaultdict(set)
        """The times of modification of the entries that are deleted or replaced, by their access."""
        for change in changes:
            if change.before and not change.keeps_folder:
                # If the entry has gone meanwhile, the next check for conflicts says so.
                with suppress(FileNotFoundError, NotADirectoryError), folder.location(change.path) as old:
                    self._displaced[Access.at(old)].add(os.lstat(old).st_mtime_ns)

    def keep(self, change: FolderChange, after: Stamp, new: str) -> int:
        """Set up the new version, whose location is `new`, and return the permissions that it has got."""
        with self._view.location(change.path) as source:
            wanted = Access.at(source)
            is_kept = self._is_moved(wanted, os.lstat(source).st_mtime_ns)
            if change.before and change.before.is_file and after.is_file:
                with (
                    suppress(FileNotFoundError, NotADirectoryError),
                    self._folder.location(change.path) as old,
                ):
                    _copy_attributes(old, new)
                    if not is_kept:
                        wanted, is_kept = Access.at(old), True
            _copy_attributes(source, new, prefix="user.")  # These give no rights.
        if is_kept:
            wanted.give_to(new)
        if after.is_link:
            return after.permissions
        set_permissions(new, after.permissions)
        got, permissions = Access.at(new), after.permissions
        if wanted.acl and not is_kept and got.acl != wanted.acl:  # That ACL may have shut anyone out.
            permissions &= ~(stat.S_IRWXG | stat.S_IRWXO)
        elif got.group != wanted.group and wanted != self._plain:
            common = permissions >> 3 & permissions & stat.S_IRWXO  # The group and all others had these.
            permissions = permissions & ~(stat.S_IRWXG | stat.S_IRWXO) | common << 3 | common
        if permissions != after.permissions:
            logger.warning("%r cannot keep its group or ACL, so it gets mode %03o", change.path, permissions)
            set_permissions(new, permissions)
        return permissions

    def _is_moved(self, access: Access, modified_ns: int) -> bool:
        """Tell whether an entry has its access from one that goes away. Plain access alone shows nothing."""
        times = self._displaced.get(access, set())
        return modified_ns in times if access == self._plain else bool(times)


def set_permissions(location: str, permissions: int) -> None:
    """Set the permissions of a file or a folder, and leave a folder's set-group-id bit as it is."""
    mode = stat.S_IMODE(os.lstat(location).st_mode)
    if mode != mode & stat.S_ISGID | permissions:
        os.chmod(location, mode & stat.S_ISGID | permissions)


def _attribute(location: str, name: str) -> bytes | None:
    """Return an extended attribute, or None if the entry has none of that name that can be read."""
    with suppress(OSError):
        return os.getxattr(location, name, follow_symlinks=False)
    return None


def _copy_attributes(source: str, target: str, prefix: str = "") -> None:
    """Copy the extended attributes whose names start with `prefix`, as far as that is allowed."""
    with suppress(OSError):
        for name in os.listxattr(source, follow_symlinks=False):
            # Like a set-id bit, capabilities would give the model's code rights. `Access` has the ACL.
            if name.startswith(prefix) and name not in (_CAPABILITIES, _ACL):
                with suppress(OSError):
                    value = os.getxattr(source, name, follow_symlinks=False)
                    os.setxattr(target, name, value, follow_symlinks=False)

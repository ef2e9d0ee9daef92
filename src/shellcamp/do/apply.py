"""Make the model's changes in the user's folder: all of them, or none.

First all new content is copied into `new/` in a hidden folder, the *stage*, which changes no file of the
user's. Then each entry is renamed into place, and what it displaces goes to `old/` in the stage. An error
undoes the renames, which makes no new file or folder and so works on a full disk. Ctrl-C waits until the
renames are done. The stage is removed last. So even after `kill -9` no file is half written, and both the old
and the new version of each are in the folder or in its stage.
"""

import errno
import logging
import os
import secrets
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from shellcamp.core.errors import ShellcampError
from shellcamp.do.access import AccessKeeper, inherit_like, set_permissions
from shellcamp.do.changes import FolderChange, Snapshot
from shellcamp.do.tree import Stamp, Tree, is_unchanged, join, parent_of

logger = logging.getLogger(__name__)
STAGE_PREFIX = ".shellcamp-applying-"
"""The start of a stage's name."""
_DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_NAMED_PATHS = 10
_CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 512


class ChangedMeanwhile(ShellcampError):
    """Entries that the model has changed were also changed by someone else."""

    def __init__(self, paths: Sequence[str]) -> None:
        named = ", ".join(map(repr, paths[:_MAX_NAMED_PATHS]))
        if len(paths) > _MAX_NAMED_PATHS:
            named += f" and {len(paths) - _MAX_NAMED_PATHS} more"
        super().__init__(f"{named} changed in the folder meanwhile, so nothing was applied; ask again")


class ChangeApplier:
    """Applies `changes`, which list each folder before its entries, from the sandbox's `view` to `folder`."""

    def __init__(self, folder: Tree, snapshot: Snapshot, view: Tree, changes: Sequence[FolderChange]) -> None:
        self._folder = folder
        self._snapshot = snapshot
        self._view = view
        self._changes = changes
        self._stage = STAGE_PREFIX + secrets.token_hex(4)
        self._keeps_stage = False
        """Whether the stage holds the only copy of some file of the user's."""
        self._folder_permissions: dict[str, int] = {}
        """The permissions that each new folder gets at the end, by its path."""
        self.is_applied = False
        """Whether all changes have been made. A Ctrl-C that had to wait for that is raised all the same."""

    def apply(self) -> None:
        """Make all changes, or raise an error and make none."""
        try:
            self._refuse_conflicts(self._changes)
            first_names = self._first_names()
            self._refuse_if_too_large(set(first_names.values()))
            try:
                self._fill_stage(first_names)
                self._refuse_conflicts(self._changes)  # Filling the stage may have taken long.
                with _signals_deferred():
                    self._publish()
            finally:
                if not self._keeps_stage:
                    with _signals_deferred():
                        self._remove_stage()
        except OSError as error:
            outcome = "none was made"
            if self._keeps_stage:
                outcome = f"some could not be undone, and any displaced file is in {self._stage}/old"
            raise ShellcampError(f"the changes could not be applied ({error}); {outcome}") from error

    # Checks.

    def _refuse_conflicts(self, changes: Sequence[FolderChange]) -> None:
        if paths := [change.path for change in changes if not self._is_as_in_snapshot(change)]:
            raise ChangedMeanwhile(paths)

    def _is_as_in_snapshot(self, change: FolderChange) -> bool:
        """Tell whether an entry is unchanged. A folder that is to go must also have no new entries."""
        before = change.before
        if not is_unchanged(before, self._folder.stamp(change.path)):
            return False
        if before and before.is_folder and not change.keeps_folder:
            return self._folder.entries(change.path).keys() <= self._snapshot.get(change.path, {}).keys()
        return True

    def _refuse_if_too_large(self, files: set[str]) -> None:
        needed = 0
        for status in map(self._status_in_view, files):
            needed += min(status.st_size, status.st_blocks * _BLOCK_BYTES)  # Holes take no room.
        disk = os.fstatvfs(self._folder.fd)
        if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:
            raise ShellcampError(f"the disk has no room for {needed:,} new bytes, so nothing was applied")

    # Filling the stage.

    def _first_names(self) -> dict[str, str]:
        """Map the path of each new file to the first of the paths that are hard links to the same file."""
        first_names: dict[str, str] = {}
        by_identity: dict[tuple[int, Stamp], str] = {}
        for change in self._changes:
            if change.after and change.after.is_file:
                identity = (self._status_in_view(change.path).st_dev, change.after)
                first_names[change.path] = by_identity.setdefault(identity, change.path)
        return first_names

    def _status_in_view(self, path: str) -> os.stat_result:
        with self._view.location(path) as location:
            return os.lstat(location)

    def _fill_stage(self, first_names: dict[str, str]) -> None:
        """Make the stage, and copy each entry's new version into it."""
        for folder in (self._stage, f"{self._stage}/new", f"{self._stage}/old"):
            with self._folder.place(folder) as (fd, name):
                os.mkdir(name, stat.S_IRWXU, dir_fd=fd)
        keeper = AccessKeeper(self._folder, self._view, self._changes)
        ready = {""}  # These folders of `new/` pass on the right group and ACL.
        for change in self._changes:
            path, after = change.path, change.after
            if not after or change.keeps_folder:
                continue
            if (parent := parent_of(path)) not in ready:
                self._make_stand_in(parent)
            ready.update((parent, path))
            first_name = first_names.get(path, path)
            if first_name == path or not self._link(self._new(first_name), self._new(path)):
                self._prepare(change, after, keeper)

    def _make_stand_in(self, folder: str) -> None:
        """Make the folder in `new/` that takes the new entries for one of the user's folders."""
        with (
            self._folder.folder(self._new(folder), make=True),
            self._folder.location(self._new(folder)) as stand_in,
            # If the folder has gone meanwhile, the next check for conflicts or the rename says so.
            suppress(FileNotFoundError, NotADirectoryError),
            self._folder.location(folder) as real,
        ):
            inherit_like(real, stand_in)

    def _prepare(self, change: FolderChange, after: Stamp, keeper: AccessKeeper) -> None:
        """Copy an entry's new version into the stage."""
        with self._folder.location(self._new(change.path)) as new:
            if after.is_folder:  # It gets its own mode last, since that may forbid writing.
                os.mkdir(new, after.permissions | stat.S_IRWXU)
                permissions = self._folder_permissions[change.path] = keeper.keep(change, after, new)
                set_permissions(new, permissions | stat.S_IRWXU)
            elif after.is_link:
                os.symlink(self._view.link_target(change.path), new)
                keeper.keep(change, after, new)
            else:
                with open(new, "xb") as file, self._view.open(change.path) as source:
                    _copy_with_holes(source.fileno(), file, after.size)
                    keeper.keep(change, after, new)
                    os.utime(file.fileno(), ns=(after.modified_ns, after.modified_ns))
                    os.fsync(file.fileno())

    def _new(self, path: str) -> str:
        return f"{self._stage}/new/{path}"

    def _old(self, path: str) -> str:
        return f"{self._stage}/old/{path}"

    # Moving entries into place.

    def _publish(self) -> None:
        """Move the new entries in and the old ones out. After an error, move them all back."""
        self._keeps_stage = True
        undo = ExitStack()
        try:
            self._make_changes(undo)
        except BaseException:
            undo.close()  # If this fails too, the stage is kept.
            self._keeps_stage = False
            raise
        self._keeps_stage = False
        self.is_applied = True

    def _make_changes(self, undo: ExitStack) -> None:
        """Make each change, and register with `undo` how to take it back."""
        for change in self._changes:
            if change.keeps_folder and change.before and change.after:  # It may have to take new entries.
                self._set_permissions(change.path, change.before.permissions | change.after.permissions, undo)
        # Deletions come last, so that a file that was moved is at one of its two places at any time.
        for group in sorted(_groups(self._changes), key=lambda group: group[0].after is None):
            self._refuse_conflicts(group)  # This narrows the time for an unseen change to an instant.
            self._swap(group[0], undo)
        for change in reversed(self._changes):
            if change.after and change.after.is_folder:
                permissions = self._folder_permissions.get(change.path, change.after.permissions)
                self._set_permissions(change.path, permissions, undo)
        for folder in {parent_of(change.path) for change in self._changes if change.after}:
            with self._folder.folder(folder) as fd:
                os.fsync(fd)

    def _swap(self, change: FolderChange, undo: ExitStack) -> None:
        """Put an entry's new version in the place of its old one. A folder moves with all that it holds."""
        path, before, after = change.path, change.before, change.after
        new, old = self._new(path), self._old(path)
        # With a second name for the old file, one rename replaces it, and the path never lacks a file.
        if before and after and not (before.is_folder or after.is_folder) and self._link(path, old):
            self._rename(new, path)
            undo.callback(self._rename, old, path)
            return
        if before:
            self._rename(path, old)
            undo.callback(self._rename, old, path)
        if after:
            # A link, unlike a rename, fails if someone has made a file of that name in the last instant.
            if not after.is_folder and self._link(new, path):
                undo.callback(self._unlink, path)
            else:
                self._rename(new, path)
                undo.callback(self._rename, path, new)

    def _rename(self, source: str, target: str) -> None:
        with self._places(source, target) as ((source_fd, source_name), (target_fd, target_name)):
            os.rename(source_name, target_name, src_dir_fd=source_fd, dst_dir_fd=target_fd)

    def _link(self, source: str, target: str) -> bool:
        """Give a file a second name. Return False if the file system, or the file's owner, allows none."""
        with self._places(source, target) as ((source_fd, source_name), (target_fd, target_name)):
            try:
                os.link(
                    source_name,
                    target_name,
                    src_dir_fd=source_fd,
                    dst_dir_fd=target_fd,
                    follow_symlinks=False,
                )
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EMLINK):
                    raise
                return False
        return True

    def _unlink(self, path: str) -> None:
        with self._folder.place(path) as (fd, name):
            os.unlink(name, dir_fd=fd)

    @contextmanager
    def _places(self, source: str, target: str) -> Iterator[tuple[tuple[int, str], tuple[int, str]]]:
        """Open the folders of two entries. Only in the stage's `old/` is a missing folder made."""
        is_in_old = target.startswith(self._old(""))
        with self._folder.place(source) as first, self._folder.place(target, make=is_in_old) as second:
            yield first, second

    def _set_permissions(self, folder: str, permissions: int, undo: ExitStack | None = None) -> None:
        """Set a folder's permissions, and leave its set-group-id bit as it is."""
        with self._folder.folder(folder) as fd:
            mode = stat.S_IMODE(os.fstat(fd).st_mode)
            os.fchmod(fd, mode & ~0o1777 | permissions)
        if undo:
            undo.callback(self._set_permissions, folder, mode & 0o1777)

    def _remove_stage(self) -> None:
        """Remove the stage, and with it the old versions. What cannot be removed is left, with a warning."""
        try:
            pending = [self._stage] if self._folder.stamp(self._stage) else []
            folders = []
            while pending:
                folders.append(folder := pending.pop())
                with suppress(PermissionError):  # A folder that was deleted may be read-only.
                    self._set_permissions(folder, stat.S_IRWXU)
                for name, stamp in self._folder.entries(folder).items():
                    if stamp.is_folder:
                        pending.append(join(folder, name))
                    else:
                        self._unlink(join(folder, name))
            for folder in reversed(folders):
                with self._folder.place(folder) as (fd, name):
                    os.rmdir(name, dir_fd=fd)
        except OSError as error:
            logger.warning("%s is no longer needed, but could not be removed (%s)", self._stage, error)


def _groups(changes: Sequence[FolderChange]) -> list[list[FolderChange]]:
    """Group the changes that one swap makes: an entry's own, and then those of all that lies below it."""
    groups: list[list[FolderChange]] = []
    for change in changes:
        if groups and change.path.startswith(f"{groups[-1][0].path}/"):
            groups[-1].append(change)
        elif not change.keeps_folder:
            groups.append([change])
    return groups


def _copy_with_holes(source_fd: int, target: IO[bytes], size: int) -> None:
    """Copy a file of `size` bytes, and skip its holes, so that a sparse file stays sparse."""
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(source_fd, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:  # This one says that only a hole is left.
                raise
            break
        length = min(os.lseek(source_fd, offset, os.SEEK_HOLE) - offset, _CHUNK_BYTES)
        target.seek(offset)
        offset += target.write(os.pread(source_fd, length, offset))
    target.truncate(size)
    target.flush()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C, SIGTERM and SIGHUP during the block, and deliver the first of them after it."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _DEFERRED_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

"""Make the model's changes in the user's folder: all of them, or none.

First all new content is copied into `new/` in a hidden folder, the *stage*, which changes no file of the
user's. Then each entry is renamed into place, and what it displaces goes to `old/` in the stage. An error
undoes the renames, and Ctrl-C waits until they are done. The stage is removed last. So even after `kill -9`
no file is half written, and both the old and the new version of each are in the folder or in its stage.
"""

import errno
import logging
import os
import secrets
import shutil
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from shellcamp.core.errors import ShellcampError
from shellcamp.do.changes import FolderChange, Snapshot
from shellcamp.do.tree import Stamp, Tree, is_unchanged, join, parent_of

logger = logging.getLogger(__name__)
STAGE_PREFIX = ".shellcamp-applying-"
"""The start of a stage's name."""
_DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_NAMED_PATHS = 10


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

    def apply(self) -> None:
        """Make all changes, or raise an error and make none."""
        try:
            self._refuse_conflicts(self._changes)
            self._refuse_if_too_large()
            try:
                os.mkdir(self._stage, 0o700, dir_fd=self._folder.fd)
                for change in self._changes:
                    self._prepare(change)
                self._refuse_conflicts(self._changes)  # Filling the stage may have taken long.
                with _signals_deferred():
                    self._publish()
            finally:
                if not self._keeps_stage:
                    with _signals_deferred():
                        self._remove_stage()
        except OSError as error:
            outcome = f"your earlier files are in {self._stage}/old" if self._keeps_stage else "none was made"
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

    def _refuse_if_too_large(self) -> None:
        needed = sum(change.after.size for change in self._changes if change.after)
        disk = os.fstatvfs(self._folder.fd)
        if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:
            raise ShellcampError(f"the disk has no room for {needed:,} new bytes, so nothing was applied")

    # Filling the stage.

    def _prepare(self, change: FolderChange) -> None:
        """Copy an entry's new version into the stage."""
        after = change.after
        if not after or change.keeps_folder:
            return
        with self._folder.place(self._new(change.path), make=True) as (fd, name):
            if after.is_folder:  # It gets its own mode last, since that may forbid writing.
                os.mkdir(name, after.permissions | stat.S_IRWXU, dir_fd=fd)
            elif after.is_link:
                os.symlink(self._view.link_target(change.path), name, dir_fd=fd)
            else:
                new_fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=fd)
                self._copy_file(change, after, new_fd)

    def _copy_file(self, change: FolderChange, after: Stamp, new_fd: int) -> None:
        """Write a file's new version to `new_fd`, sync it and close it."""
        with open(new_fd, "wb") as new, self._view.open(change.path) as source:
            shutil.copyfileobj(source, new)
            new.flush()
            if change.before and change.before.is_file:
                # If the old file has gone meanwhile, the next check for conflicts says so.
                with suppress(OSError), self._folder.open(change.path) as old:
                    _copy_owner_and_attributes(old.fileno(), new_fd)
            os.fchmod(new_fd, after.permissions)
            os.utime(new_fd, ns=(after.modified_ns, after.modified_ns))
            os.fsync(new_fd)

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
                self._set_permissions(change.path, change.after.permissions, undo)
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
            if after.is_folder or not self._link(new, path):
                self._rename(new, path)
            undo.callback(self._rename, path, f"{self._stage}/undone/{path}")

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
        """Open the folders of two entries. Only in the stage is a missing folder made."""
        is_in_stage = target.startswith(f"{self._stage}/")
        with self._folder.place(source) as first, self._folder.place(target, make=is_in_stage) as second:
            yield first, second

    def _set_permissions(self, folder: str, permissions: int, undo: ExitStack | None = None) -> None:
        """Set a folder's permissions, and leave its set-group-id and sticky bits as they are."""
        with self._folder.folder(folder) as fd:
            mode = stat.S_IMODE(os.fstat(fd).st_mode)
            os.fchmod(fd, mode & ~0o777 | permissions)
        if undo:
            undo.callback(self._set_permissions, folder, mode & 0o777)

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


def _copy_owner_and_attributes(old_fd: int, new_fd: int) -> None:
    """Give a file's new version the old one's owner and extended attributes, as far as that is allowed."""
    status = os.fstat(old_fd)
    with suppress(OSError):
        os.fchown(new_fd, -1, status.st_gid)
        os.fchown(new_fd, status.st_uid, -1)
    for name in os.listxattr(old_fd):
        if name != "security.capability":  # Like a set-id bit, it would give the model's code rights.
            with suppress(OSError):
                os.setxattr(new_fd, name, os.getxattr(old_fd, name))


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

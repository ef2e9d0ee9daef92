"""Find what the model has changed, by comparing the sandbox's view of the folder with the folder itself.

The view is an overlay: the folder, with a layer on top that takes all writes. The sandbox lists the paths in
that layer, so only those files are read, however large the folder is. The user may go on working in the
folder meanwhile. A *snapshot*, taken before the model starts, tells the user's changes from the model's.
"""

import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from shellcamp.core.errors import InputError
from shellcamp.do.tree import Stamp, Tree, is_unchanged, join

MAX_ENTRIES = 1_000_000
"""The most files, links and folders that a snapshot takes. Each costs about 300 bytes of memory."""
_CHUNK_BYTES = 1 << 20

Snapshot = dict[str, dict[str, Stamp]]
"""The stamp of each entry, by the path of its folder and then by its name."""


@dataclass(frozen=True)
class FolderChange:
    """The change of one file, link or folder."""

    path: str
    before: Stamp | None
    """The entry in the snapshot, or None if there was none."""
    after: Stamp | None
    """The entry in the sandbox, or None if the model removed it."""
    only_mode: bool = False
    """Whether nothing but the permissions differ."""

    @property
    def change(self) -> Literal["added", "deleted", "modified"]:
        """The word for what happened to the entry."""
        if not self.before:
            return "added"
        return "modified" if self.after else "deleted"

    @property
    def makes_special_file(self) -> bool:
        """Whether the new entry is a named pipe, a socket or a device, which is never applied."""
        after = self.after
        return after is not None and not (after.is_file or after.is_folder or after.is_link)

    @property
    def keeps_folder(self) -> bool:
        """Whether the entry is a folder both before and after."""
        return self.only_mode and self.before is not None and self.before.is_folder


def take_snapshot(tree: Tree) -> Snapshot:
    """Stamp all that lies in a folder. No file is read."""
    snapshot: Snapshot = {}
    pending, count = [""], 0
    while pending:
        folder = pending.pop()
        # A change inside a folder that cannot be listed has no stamp to match, and so is never applied.
        with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            snapshot[folder] = entries = tree.entries(folder)
            pending += [join(folder, name) for name, stamp in entries.items() if stamp.is_folder]
            count += len(entries)
        if count > MAX_ENTRIES:
            raise InputError(f"the folder holds over {MAX_ENTRIES:,} files; give --in a smaller one")
    return snapshot


class FolderComparison:
    """Compares the sandbox's `view` with the user's `folder`. `touched` holds the paths in the layer."""

    def __init__(self, folder: Tree, snapshot: Snapshot, view: Tree, touched: Collection[str]) -> None:
        self._folder = folder
        self._snapshot = snapshot
        self._view = view
        self._touched = touched

    def changes(self) -> list[FolderChange]:
        """List the changes, with each folder before its entries."""
        found = []
        pending = [("", True)]
        while pending:
            folder, is_in_view = pending.pop()
            in_view = self._view.entries(folder) if is_in_view else {}
            for path, before, after in self._candidates(folder, in_view):
                if change := self._compare(path, before, after):
                    found.append(change)
                is_folder_after = after is not None and after.is_folder
                if is_folder_after or path in self._snapshot:
                    pending.append((path, is_folder_after))
        return sorted(found, key=lambda change: change.path.split("/"))

    def _candidates(
        self, folder: str, in_view: dict[str, Stamp]
    ) -> Iterator[tuple[str, Stamp | None, Stamp | None]]:
        """Yield each entry of a folder that the model may have changed, with its stamps before and after."""
        in_snapshot = self._snapshot.get(folder, {})
        for name in in_snapshot.keys() | in_view.keys():
            path, before, after = join(folder, name), in_snapshot.get(name), in_view.get(name)
            # An entry that is not in the layer may differ for two reasons. Either the user has changed it, or
            # the model has renamed a folder above it, which some kernels record without copying anything.
            is_from_below = after is not None and path not in self._touched
            if is_from_below and (after == before or not is_unchanged(before, self._folder.stamp(path))):
                continue
            yield path, before, after

    def _compare(self, path: str, before: Stamp | None, after: Stamp | None) -> FolderChange | None:
        """Return an entry's change, or None if the folder already is as the sandbox has it."""
        now = self._folder.stamp(path)
        if now is None and after is None:
            return None
        if now is None or after is None or not self._has_same_content(path, now, after):
            return FolderChange(path, before, after)
        # A folder is in the layer as soon as any of its entries is, with the mode that it had then.
        if after.permissions == (before if before and after.is_folder else now).permissions:
            return None
        return FolderChange(path, before, after, only_mode=is_unchanged(before, now))

    def _has_same_content(self, path: str, now: Stamp, after: Stamp) -> bool:
        if stat.S_IFMT(now.mode) != stat.S_IFMT(after.mode) or now.size != after.size:
            return False
        if now.is_link:
            return self._folder.link_target(path) == self._view.link_target(path)
        if now.is_file:
            with self._folder.open(path) as old, self._view.open(path) as new:
                while chunk := old.read(_CHUNK_BYTES):
                    if chunk != new.read(_CHUNK_BYTES):
                        return False
        return True

"""Describe the model's changes for the person who has to agree to them."""

import difflib
import io
from collections.abc import Iterator, Sequence

from shellcamp.do.changes import FolderChange
from shellcamp.do.tree import Stamp, Tree

_MAX_DIFFED_FILES = 100
_MAX_DIFFED_BYTES = 256 << 10
_MAX_LINES_OF_A_DIFF = 400


def summary_lines(changes: Sequence[FolderChange], view: Tree) -> Iterator[str]:
    """Name every change on a line of its own. The entries of a deleted folder are only counted."""
    index = 0
    while index < len(changes):
        change = changes[index]
        index += 1
        details = _details(change, view)
        first_inside = index
        while index < len(changes) and _is_deleted_inside(changes[index], change):
            index += 1
        if count := index - first_inside:
            details.append(f"with the {count:,} entries in it" if count > 1 else "with the entry in it")
        entry = change.after or change.before
        slash = "/" if entry and entry.is_folder else ""
        yield f"{change.change:<9}{change.path}{slash}" + (f"  ({', '.join(details)})" if details else "")


def _is_deleted_inside(change: FolderChange, folder: FolderChange) -> bool:
    return not folder.after and change.path.startswith(f"{folder.path}/")


def _details(change: FolderChange, view: Tree) -> list[str]:
    """Say what a diff does not show: another type of entry, a link's target, and the permissions."""
    before, after = change.before, change.after
    if not after:
        return []
    details = []
    if before and _type_of(before) != _type_of(after):
        details.append(f"was a {_type_of(before)}")
        before = None
    if after.is_link:
        details.append(f"a link to {view.link_target(change.path)}")
    elif before and before.permissions != after.permissions:
        details.append(f"mode {before.permissions:03o} -> {after.permissions:03o}")
    elif not before and after.permissions != (0o755 if after.is_folder else 0o644):
        details.append(f"mode {after.permissions:03o}")
    return details


def _type_of(stamp: Stamp) -> str:
    if stamp.is_folder:
        return "folder"
    return "link" if stamp.is_link else "file"


def diff_lines(changes: Sequence[FolderChange], folder: Tree, view: Tree) -> Iterator[str]:
    """Yield a unified diff of each file that gets new content. Whatever is left out is said to be."""
    written = [change for change in changes if change.after and change.after.is_file and not change.only_mode]
    for change in written[:_MAX_DIFFED_FILES]:
        yield from _diff_of_file(change.path, folder, view)
    if len(written) > _MAX_DIFFED_FILES:
        yield f"[the content of {len(written) - _MAX_DIFFED_FILES:,} more files is not shown]"


def _diff_of_file(path: str, folder: Tree, view: Tree) -> Iterator[str]:
    old, new = _text_lines(folder, path), _text_lines(view, path)
    yield f"--- a/{path}" if folder.stamp(path) else "--- /dev/null"
    yield f"+++ b/{path}"
    if old is None or new is None:
        sizes = [stamp.size if (stamp := tree.stamp(path)) else 0 for tree in (folder, view)]
        yield f"[not shown, as it is binary or large: {sizes[0]:,} -> {sizes[1]:,} bytes]"
        return
    lines = list(difflib.unified_diff(old, new))[2:]  # The first two lines would name the files.
    for line in lines[:_MAX_LINES_OF_A_DIFF]:
        yield _made_visible(line.removesuffix("\n"))
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"
    if len(lines) > _MAX_LINES_OF_A_DIFF:
        yield f"[{len(lines) - _MAX_LINES_OF_A_DIFF:,} more lines are not shown]"


def _made_visible(line: str) -> str:
    r"""Mark what would not be seen in a line of a diff, as in `<\t>`: trailing spaces and the unprintable."""
    sign, text = line[0], line[1:].rstrip(" ")
    marked = "".join(
        character if character.isprintable() else f"<{ascii(character)[1:-1]}>" for character in text
    )
    return sign + marked + r"<\x20>" * (len(line) - len(sign + text))


def _text_lines(tree: Tree, path: str) -> list[str] | None:
    """Read a file's lines with their ends. Return None if it is binary or large, and [] if it is no file."""
    stamp = tree.stamp(path)
    if not stamp or not stamp.is_file:
        return []
    with tree.open(path) as file:
        data = file.read(_MAX_DIFFED_BYTES + 1)
    if len(data) > _MAX_DIFFED_BYTES or b"\0" in data:
        return None
    return [line.decode(errors="surrogateescape") for line in io.BytesIO(data)]

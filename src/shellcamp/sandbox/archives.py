"""Pack and unpack tar archives, which is how files enter and leave every sandbox.

The `pack_` functions return an open, nameless file, which the caller closes. An archive that comes out of a
sandbox is untrusted, so it goes through `sanitize` before `unpack` writes it to the host's disk.
"""

import errno
import io
import os
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING

from pathspec import GitIgnoreSpec

from shellcamp.core.files import cache_folder, read_text, without_bom

if not TYPE_CHECKING and not hasattr(tarfile, "data_filter"):  # Debian 12's Python is older than the filters.
    from backports import tarfile

MAX_BYTES = 2 << 30
"""The size of the largest archive that may leave a sandbox."""
_IGNORE_FILE = ".harborignore"
"""In the task format of the framework Harbor, this file lists what not to upload, as a .gitignore does."""

_IgnoreFiles = Sequence[tuple[str, GitIgnoreSpec]]
"""The ignore files that apply to a folder, outermost first, each with its folder's path in the archive."""


def scratch_file() -> IO[bytes]:
    """Open a nameless file in the cache. The system's temporary folder often lies in memory."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


@contextmanager
def _write_archive(file: IO[bytes]) -> Iterator[tarfile.TarFile]:
    """Write an archive into `file`, and then rewind the file. If the writing fails, close the file."""
    try:
        with tarfile.TarFile(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            yield archive
        file.seek(0)
    except BaseException:
        file.close()
        raise


def pack_files(files: Mapping[str, tuple[bytes, int]], mtime: int = 0) -> IO[bytes]:
    """Pack files that are in memory. `files` maps each name to the file's content and its mode."""
    # A memfd is a file in memory that still has a descriptor, which another process can be given.
    file = os.fdopen(os.memfd_create("archive"), "w+b") if hasattr(os, "memfd_create") else scratch_file()
    with _write_archive(file) as archive:
        for name, (data, mode) in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mode = mode
            member.mtime = mtime
            archive.addfile(member, io.BytesIO(data))
    return file


def pack_bytes(name: str, data: bytes, mode: int) -> IO[bytes]:
    """Pack one file that is in memory."""
    return pack_files({name: (data, mode)})


def pack_file(path: Path) -> IO[bytes]:
    """Pack a file of the host, or what a link leads to, without reading it into memory."""
    file = scratch_file()
    with _write_archive(file) as archive, path.open("rb") as content:
        member = tarfile.TarInfo(path.name)
        member.size = os.fstat(content.fileno()).st_size
        member.mode = 0o644
        archive.addfile(member, content)
    return file


def pack_folders(folders: Iterable[Path], *, scripts: bool = False) -> IO[bytes]:
    """Pack the contents of folders, so that the files of a later folder replace those of an earlier one.

    Links stay links, so a task cannot pull in the host's files. `scripts` is for tests and solutions: it
    obeys .harborignore, makes every file readable for all users, and makes shell scripts runnable.
    """
    file = scratch_file()
    with _write_archive(file) as archive:
        for folder in folders:
            _add_folder(archive, str(folder), "", scripts=scripts)
    return file


def _add_folder(
    archive: tarfile.TarFile, folder: str, prefix: str, *, scripts: bool, ignore_files: _IgnoreFiles = ()
) -> None:
    """Add all that lies below `folder`, under names that start with `prefix`."""
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    if scripts and any(entry.name == _IGNORE_FILE for entry in entries):
        entries = [entry for entry in entries if entry.name != _IGNORE_FILE]
        patterns = GitIgnoreSpec.from_lines(read_text(Path(folder, _IGNORE_FILE)).splitlines())
        ignore_files = [*ignore_files, (prefix, patterns)]
    for entry in entries:
        status = entry.stat(follow_symlinks=False)
        member = tarfile.TarInfo(prefix + entry.name)
        member.mode = status.st_mode & 0o777
        member.mtime = int(status.st_mtime)
        is_folder = entry.is_dir(follow_symlinks=False)
        if _is_ignored(f"{member.name}/" if is_folder else member.name, ignore_files):
            continue
        if entry.is_symlink():
            member.type = tarfile.SYMTYPE
            member.linkname = os.readlink(entry)
            archive.addfile(member)
        elif is_folder:
            member.type = tarfile.DIRTYPE
            if scripts:
                member.mode |= 0o055  # Any user may enter the folder, whatever the host's umask.
            archive.addfile(member)
            _add_folder(archive, entry.path, f"{member.name}/", scripts=scripts, ignore_files=ignore_files)
        elif entry.is_file():
            with open(entry, "rb") as source:
                content: IO[bytes] = source
                member.size = status.st_size
                if scripts:
                    member.mode |= 0o044  # Any user may read the file, whatever the host's umask.
                if scripts and entry.name.lower().endswith(".sh"):
                    script = normalize_script(source.read())
                    content = io.BytesIO(script)
                    member.size = len(script)
                    member.mode = 0o755
                archive.addfile(member, content)


def _is_ignored(name: str, ignore_files: _IgnoreFiles) -> bool:
    """Tell whether a path is left out. As in Git, the innermost ignore file that matches it decides."""
    for prefix, patterns in reversed(ignore_files):
        ignored = patterns.check_file(name.removeprefix(prefix)).include
        if ignored is not None:
            return ignored
    return False


def normalize_script(script: bytes) -> bytes:
    """Undo an editor's byte order mark and line endings, with which a script would not run."""
    script = without_bom(script)
    if b"\n" not in script:
        return script.replace(b"\r", b"\n")
    first_line = script.split(b"\n", 1)[0]
    if first_line.endswith(b"\r"):
        return script.replace(b"\r\n", b"\n")
    return script  # Its first line ends in a bare LF, so any carriage returns are there on purpose.


def read_single_file(file: IO[bytes], max_bytes: int) -> bytes | None:
    """Return the content of an archive's first entry, or None if that is no regular file or is too large."""
    file.seek(0)
    with tarfile.TarFile(fileobj=file) as archive:
        member = archive.next()
        if member is None or not member.isreg() or member.size > max_bytes:
            return None
        content = archive.extractfile(member)
        return content.read() if content else None


def sanitize(file: IO[bytes], name: str, exclude: Sequence[str] = ()) -> tuple[IO[bytes], list[str]]:
    """Copy an archive that a sandbox gave, without its unsafe entries, and rename its top entry to `name`.

    Return the copy and the paths of the unsafe entries. An entry is unsafe if it is a special file, or if it
    could lead out of the top entry. The patterns in `exclude` work as in `tar --exclude`, so `build` also
    leaves out `src/build/a.o`.
    """
    file.seek(0)
    copy = scratch_file()
    unsafe = []
    links: set[PurePosixPath] = set()
    with tarfile.TarFile(fileobj=file) as source, tarfile.TarFile(fileobj=copy, mode="w") as target:
        for member in source:
            path = PurePosixPath(*PurePosixPath("/", member.name).parts[2:])  # It lies below the top entry.
            if _is_excluded(path, exclude):
                continue
            is_below_link = not links.isdisjoint(path.parents)
            if ".." in path.parts or is_below_link or not _is_safe(member, path):
                unsafe.append(str(path))
                continue
            renamed = tarfile.TarInfo(str(name / path))
            renamed.mode = member.mode & 0o777
            renamed.mtime = member.mtime
            renamed.uid, renamed.gid = member.uid, member.gid
            content = None
            if member.issym():
                links.add(path)
            if member.issym() or member.isdir():
                renamed.type = member.type
                renamed.linkname = member.linkname
            elif content := source.extractfile(member):  # A hard link becomes a copy.
                renamed.size = content.seek(0, os.SEEK_END)
                content.seek(0)
            if copy.tell() + renamed.size > MAX_BYTES:
                raise OSError(errno.EFBIG, "File too large")
            target.addfile(renamed, content)
    copy.seek(0)
    return copy, unsafe


def _is_excluded(path: PurePosixPath, patterns: Sequence[str]) -> bool:
    """Tell whether a pattern matches some run of the parts of `./path`, other than the `.` alone."""
    if not patterns:
        return False
    parts = (".", *path.parts)
    for end in range(2, len(parts) + 1):
        for start in range(end):
            name = "/".join(parts[start:end])
            if any(fnmatchcase(name, pattern.rstrip("/")) for pattern in patterns):
                return True
    return False


def _is_safe(member: tarfile.TarInfo, path: PurePosixPath) -> bool:
    """Tell whether an entry is a file, a folder, or a link whose target lies inside the top entry."""
    if not member.issym():
        return member.isreg() or member.isdir() or member.islnk()
    target = PurePosixPath(member.linkname).parts
    if not path.parts or target[:1] == ("/",):
        return False
    # A target may go up and then down. Going up after a part that is itself a link could end anywhere.
    steps_up = target.count("..")
    goes_up_first = all(part == ".." for part in target[:steps_up])
    return goes_up_first and steps_up < len(path.parts)


def unpack(file: IO[bytes], folder: Path) -> None:
    """Unpack an archive from `sanitize` into a folder of the host."""
    file.seek(0)
    with tarfile.TarFile(fileobj=file) as archive:
        try:
            archive.extractall(folder, filter="data")
        except tarfile.TarError as error:
            raise OSError(str(error)) from error

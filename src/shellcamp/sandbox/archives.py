"""Tar archives, which is how files enter and leave every sandbox."""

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
"""Of an archive that leaves a sandbox."""
_IGNORE_FILE = ".harborignore"


def scratch_file() -> IO[bytes]:
    """Open a nameless file in the cache. The system's temporary folder often lies in memory."""
    (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


@contextmanager
def _writing(file: IO[bytes]) -> Iterator[tuple[IO[bytes], tarfile.TarFile]]:
    try:
        with tarfile.TarFile(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            yield file, archive
        file.seek(0)
    except BaseException:
        file.close()
        raise


def pack_files(files: Mapping[str, tuple[bytes, int]], mtime: int = 0) -> IO[bytes]:
    """By name: the content and the mode."""
    in_memory = os.fdopen(os.memfd_create("archive"), "w+b") if hasattr(os, "memfd_create") else None
    with _writing(in_memory or scratch_file()) as (file, archive):
        for name, (data, mode) in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(data), mode, mtime
            archive.addfile(member, io.BytesIO(data))
    return file


def pack_bytes(name: str, data: bytes, mode: int) -> IO[bytes]:
    return pack_files({name: (data, mode)})


def pack_file(path: Path) -> IO[bytes]:
    """Pack a file of the host, or what a link leads to, without reading it into memory."""
    with _writing(scratch_file()) as (file, archive), path.open("rb") as content:
        member = tarfile.TarInfo(path.name)
        member.size, member.mode = os.fstat(content.fileno()).st_size, 0o644
        archive.addfile(member, content)
    return file


def pack_folders(folders: Iterable[Path], *, scripts: bool = False) -> IO[bytes]:
    """Later folders lie over earlier ones. Links stay links, so a task cannot pull in the host's files.

    `scripts` is for tests and solutions: it mends their shell scripts and obeys .harborignore.
    """
    with _writing(scratch_file()) as (file, archive):
        for folder in folders:
            _add(archive, str(folder), "", [] if scripts else None)
    return file


def _add(
    archive: tarfile.TarFile, folder: str, prefix: str, rules: list[tuple[str, GitIgnoreSpec]] | None
) -> None:
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    if rules is not None and any(entry.name == _IGNORE_FILE for entry in entries):
        entries = [entry for entry in entries if entry.name != _IGNORE_FILE]
        rules = [
            *rules,
            (prefix, GitIgnoreSpec.from_lines(read_text(Path(folder, _IGNORE_FILE)).splitlines())),
        ]
    for entry in entries:
        status, member = entry.stat(follow_symlinks=False), tarfile.TarInfo(prefix + entry.name)
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        is_folder = entry.is_dir(follow_symlinks=False)
        if rules and _ignored(member.name + "/" * is_folder, rules):
            continue
        if entry.is_symlink():
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(entry)
            archive.addfile(member)
        elif is_folder:
            member.type = tarfile.DIRTYPE
            member.mode |= 0o055 * (rules is not None)
            archive.addfile(member)
            _add(archive, entry.path, f"{member.name}/", rules)
        elif entry.is_file():
            with open(entry, "rb") as source:
                content: IO[bytes] = source
                member.size = status.st_size
                member.mode |= 0o044 * (rules is not None)  # For any user, whatever the host's umask.
                if rules is not None and entry.name.lower().endswith(".sh"):
                    data = normalize_script(source.read())
                    content, member.size, member.mode = io.BytesIO(data), len(data), 0o755
                archive.addfile(member, content)


def _ignored(name: str, rules: Sequence[tuple[str, GitIgnoreSpec]]) -> bool:
    verdicts = (spec.check_file(name.removeprefix(prefix)).include for prefix, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def normalize_script(script: bytes) -> bytes:
    """Undo what an editor did to a script, so that it still runs."""
    script = without_bom(script)
    if b"\n" not in script:
        return script.replace(b"\r", b"\n")
    # A script whose first line ends in a bare LF means the carriage returns that it holds.
    return script.replace(b"\r\n", b"\n") if script.split(b"\n", 1)[0].endswith(b"\r") else script


def only_file(file: IO[bytes], most: int) -> bytes | None:
    """The content of an archive of one regular file of at most that size."""
    file.seek(0)
    with tarfile.TarFile(fileobj=file) as archive:
        member = archive.next()
        if member and member.isreg() and member.size <= most and (content := archive.extractfile(member)):
            return content.read()
    return None


def sanitize(file: IO[bytes], name: str, exclude: Sequence[str] = ()) -> tuple[IO[bytes], list[str]]:
    """Copy what a sandbox gave, with its top entry renamed. Also returns the unsafe entries left out.

    `exclude` has tar's meaning: a pattern may match any run of whole parts of a path.
    """
    file.seek(0)
    copy, unsafe, links = scratch_file(), [], set[PurePosixPath]()
    with tarfile.TarFile(fileobj=file) as source, tarfile.TarFile(fileobj=copy, mode="w") as target:
        for member in source:
            path = PurePosixPath(*PurePosixPath("/", member.name).parts[2:])
            if _excluded(path.parts, exclude):
                continue
            if ".." in path.parts or not links.isdisjoint(path.parents) or not _is_safe(member, path):
                unsafe.append(str(path))
                continue
            new = tarfile.TarInfo(str(name / path))
            new.mode, new.mtime, new.uid, new.gid = member.mode & 0o777, member.mtime, member.uid, member.gid
            content = None
            if member.issym() or member.isdir():
                new.type, new.linkname = member.type, member.linkname
                links.update([path] * member.issym())
            elif content := source.extractfile(member):  # A hard link becomes a copy.
                new.size = content.seek(0, os.SEEK_END)
                content.seek(0)
            if copy.tell() + new.size > MAX_BYTES:
                raise OSError(errno.EFBIG, "File too large")
            target.addfile(new, content)
    copy.seek(0)
    return copy, unsafe


def _excluded(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    parts = (".", *parts)
    spans = ((start, end) for end in range(2, len(parts) + 1) for start in range(end))
    names = ("/".join(parts[start:end]) for start, end in spans) if patterns else ()
    return any(fnmatchcase(name, pattern.rstrip("/")) for name in names for pattern in patterns)


def _is_safe(member: tarfile.TarInfo, path: PurePosixPath) -> bool:
    if not member.issym():
        return member.isreg() or member.isdir() or member.islnk()
    # It may go up and then down. Going up after a part that is itself a link could end anywhere.
    parts = PurePosixPath(member.linkname).parts
    ups = parts.count("..")
    return bool(path.parts) and parts[:1] != ("/",) and parts[:ups] == ("..",) * ups and ups < len(path.parts)


def unpack(file: IO[bytes], folder: Path) -> None:
    """On the host, for an archive from `sanitize`."""
    file.seek(0)
    with tarfile.TarFile(fileobj=file) as archive:
        try:
            archive.extractall(folder, filter="data")
        except tarfile.TarError as error:
            raise OSError(str(error)) from error

"""Reading what people saved, and writing so that a crash leaves the old or the new."""

import codecs
import fcntl
import hashlib
import os
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shellcamp.core.errors import InputError

MAX_TEXT_BYTES = 8 << 20


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SHELLCAMP_CACHE") or base / "shellcamp").resolve()


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a BOM, with any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def read_tail(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace")


def hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_parts(folder: Path, parts: Iterable[str]) -> str:
    """SHA-256 over sorted lines of relative path, NUL and file hash, for the named files and folders.

    A part may be a link, and is then followed. Links further down count as their text.
    """
    lines = []

    def add(path: str, name: str, follow: bool) -> None:
        if os.path.islink(path) and not follow:
            lines.append(f"{name}\0{hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()}\n")
        elif os.path.isdir(path):
            for entry in os.scandir(path):
                add(entry.path, f"{name}/{entry.name}", False)
        elif os.path.isfile(path):
            lines.append(f"{name}\0{hash_file(path)}\n")

    for part in parts:
        add(str(folder / part), part, True)
    return hashlib.sha256(os.fsencode("".join(sorted(lines)))).hexdigest()


def write_atomic(path: Path, text: str, *, durable: bool = True) -> None:
    """Without `durable` the file still survives a killed process, but maybe not a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` only if the block ends well."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def file_lock(path: Path, how: int = fcntl.LOCK_EX, mode: str = "a") -> Iterator[None]:
    """Between threads and processes. By default it waits for its turn."""
    with path.open(mode) as file:
        fcntl.flock(file, how)
        yield

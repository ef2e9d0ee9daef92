"""Read files however people saved them, and write them so that a crash leaves the old or the new.

The readers raise InputError with the file's name for whatever is wrong with it, including its size.
"""

import codecs
import fcntl
import hashlib
import json
import math
import os
import re
import shutil
import stat
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from shellcamp.core.errors import InputError

MAX_TEXT_BYTES = 8 << 20
MAX_FOLDER_DEPTH = 250
MAX_NESTING = 100
"""How deep the lists and tables of a parsed file may lie."""
_CHUNK_BYTES = 1 << 16
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep; flatten it"
NOT_TEXT = "not UTF-8, UTF-16 or Windows-1252; save the file as UTF-8"
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
"""The encodings that are read, best first. Nearly any bytes are valid Windows-1252, so it comes last."""
_NOT_WESTERN = re.compile(
    rb"[^\x00-\x7f\x85\x91-\x97\xa0\xab\xbb]{4}"  # A word in another alphabet.
    rb"|[\x82\x83\x88\x89\x8b\x8c][\x80-\xff]|\x83.\x83"  # Shift JIS.
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2[\x80\x82]"  # UTF-8 that is damaged elsewhere.
)
"""Bytes that Windows-1252 would turn into nonsense, and that text in a Western language does not have."""


def cache_folder() -> Path:
    """Return the folder for what shellcamp keeps between runs, such as images. $SHELLCAMP_CACHE moves it."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SHELLCAMP_CACHE") or base / "shellcamp").resolve()


def encoding_of(data: bytes) -> str:
    """Name the codec that turns these bytes into text without a byte order mark.

    The first encoding that fits is taken, however odd the text looks, since code and short files often
    look odd. If none fits the answer is UTF-8, and decoding then shows where the fault lies.
    """
    with suppress(UnicodeDecodeError):  # Nearly all text is UTF-8, and trying that is 50 times as quick.
        data.decode()
        return "utf_8_sig" if data.startswith(codecs.BOM_UTF8) else "utf_8"
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, steps=1, chunk_size=16, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if best is None or (best.encoding == "cp1252" and _NOT_WESTERN.search(data)):
        return "utf_8"
    return best.encoding


def decode(data: bytes, errors: str = "strict") -> str:
    """Turn bytes that a person saved into text, with a line feed at the end of each line."""
    text = data.decode(encoding_of(data), errors)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def without_bom(data: bytes) -> bytes:
    """Give text that has a byte order mark as plain UTF-8, and any other bytes as they are."""
    encoding = encoding_of(data)
    return data if encoding in ("utf_8", "cp1252") else data.decode(encoding).encode()


def read_chunks(path: str | Path) -> Iterator[bytes]:
    """Yield a file's content in pieces. For a small file this takes a third of the time of `open`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            yield chunk
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        os.close(descriptor)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a text file of at most `limit` bytes, however it was saved."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
        return decode(b"".join(read_chunks(path)))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is {NOT_TEXT}") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, however it was saved."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    check_nesting(table, path)
    return table


def read_json(path: Path) -> Any:
    """Read a JSON document, however it was saved."""
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    check_nesting(value, path)
    return value


def read_inside(folder: Path, name: str) -> str:
    """Read a file that someone else's data names. The name must not lead out of the folder."""
    if "\0" in name or not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{folder}: {name!r} lies outside this folder; name a file inside it")
    return read_text(folder / name)


def check_nesting(value: object, place: object) -> None:
    """Refuse parsed data whose lists and tables lie so deep that later code would run out of stack.

    `place` says in the message where the data came from, such as a file's path.
    """
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # YAML's aliases can name one list many times, so each is visited once.
        containers = {id(item): item for item in level if isinstance(item, (dict, list))}.values()
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise InputError(f"{place}: {TOO_DEEP}")


def read_tail(file: IO[bytes], size: int) -> str:
    """Return the last `size` bytes of an open file as text."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace")


def hash_file(path: str | Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    digest = hashlib.sha256()
    for chunk in read_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def _check_depth(folder: Path) -> None:
    """Refuse folders that lie so deep that copying or packing them would run out of stack."""
    level = [str(folder)]
    for _ in range(MAX_FOLDER_DEPTH + 1):
        below = []
        for parent in level:
            with suppress(OSError):  # What cannot be listed is reported by whoever needs it.
                below += [entry.path for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False)]
        if not below:
            return
        level = below
    raise InputError(f"{folder}: its folders are nested more than {MAX_FOLDER_DEPTH} deep; flatten them")


def digest_parts(folder: Path, parts: Iterable[str]) -> str:
    """Return a digest of the named files and folders of `folder`. Parts that do not exist are left out.

    The digest is the SHA-256 of sorted lines, each of a relative path, a NUL and the file's hash. A part may
    be a link, and is then followed. Links further down count as their text.
    """
    _check_depth(folder)
    lines = []

    def add_folder(path: str, name: str) -> None:
        for entry in os.scandir(path):  # An entry knows its type, so no file needs a `stat`.
            if entry.is_symlink():
                target = os.fsencode(os.readlink(entry.path))
                lines.append(f"{name}/{entry.name}\0{hashlib.sha256(target).hexdigest()}\n")
            elif entry.is_dir():
                add_folder(entry.path, f"{name}/{entry.name}")
            elif entry.is_file():
                lines.append(f"{name}/{entry.name}\0{hash_file(entry.path)}\n")

    for part in parts:
        path = f"{folder}/{part}"
        try:
            mode = os.stat(path).st_mode
        except OSError:
            continue
        if stat.S_ISDIR(mode):
            add_folder(path, part)
        elif stat.S_ISREG(mode):
            lines.append(f"{part}\0{hash_file(path)}\n")
    return hashlib.sha256(os.fsencode("".join(sorted(lines)))).hexdigest()


def write_atomic(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a text file in one step, so that no reader sees half of it. Missing folders are made.

    Without `durable` the file still survives a killed process, but maybe not a power cut.
    """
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
    """Hold a lock on a file during the block, against other threads and processes.

    `how` takes the flags of `flock`. By default the lock is exclusive, and the caller waits for its turn.
    """
    with path.open(mode) as file:
        fcntl.flock(file, how)
        yield


def write_once(folder: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a new folder atomically, unless another process that wants it gets there first."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            with atomic_folder(folder) as draft:
                write(draft)

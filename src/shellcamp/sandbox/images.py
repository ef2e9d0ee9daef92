"""Turn an image name into read-only folders on this host."""

import fcntl
import hashlib
import os
import shutil
import sys
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.files import atomic_folder

if not TYPE_CHECKING and not hasattr(tarfile, "data_filter"):  # Debian 12's Python is older than the filters.
    from backports import tarfile

MOUNT_POINTS = ("/tests", "/logs", "/logs/verifier")
_HOST_PROGRAMS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
_HOST_DATA = ("/usr/src", "/usr/local/src")
# What programs need in order to start. The rest of /etc is the host's data.
_HOST_CONFIG = ("alternatives", "ld.so.cache", "os-release", "protocols", "services", "ssl/certs")
_OWN_CONFIG = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


@dataclass(frozen=True)
class Image:
    layers: Mapping[str, Path]
    """Mount point -> folder, starting with `/`. Each gets a writable overlay."""
    bash: str
    read_only: Mapping[str, Path] = field(default_factory=dict)

    def shows(self, path: Path) -> bool:
        """Would a sandbox see this path of the host?"""
        masked = any(path.is_relative_to(target) for target in _HOST_DATA if target in self.read_only)
        return not masked and any(map(path.is_relative_to, (*self.layers.values(), *self.read_only.values())))


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SHELLCAMP_CACHE") or base / "shellcamp").resolve()


def substitute_for(name: str, substitutes: Mapping[str, str]) -> str | None:
    return substitutes.get(name, substitutes.get("*"))


def resolve_image(name: str, substitutes: Mapping[str, str]) -> Image:
    reference = substitute_for(name, substitutes)
    # A name alone never reaches the host's files: only the user's mapping does.
    if reference is None:
        raise InputError(
            f"image {name!r}: pulling is not supported yet; "
            f"pass --image {name}=REF, where REF is `host`, or a root file system as a folder or tarball"
        )
    path = Path(reference).expanduser()
    if reference == "host":
        return host_image()
    if path.is_dir():
        root = path.resolve()
    elif path.is_file():
        status = path.stat()
        root = _cached(
            f"{path.resolve()} {status.st_size} {status.st_mtime_ns}", lambda to: _unpack(path, to)
        )
    elif reference in substitutes and reference != name:
        return resolve_image(reference, {k: v for k, v in substitutes.items() if k != name})
    else:
        raise InputError(
            f"--image {name}={reference}: no such folder or tarball, and pulling is not supported yet; "
            "give `host` or the path of a root file system"
        )
    for mount_point in MOUNT_POINTS:
        # The launcher would follow it on the host.
        if (root / mount_point[1:]).is_symlink():
            raise InputError(f"--image {name}={reference}: its {mount_point} is a link; make it a folder")
    return Image({"/": root}, _find_bash(root, f"--image {name}={reference}"))


def host_image() -> Image:
    """The host's system programs on a fresh root."""
    if sys.platform != "linux":
        raise SandboxError("the native sandbox needs Linux")
    programs = [path for name in _HOST_PROGRAMS if (path := Path("/", name)).exists()]
    config = [path for name in _HOST_CONFIG if (path := Path("/etc", name)).exists()]

    def build(root: Path) -> None:
        for name in ("etc/ssl", "root", "home", "opt", "run", "tmp", "var/tmp", "var/log"):
            (root / name).mkdir(parents=True)
        for path in programs:
            if path.is_symlink():
                (root / path.name).symlink_to(os.readlink(path))
            else:
                (root / path.name).mkdir()
        for path in config:
            if path.is_dir():
                shutil.copytree(path, root / path.relative_to("/"), symlinks=True)
            else:
                shutil.copy(path, root / path.relative_to("/"))
        for name, text in _OWN_CONFIG.items():
            (root / "etc" / name).write_text(text)

    root = _cached(repr([(str(path), path.stat().st_mtime_ns) for path in config]), build)
    layers = {"/": root}
    read_only: dict[str, Path] = {}
    with open("/proc/self/mountinfo", errors="replace") as table:
        mounts = [line.split()[4] for line in table]
    for path in (path for path in programs if not path.is_symlink()):
        # An overlay cannot lie on a folder with mounts below it, as GPU containers and WSL have.
        crowded = any(mount.startswith(f"{path}/") for mount in mounts)
        (read_only if crowded else layers)[str(path)] = path
    for name in _HOST_DATA:
        if os.path.isdir(name) and (not os.access(name, os.R_OK) or os.listdir(name)):
            read_only[name] = root / "opt"  # Which is empty.
    return Image(layers, _find_bash(Path("/"), "the host"), read_only)


def _find_bash(root: Path, name: str) -> str:
    for path in ("bin/bash", "usr/bin/bash", "usr/local/bin/bash"):
        if os.path.lexists(root / path):
            return f"/{path}"
    raise InputError(f"{name}: holds no bin/bash; give a root file system with bash")


def _cached(identity: str, build: Callable[[Path], None]) -> Path:
    folder = cache_folder() / "images" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not folder.exists():
        # Private, because an unpacked image may hold folders that anyone could write to.
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    build(draft)
    return folder


def _unpack(tarball: Path, root: Path) -> None:
    def admit(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        if member.isdev():
            return None
        # Symbolic links may be absolute in a root file system; hard links must stay inside it.
        checked = (tarfile.data_filter if member.islnk() else tarfile.tar_filter)(member, destination)
        # The sandbox has one user, who must own everything.
        mode = member.mode & 0o1777 | (0o700 if member.isdir() else 0o400)
        return checked.replace(mode=mode, uid=os.getuid(), gid=os.getgid(), uname="", gname="")

    try:
        with tarfile.open(tarball) as archive:
            archive.extractall(root, filter=admit)
    except (tarfile.TarError, EOFError, KeyError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{tarball}: not a usable tarball of a root file system ({reason})") from error

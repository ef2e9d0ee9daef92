"""The image `host`: this machine's system programs on a fresh root, without its data."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import atomic_folder, cache_folder, file_lock
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image

_PROGRAMS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
_DATA = ("/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/local/var")
# What programs need in order to start. The rest of /etc is the host's data.
_CONFIG = ("alternatives", "ld.so.cache", "os-release", "protocols", "services", "ssl/certs")
_OWN_CONFIG = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "pam.d/other": "auth sufficient pam_rootok.so\n"
    "account required pam_permit.so\nsession required pam_permit.so\n",
}
ENV = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}


def program_folders() -> list[str]:
    return [f"/{name}" for name in _PROGRAMS if os.path.isdir(f"/{name}") and not os.path.islink(f"/{name}")]


def skeleton() -> Path:
    """The root, with empty folders where the programs go."""
    if sys.platform != "linux":
        raise InputError("the image `host` needs Linux; give --image another image")
    config = [path for name in _CONFIG if (path := Path("/etc", name)).exists()]
    identity = [_OWN_CONFIG, [(str(path), path.stat().st_mtime_ns) for path in config]]
    return cached_folder(identity, lambda draft: _fill(draft, config))


def cached_folder(identity: object, fill: Callable[[Path], None], parent: Path | None = None) -> Path:
    """A folder in the cache, which is filled once however many ask for it."""
    folder = (parent or cache_folder() / "host") / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with file_lock(folder.with_suffix(".lock")):
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    fill(draft)
    return folder


def _fill(root: Path, config: list[Path]) -> None:
    for name in ("etc/ssl", "etc/pam.d", "root", "home", "opt", "run", "tmp", "var/tmp", "var/log"):
        (root / name).mkdir(parents=True)
    for name, text in _OWN_CONFIG.items():
        (root / "etc" / name).write_text(text)
    for path in (Path("/", name) for name in _PROGRAMS):
        if path.is_symlink():
            (root / path.name).symlink_to(os.readlink(path))
        elif path.exists():
            (root / path.name).mkdir()
    for path in root.rglob("*"):  # Whatever the host's umask.
        if not path.is_symlink():
            path.chmod(0o1777 if path.name == "tmp" else 0o755 if path.is_dir() else 0o644)
    for path in config:
        if path.is_dir():
            shutil.copytree(path, root / path.relative_to("/"), symlinks=True)
        else:
            shutil.copy(path, root / path.relative_to("/"))


def masks() -> dict[str, str]:
    """The folders with data among the programs, each with an empty one to lay over it."""
    hidden = [
        name for name in _DATA if os.path.isdir(name) and (not os.access(name, os.R_OK) or os.listdir(name))
    ]
    return dict.fromkeys(hidden, str(skeleton() / "opt"))


def bound() -> dict[str, str]:
    """Read-only mounts that give the programs, where there is no overlay."""
    return {folder: folder for folder in program_folders()} | masks()


def with_programs(image: Image) -> Image:
    """`image` is the skeleton, or one built on it."""
    layers, read_only = dict(image.layers), {}
    with open("/proc/self/mountinfo", errors="replace") as table:
        mounts = [line.split()[4] for line in table]
    for folder in program_folders():
        # An overlay cannot lie on a folder with mounts below it, as GPU containers and WSL have.
        if not layers or any(mount.startswith(f"{folder}/") for mount in mounts):
            read_only[folder] = folder
        else:
            own = [
                path
                for layer in layers["/"]
                if not os.path.islink(path := layer + folder) and os.path.isdir(path)
            ]
            layers[folder] = (*own, folder)
    bash = shutil.which("bash", path="/bin:/usr/bin:/usr/local/bin") or image.bash
    changes = {
        "layers": layers,
        "read_only": read_only | masks(),
        "env": ENV | image.env,
        "bash": bash,
        "on_host": True,
    }
    return image.model_copy(update=changes)


def host_image() -> Image:
    return with_programs(Image(layers={"/": (str(skeleton()),)}))

"""The image `host`: this machine's system programs on a fresh root, without its data.

The *skeleton* is a small folder in the cache, with a minimal /etc and with empty folders where the programs
go. In a sandbox, the host's own /usr and its like are mounted on those, so no program is copied.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder, write_once
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image

_PROGRAM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_DATA_FOLDERS = ("/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/local/var")
"""These folders lie among the programs, but may hold the host's data."""
_COPIED_CONFIG = ("alternatives", "ld.so.cache", "os-release", "protocols", "services", "ssl/certs")
"""Programs need these parts of /etc in order to start. The rest of /etc is the host's data."""
_WRITTEN_CONFIG = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "pam.d/other": "auth sufficient pam_rootok.so\n"
    "account required pam_permit.so\nsession required pam_permit.so\n",
}
_ENV = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}


def cached_folder(identity: object, fill: Callable[[Path], None], parent: Path | None = None) -> Path:
    """Return a folder in the cache, or in `parent`, and have `fill` fill it if it is missing.

    `fill` runs only once, however many threads and processes ask. The folder is named after the `repr` of
    `identity`, which must cover all that decides its content.
    """
    folder = (parent or cache_folder() / "host") / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_once(folder, fill)
    return folder


def host_image() -> Image:
    """Return the image `host` for the native back end, which needs no builder for it."""
    return with_programs(Image(layers={"/": (str(skeleton()),)}))


def skeleton() -> Path:
    """Return the folder of the image's root. It is made anew when the host's configuration has changed."""
    if sys.platform != "linux":
        raise InputError("the image `host` needs Linux; give --image another image")
    config = [Path("/etc", name) for name in _COPIED_CONFIG if Path("/etc", name).exists()]
    identity = [_WRITTEN_CONFIG, [(str(path), path.stat().st_mtime_ns) for path in config]]
    return cached_folder(identity, lambda draft: _fill_skeleton(draft, config))


def _fill_skeleton(root: Path, config: list[Path]) -> None:
    for name in ("etc/ssl", "etc/pam.d", "root", "home", "opt", "run", "tmp", "var/tmp", "var/log"):
        (root / name).mkdir(parents=True)
    for name, text in _WRITTEN_CONFIG.items():
        (root / "etc" / name).write_text(text)
    for path in map(Path, _PROGRAM_FOLDERS):
        if path.is_symlink():
            (root / path.name).symlink_to(os.readlink(path))
        elif path.exists():
            (root / path.name).mkdir()
    for path in root.rglob("*"):  # The modes must not depend on the host's umask.
        if path.is_symlink():
            continue
        if path.name == "tmp":
            path.chmod(0o1777)
        else:
            path.chmod(0o755 if path.is_dir() else 0o644)
    for path in config:
        if path.is_dir():
            shutil.copytree(path, root / path.relative_to("/"), symlinks=True)
        else:
            shutil.copy(path, root / path.relative_to("/"))


def program_folders() -> list[str]:
    """List the host's top folders of programs and libraries, without those that are only links."""
    return [folder for folder in _PROGRAM_FOLDERS if os.path.isdir(folder) and not os.path.islink(folder)]


def _data_masks() -> dict[str, str]:
    """Return the mounts that hide the host's data among its programs, each under an empty folder."""
    hidden = []
    for folder in _DATA_FOLDERS:
        if os.path.isdir(folder) and (not os.access(folder, os.R_OK) or os.listdir(folder)):
            hidden.append(folder)
    empty_folder = skeleton() / "opt"
    return dict.fromkeys(hidden, str(empty_folder))


def build_mounts() -> dict[str, str]:
    """Return the read-only mounts that give a build the host's programs, by mount point."""
    return {folder: folder for folder in program_folders()} | _data_masks()


def with_programs(image: Image) -> Image:
    """Add the host's programs to the skeleton, or to an image that was built on it.

    Where possible they become the lowest layer of an overlay, a file system that keeps changes apart from its
    layers. A sandbox can then write among them without changing the host.
    """
    layers = dict(image.layers)
    read_only = {}
    with open("/proc/self/mountinfo", errors="replace") as table:
        mount_points = [line.split()[4] for line in table]
    for folder in program_folders():
        # An overlay cannot lie on a folder with mounts below it, as GPU containers and WSL have.
        has_mounts_below = any(mount_point.startswith(f"{folder}/") for mount_point in mount_points)
        if not layers or has_mounts_below:  # Docker's images have no layers of ours.
            read_only[folder] = folder
        else:
            candidates = [layer + folder for layer in layers["/"]]
            own_layers = [path for path in candidates if not os.path.islink(path) and os.path.isdir(path)]
            layers[folder] = (*own_layers, folder)
    changes = {
        "layers": layers,
        "read_only": read_only | _data_masks(),
        "env": _ENV | image.env,
        "bash": shutil.which("bash", path="/bin:/usr/bin:/usr/local/bin") or image.bash,
        "on_host": True,
    }
    return image.model_copy(update=changes)

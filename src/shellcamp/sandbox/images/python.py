"""The image `host-python`: `host`, with a copy of this interpreter, its standard library and pydantic.

A copy, because the folders that they come from also hold whatever else the user has installed.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from shellcamp.sandbox.images import host
from shellcamp.sandbox.images.image import SYSTEM_PATH, Image

PREFIX = "/opt/python"
FIXED_HASH_SEED = {"PYTHONHASHSEED": "0"}
"""Else the order of a set would differ between two runs of a program."""
_PACKAGES = ("pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection")
LEFT_OUT = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.*", "config-*", "*.opt-[12].pyc"),
    *("test", "_test*", "ensurepip", "idlelib", "lib2to3", "tkinter", "_tkinter*", "turtledemo"),
)


def root() -> Path:
    program, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))  # Older pydantic needs fewer.
    origins = [Path(spec.origin or "") for spec in specs]
    identity = [host.skeleton().name, *((str(path), path.stat().st_mtime_ns) for path in (program, *origins))]

    def fill(draft: Path) -> None:
        shutil.copytree(host.skeleton(), draft, symlinks=True, dirs_exist_ok=True)
        _install(draft / PREFIX.lstrip("/"), program, library, origins)

    return host.cached_folder(identity, fill)


def _install(prefix: Path, program: Path, library: Path, origins: list[Path]) -> None:
    # Files keep their times, by which Python knows that its compiled ones still hold.
    target = shutil.copytree(
        library, prefix / sys.platlibdir / library.name, ignore=LEFT_OUT, ignore_dangling_symlinks=True
    )
    for origin in origins:  # Not in site-packages, which each distribution looks for in another place.
        if origin.stem == "__init__":
            shutil.copytree(origin.parent, target / origin.parent.name, ignore=LEFT_OUT)
        else:
            shutil.copy2(origin, target)
            for compiled in origin.parent.glob(f"__pycache__/{origin.stem}.*"):
                (target / "__pycache__").mkdir(exist_ok=True)
                shutil.copy2(compiled, target / "__pycache__")
    for name in ("bin", "lib"):
        (prefix / name).mkdir(exist_ok=True)
    shutil.copy2(program, prefix / "bin/python3")
    (prefix / "bin/python").symlink_to("python3")
    for shared in _own_libraries([program, *library.glob("lib-dynload/*.so")]):
        shutil.copy2(shared, prefix / "lib")
    for path in (prefix, *prefix.rglob("*")):  # Whatever the host's umask.
        path.chmod(0o755 if path.is_dir() or os.access(path, os.X_OK) else 0o644)


def _own_libraries(programs: list[Path]) -> set[str]:
    """Those that the host's system folders lack."""
    if not (ldd := shutil.which("ldd", path=SYSTEM_PATH)):
        return set()
    listing = subprocess.run([ldd, *programs], capture_output=True, text=True, errors="replace").stdout
    system = tuple(f"{folder}/" for folder in host.program_folders())
    found = set(re.findall(r"=> (/.*) \(0x", listing))
    return {path for path in found if "libpython" in path or not os.path.realpath(path).startswith(system)}


def with_python(image: Image, folder: Path) -> Image:
    """`image` was made from `folder`, which `root` gave."""
    prefix = folder / PREFIX.lstrip("/")
    env = {"PATH": f"{PREFIX}/bin:{SYSTEM_PATH}"}
    if any(prefix.glob("lib/libpython*")):  # The program may look for it where it was built.
        env["LD_LIBRARY_PATH"] = f"{PREFIX}/lib"
    image = host.with_programs(image)
    return image.model_copy(update={"env": image.env | env, "python": str(prefix)})

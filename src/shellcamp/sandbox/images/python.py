"""The image `host-python`: `host`, with a copy of this interpreter, its standard library and pydantic.

`host` is the image of this machine's system programs. Python's parts are copied and not mounted, because
their folders also hold whatever else the user has installed.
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
"""The folder in which the image has its Python."""
FIXED_HASH_SEED = {"PYTHONHASHSEED": "0"}
"""The variable that makes the order of a set the same in every run of a Python program."""
NOT_COPIED = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.*", "config-*", "*.opt-[12].pyc"),
    *("test", "_test*", "ensurepip", "idlelib", "lib2to3", "tkinter", "_tkinter*", "turtledemo"),
)
"""What a copy of the standard library leaves out: the user's packages, and large parts that no task needs."""
_PACKAGES = ("pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection")
_LIBRARY_PATH = re.compile(r"=> (/.*) \(0x")
"""The path in a line of `ldd`, such as `libm.so.6 => /lib/libm.so.6 (0x7f...)`."""


def root() -> Path:
    """Return the folder of the image's root. It is made anew when Python or pydantic has changed."""
    program = Path(sys.executable).resolve()
    stdlib = Path(sysconfig.get_path("stdlib"))
    package_files = []
    for package in _PACKAGES:
        if spec := importlib.util.find_spec(package):  # An older pydantic needs fewer packages.
            package_files.append(Path(spec.origin or ""))
    times = [(str(path), path.stat().st_mtime_ns) for path in (program, *package_files)]

    def fill(draft: Path) -> None:
        shutil.copytree(host.skeleton(), draft, symlinks=True, dirs_exist_ok=True)
        _copy_python(draft / PREFIX.lstrip("/"), program, stdlib, package_files)

    return host.cached_folder([host.skeleton().name, *times], fill)


def _copy_python(prefix: Path, program: Path, stdlib: Path, package_files: list[Path]) -> None:
    """Copy an interpreter to `prefix`. Each of `package_files` is an `__init__.py`, or a lone module."""
    # Files keep their times, by which Python knows that their byte code is still valid.
    target = shutil.copytree(
        stdlib, prefix / sys.platlibdir / stdlib.name, ignore=NOT_COPIED, ignore_dangling_symlinks=True
    )
    # The packages join the standard library, since each distribution looks for site-packages elsewhere.
    for file in package_files:
        if file.stem == "__init__":
            shutil.copytree(file.parent, target / file.parent.name, ignore=NOT_COPIED)
        else:
            shutil.copy2(file, target)
            for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
                (target / "__pycache__").mkdir(exist_ok=True)
                shutil.copy2(compiled, target / "__pycache__")
    for name in ("bin", "lib"):
        (prefix / name).mkdir(exist_ok=True)
    shutil.copy2(program, prefix / "bin/python3")
    (prefix / "bin/python").symlink_to("python3")
    for library in _own_libraries([program, *stdlib.glob("lib-dynload/*.so")]):
        shutil.copy2(library, prefix / "lib")
    make_readable_for_all(prefix)


def make_readable_for_all(folder: Path) -> None:
    """Let every user of a sandbox read a folder's files and run its programs, whatever the host's umask."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() or os.access(path, os.X_OK) else 0o644)


def _own_libraries(programs: list[Path]) -> set[str]:
    """Return libpython, and the other shared libraries of these programs that the image `host` lacks."""
    ldd = shutil.which("ldd", path=SYSTEM_PATH)
    if not ldd:
        return set()
    listing = subprocess.run([ldd, *programs], capture_output=True, text=True, errors="replace").stdout
    system = tuple(f"{folder}/" for folder in host.program_folders())
    libraries = set(_LIBRARY_PATH.findall(listing))
    return {
        path for path in libraries if "libpython" in path or not os.path.realpath(path).startswith(system)
    }


def with_python(image: Image, root_folder: Path) -> Image:
    """Turn an image that was made from the folder of `root()` into `host-python`."""
    prefix = root_folder / PREFIX.lstrip("/")
    env = {"PATH": f"{PREFIX}/bin:{SYSTEM_PATH}"}
    if any(prefix.glob("lib/libpython*")):  # The interpreter may look for that library where it was built.
        env["LD_LIBRARY_PATH"] = f"{PREFIX}/lib"
    image = host.with_programs(image)
    return image.model_copy(update={"env": image.env | env, "python": str(prefix)})

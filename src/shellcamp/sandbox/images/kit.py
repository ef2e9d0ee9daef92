"""Make a *kit*: a Python with an outside agent's packages, which can be mounted into any image.

An outside agent is a program that someone else wrote, and that runs inside the task's sandbox. Its kit has a
copy of an interpreter, its standard library and its C libraries. It starts through a copy of the host's
dynamic loader, the program that loads a program's libraries. So neither the image's Python nor its libc
matters, and no variable has to be set that the task's commands would inherit.
"""

import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shellcamp.core.errors import InputError
from shellcamp.sandbox.images import host
from shellcamp.sandbox.images.image import SYSTEM_PATH
from shellcamp.sandbox.images.python import NOT_COPIED, make_readable_for_all

logger = logging.getLogger(__name__)
_KITS_FOLDER = "/opt/shellcamp-agent"
_GIVE_A_VENV = "give agent.python a virtual environment that has the agent"
_PRINT_PATHS = (
    "import json, os, sys, sysconfig; p = sysconfig.get_paths(); print(json.dumps("
    "[os.path.realpath(sys.executable), p['stdlib'], p['purelib'], sys.platlibdir]))"
)
_STANDARD_LIBRARY_FILE = re.compile(
    r"lib(stdc\+\+|gcc_s|atomic|m|mvec|dl|rt|pthread|util|resolv|z|nss_(files|dns))\.so\.\d+"
)
"""The C libraries that a manylinux wheel may expect of any system, and those that libc loads by itself."""
_LDD_PATH = re.compile(r"^\s+(?:\S+ => )?(/.*) \(0x", re.MULTILINE)
"""The path in a line of `ldd`. A library's line starts with `NAME => `, and the loader's does not."""
_LOADER_NAME = re.compile(r"ld(-linux|-musl|64)")
# Python runs this as `sitecustomize` at every start.
_SITECUSTOMIZE = """import os, site, sys
sys.executable = sys._base_executable = {python!r}
if os.path.isdir({packages!r}):
    site.addsitedir({packages!r})
"""


@dataclass(frozen=True)
class Kit:
    """The Python and the packages that an outside agent brings into a task's sandbox."""

    python: str = ""
    """A virtual environment that has the agent, or its interpreter. Without one, our own Python is used."""
    packages: tuple[str, ...] = ()
    """The requirements to install, if no virtual environment is given."""
    warm_up: str = ""
    """Imports to run once on the host, which leaves byte code where the installer left none."""

    @property
    def root(self) -> str:
        """Return the folder in which a sandbox has the kit."""
        return f"{_KITS_FOLDER}/{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"

    @property
    def programs(self) -> str:
        """Return the folder in which a sandbox has the kit's `python` and its packages' commands."""
        return f"{self.root}/python/bin"

    @property
    def is_bare(self) -> bool:
        """Tell whether the kit is only an interpreter, without any packages."""
        return not (self.python or self.packages)


class _PythonPaths(NamedTuple):
    """Where an interpreter of the host has its parts."""

    program: str
    stdlib: str
    site_packages: str
    lib_folder: str
    """The name of the folder that holds the standard library, such as `lib` or `lib64`."""


def mounts(kit: Kit) -> dict[str, str]:
    """Return the host's folders that make up a kit, by mount point. This blocks if they must be made."""
    if sys.platform != "linux":
        return {}
    paths = _paths_of(_interpreter(kit))
    packages = ""
    if kit.python:
        packages = paths.site_packages
    elif kit.packages:
        packages = str(_install(kit.packages, paths.program))
    if packages and not os.path.isdir(packages):
        raise InputError(f"agent.python = {kit.python!r}: has no packages in {packages}; name a venv")

    def fill(draft: Path) -> None:
        stdlib = draft / paths.lib_folder / Path(paths.stdlib).name
        shutil.copytree(paths.stdlib, stdlib, ignore=NOT_COPIED, ignore_dangling_symlinks=True)
        sitecustomize = _SITECUSTOMIZE.format(
            python=f"{kit.programs}/python", packages=f"{kit.root}/packages"
        )
        (stdlib / "sitecustomize.py").write_text(sitecustomize)
        loader = _copy_binaries(draft / "native", paths.program, stdlib)
        _write_commands(draft / "bin", kit, loader, packages)
        make_readable_for_all(draft)
        if kit.python and kit.warm_up:
            with tempfile.TemporaryDirectory() as home:
                _run("agent.python", [_interpreter(kit), "-I", "-c", kit.warm_up], {"HOME": home})

    times = [(path, os.stat(path).st_mtime_ns) for path in (paths.program, packages, __file__) if path]
    folders = {f"{kit.root}/python": str(host.cached_folder([kit, times], fill))}
    if packages:
        folders[f"{kit.root}/packages"] = packages
    return folders


def _interpreter(kit: Kit) -> str:
    """Return the path of a kit's interpreter on the host."""
    path = Path(kit.python or sys.executable).expanduser().absolute()
    if path.is_dir():
        path = path / "bin/python"
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise InputError(f"agent.python = {kit.python!r}: there is no {path}; name a venv or its bin/python")
    return str(path)


def _run(subject: str, argv: list[str], env: dict[str, str] | None = None, fix: str = _GIVE_A_VENV) -> str:
    """Run a program on the host, and return its stdout. A failure is an InputError about `subject`."""
    try:
        finished = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", umask=0o022
        )
    except OSError as error:
        raise InputError(f"{subject}: {argv[0]} cannot be run ({error.strerror})") from error
    if finished.returncode:
        last_lines = " ".join(finished.stderr.strip().splitlines()[-2:])[-500:]
        raise InputError(f"{subject}: {last_lines}; {fix}")
    return finished.stdout


@functools.cache
def _paths_of(python: str) -> _PythonPaths:
    try:
        output = _run("agent.python", [python, "-I", "-c", _PRINT_PATHS])
        program, stdlib, site_packages, lib_folder = json.loads(output)
    except ValueError:
        raise InputError(f"agent.python: {python} is no Python; name a venv or its bin/python") from None
    return _PythonPaths(program, stdlib, site_packages, lib_folder)


# Installing packages.


def _install_command(
    subject: str, python: str, scratch: str, *, for_uv: list[str], for_pip: list[str]
) -> list[str]:
    """Return the start of a command that installs packages, with the options of the tool that it uses."""
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", f"--python={python}", *for_uv]
    _run(subject, [python, "-m", "venv", scratch])  # This environment may have no pip, but a new one does.
    return [f"{scratch}/bin/python", "-m", "pip", "--disable-pip-version-check", "install", *for_pip]


def install_static(requirement: str, machine: str, folder: Path, env: dict[str, str]) -> None:
    """Unpack a package's wheel for Linux with musl into `folder`. None of its code runs on the host.

    `requirement` is written as for pip, `machine` is a processor such as `x86_64`, and `env` has extra
    variables for the installer.
    """
    for_uv = [f"--python-platform={machine}-unknown-linux-musl"]
    for_pip = [f"--platform=musllinux_1_1_{machine}"]
    with tempfile.TemporaryDirectory() as scratch:
        argv = _install_command(requirement, sys.executable, scratch, for_uv=for_uv, for_pip=for_pip)
        argv += ["--quiet", "--no-deps", "--only-binary=:all:", f"--target={folder}", "--", requirement]
        _run(requirement, argv, os.environ | env, "check the host's package index, or set sandbox.pip_index")


def _install(packages: tuple[str, ...], python: str) -> Path:
    """Return a folder of the cache that has these packages, and install them there if need be."""
    outcome = _install_once(packages, python)
    if isinstance(outcome, InputError):
        raise InputError(str(outcome))
    return outcome


@functools.cache
def _install_once(packages: tuple[str, ...], python: str) -> Path | InputError:
    """Install packages, and return their folder or the error.

    The error is returned and not raised, so that it is cached too, and later tasks do not repeat a failed
    install.
    """

    def fill(draft: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            subject = f"agent.packages = {list(packages)}"
            logger.warning("installing %s into the cache, once", " ".join(packages))
            argv = _install_command(subject, python, scratch, for_uv=["--compile-bytecode"], for_pip=[])
            _run(subject, [*argv, "--quiet", f"--target={draft}", "--", *packages])
        draft.chmod(0o755)

    try:
        return host.cached_folder([python, packages], fill)
    except InputError as error:
        return error


# Making the interpreter independent of the image.


def _copy_binaries(folder: Path, program: str, stdlib_copy: Path) -> str | None:
    """Copy an interpreter and the C libraries that it may load. Return its loader's name, if it has one."""
    folder.mkdir()
    shutil.copy2(program, folder / "python")
    ldd = shutil.which("ldd", path=SYSTEM_PATH) or "ldd"
    # ldd is given the original modules, since a module may name its libraries relative to itself.
    modules = Path(_paths_of(program).stdlib).glob("lib-dynload/*.so")
    copied_modules = [module for module in modules if (stdlib_copy / "lib-dynload" / module.name).exists()]
    listing = subprocess.run([ldd, program, *copied_modules], capture_output=True, errors="replace").stdout
    libraries = {Path(path) for path in _LDD_PATH.findall(listing)}
    libc_folders = [library.parent for library in libraries if library.name.startswith("libc.")]
    for libc_folder in libc_folders:
        for path in libc_folder.iterdir():
            if _STANDARD_LIBRARY_FILE.fullmatch(path.name) and path.exists():
                libraries.add(path)
    for library in libraries:
        shutil.copy(library, folder)
    loaders = [library.name for library in libraries if _LOADER_NAME.match(library.name)]
    return loaders[0] if loaders else None


def _write_commands(folder: Path, kit: Kit, loader: str | None, packages: str) -> None:
    """Write a shell script for `python`, and one for each command that the folder `packages` declares."""
    binaries = f"{kit.root}/python/native"
    # With these options Python ignores the image's PYTHONPATH and locale, which are meant for its own Python.
    python = [f"{binaries}/python", "-Es", "-Xutf8"]
    if loader:
        python = [f"{binaries}/{loader}", "--library-path", binaries, *python]
    commands = {}
    for distribution in importlib.metadata.distributions(path=[packages] if packages else []):
        for entry_point in distribution.entry_points.select(group="console_scripts"):
            function = entry_point.value.partition("[")[0].replace(" ", "")  # This drops any `[extras]`.
            code = f"import sys, pkgutil; sys.argv[0] = {entry_point.name!r}; "
            code += f"sys.exit(pkgutil.resolve_name({function!r})())"
            commands[os.path.basename(entry_point.name)] = [*python, "-I", "-c", code]
    commands |= {"python": python, "python3": python}
    folder.mkdir()
    for name, argv in commands.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
        (folder / name).chmod(0o755)

"""A Python that runs in any image, for outside agents: an interpreter, its C libraries and its packages.

It starts through the host's own loader, so neither the image's Python nor its libc matters, and no
variable has to be set that the task's commands would inherit.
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

from shellcamp.core.errors import InputError
from shellcamp.sandbox.images import host
from shellcamp.sandbox.images.image import SYSTEM_PATH
from shellcamp.sandbox.images.python import LEFT_OUT

logger = logging.getLogger(__name__)
FOLDER = "/opt/shellcamp-agent"
_GIVE_A_VENV = "give agent.python a virtual environment that has the agent"
_FACTS = (
    "import json, os, sys, sysconfig; p = sysconfig.get_paths(); print(json.dumps("
    "[os.path.realpath(sys.executable), p['stdlib'], p['purelib'], sys.platlibdir]))"
)
# What a manylinux wheel may expect of any system, and what libc loads by itself.
_EXPECTED = re.compile(
    r"lib(stdc\+\+|gcc_s|atomic|m|mvec|dl|rt|pthread|util|resolv|z|nss_(files|dns))\.so\.\d+"
)
_SITE = """import os, site, sys
sys.executable = sys._base_executable = {python!r}
if os.path.isdir({packages!r}):
    site.addsitedir({packages!r})
"""


@dataclass(frozen=True)
class Kit:
    python: str = ""
    """A virtual environment, or its interpreter."""
    packages: tuple[str, ...] = ()
    """Without one: requirements to install."""
    warm_up: str = ""
    """Imports to run once on the host, which leaves byte code where the installer left none."""

    @property
    def root(self) -> str:
        """Where a sandbox has it."""
        return f"{FOLDER}/{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"

    @property
    def programs(self) -> str:
        return f"{self.root}/python/bin"

    @property
    def is_bare(self) -> bool:
        return not (self.python or self.packages)


def mounts(kit: Kit) -> dict[str, str]:
    """Mount point -> a folder of the host. It blocks while that is first made."""
    if sys.platform != "linux":
        return {}
    program, library, site, libraries = _facts(_interpreter(kit))
    packages = site if kit.python else str(_installed(kit.packages, program)) if kit.packages else ""
    if not os.path.isdir(packages or "/"):
        raise InputError(f"agent.python = {kit.python!r}: has no packages in {packages}; name a venv")

    def fill(draft: Path) -> None:
        stdlib = draft / libraries / Path(library).name
        shutil.copytree(library, stdlib, ignore=LEFT_OUT, ignore_dangling_symlinks=True)
        places = {"python": f"{kit.programs}/python", "packages": f"{kit.root}/packages"}
        (stdlib / "sitecustomize.py").write_text(_SITE.format(**places))
        loader = _copy_native(draft / "native", program, stdlib)
        _write_programs(draft / "bin", kit, loader, packages)
        for path in (draft, *draft.rglob("*")):  # Whatever the host's umask.
            path.chmod(0o755 if path.is_dir() or os.access(path, os.X_OK) else 0o644)
        if kit.python and kit.warm_up:
            with tempfile.TemporaryDirectory() as home:
                _run("agent.python", [_interpreter(kit), "-I", "-c", kit.warm_up], {"HOME": home})

    times = [(path, os.stat(path).st_mtime_ns) for path in (program, packages, __file__) if path]
    shown = {f"{kit.root}/python": str(host.cached_folder([kit, times], fill))}
    return shown | ({f"{kit.root}/packages": packages} if packages else {})


def _interpreter(kit: Kit) -> str:
    path = Path(kit.python or sys.executable).expanduser().absolute()
    path = path / "bin/python" if path.is_dir() else path
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise InputError(f"agent.python = {kit.python!r}: there is no {path}; name a venv or its bin/python")
    return str(path)


def _run(key: str, argv: list[str], env: dict[str, str] | None = None, fix: str = _GIVE_A_VENV) -> str:
    try:
        done = subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", umask=0o022
        )
    except OSError as error:
        raise InputError(f"{key}: {argv[0]} cannot be run ({error.strerror})") from error
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[-2:])[-500:]
        raise InputError(f"{key}: {said}; {fix}")
    return done.stdout


@functools.cache
def _facts(python: str) -> tuple[str, str, str, str]:
    try:
        program, library, site, libraries = json.loads(_run("agent.python", [python, "-I", "-c", _FACTS]))
    except ValueError:
        raise InputError(f"agent.python: {python} is no Python; name a venv or its bin/python") from None
    return program, library, site, libraries


def _installer(key: str, program: str, scratch: str, *, for_uv: list[str], for_pip: list[str]) -> list[str]:
    """Return the start of a command that installs packages, with the options of the tool that it uses."""
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", f"--python={program}", *for_uv]
    _run(key, [program, "-m", "venv", scratch])  # This environment may have no pip.
    return [f"{scratch}/bin/python", "-m", "pip", "--disable-pip-version-check", "install", *for_pip]


def install_static(requirement: str, machine: str, folder: Path, env: dict[str, str]) -> None:
    """Unpack a package's wheel for Linux with musl into `folder`. None of its code runs on the host."""
    for_uv = [f"--python-platform={machine}-unknown-linux-musl"]
    for_pip = [f"--platform=musllinux_1_1_{machine}"]
    with tempfile.TemporaryDirectory() as scratch:
        install = _installer(requirement, sys.executable, scratch, for_uv=for_uv, for_pip=for_pip)
        install += ["--quiet", "--no-deps", "--only-binary=:all:", f"--target={folder}", "--", requirement]
        _run(
            requirement, install, os.environ | env, "check the host's package index, or set sandbox.pip_index"
        )


@functools.cache
def _try_to_install(packages: tuple[str, ...], program: str) -> Path | InputError:
    """A failure is kept too, or each task would wait for it anew."""

    def fill(draft: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            key = f"agent.packages = {list(packages)}"
            logger.warning("installing %s into the cache, once", " ".join(packages))
            install = _installer(key, program, scratch, for_uv=["--compile-bytecode"], for_pip=[])
            _run(key, [*install, "--quiet", f"--target={draft}", "--", *packages])
        draft.chmod(0o755)

    try:
        return host.cached_folder([program, packages], fill)
    except InputError as error:
        return error


def _installed(packages: tuple[str, ...], program: str) -> Path:
    if isinstance(found := _try_to_install(packages, program), InputError):
        raise InputError(str(found))
    return found


def _copy_native(folder: Path, program: str, stdlib: Path) -> str:
    """The interpreter and the libraries that it may load. Returns the name of the loader, if it has one."""
    folder.mkdir()
    shutil.copy2(program, folder / "python")
    ldd = shutil.which("ldd", path=SYSTEM_PATH) or "ldd"
    # The originals, since a module may name its libraries relative to itself.
    modules = Path(_facts(program)[1]).glob("lib-dynload/*.so")
    needing = [Path(program), *(each for each in modules if (stdlib / "lib-dynload" / each.name).exists())]
    listing = subprocess.run([ldd, *needing], capture_output=True, errors="replace").stdout
    found = {Path(path) for path in re.findall(r"^\s+(?:\S+ => )?(/.*) \(0x", listing, re.M)}
    for libc in [path for path in found if path.name.startswith("libc.")]:
        found |= {path for path in libc.parent.iterdir() if _EXPECTED.fullmatch(path.name) and path.exists()}
    for path in found:
        shutil.copy(path, folder)
    return next((path.name for path in found if re.match(r"ld(-linux|-musl|64)", path.name)), "")


def _write_programs(folder: Path, kit: Kit, loader: str, packages: str) -> None:
    native = f"{kit.root}/python/native"
    start = [f"{native}/{loader}", "--library-path", native] * bool(loader) + [f"{native}/python"]
    start += ["-Es", "-Xutf8"]  # The image's PYTHONPATH and locale are meant for its own Python.
    lines = {}
    for each in importlib.metadata.distributions(path=[packages] * bool(packages)):
        for point in each.entry_points.select(group="console_scripts"):
            code = f"import sys, pkgutil; sys.argv[0] = {point.name!r}; "
            code += f"sys.exit(pkgutil.resolve_name({point.value.partition('[')[0].replace(' ', '')!r})())"
            lines[os.path.basename(point.name)] = [*start, "-I", "-c", code]
    folder.mkdir()
    for name, argv in (lines | {"python": start, "python3": start}).items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
        (folder / name).chmod(0o755)

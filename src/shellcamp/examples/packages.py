"""Choose the Python that a script runs on, and install the packages that its header lists.

The header is the script's `# /// script` block (PEP 723).

shellcamp's own Python is never changed. A script that needs more gets a virtual environment in the cache,
which uv makes if it is on the PATH, and pip otherwise.
"""

import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

import tomli_w
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder, file_lock
from shellcamp.examples.header import Header
from shellcamp.examples.host_runner import HostRunner

PACKAGE = Path(__file__).parents[1]
"""The folder of the package `shellcamp`."""


def site_folders() -> list[str]:
    """Return the folders in which this Python has its packages."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [path for path in sys.path if path in known and os.path.isdir(path)]


def fits_this_python(header: Header) -> bool:
    """Tell whether a script may run on the version of Python that shellcamp runs on."""
    return header.python.contains(platform.python_version().rstrip("+"), prereleases=True)


def all_installed(header: Header) -> bool:
    """Tell whether this Python is known to meet all of a script's requirements already."""
    for requirement in header.requirements:
        if requirement.marker and not requirement.marker.evaluate():
            continue
        # A version does not show where a package came from, or whether its extras are installed.
        if requirement.url or requirement.extras or _local_source(requirement, header):
            return False
        if not _has_version(requirement.name, requirement.specifier):
            return False
    return True


def _has_version(package: str, versions: SpecifierSet) -> bool:
    """Tell whether this Python has one of these versions of a package."""
    try:
        return versions.contains(importlib.metadata.version(package), prereleases=True)
    except importlib.metadata.PackageNotFoundError:
        return False


def pip_arguments(header: Header) -> list[str]:
    """Return the arguments of `pip install` for a script, with what pip can follow of its `[tool.uv]`.

    Any relative path among them is relative to the script's folder, so pip must run there.
    """
    options = []
    links = header.uv.get("find-links")
    if isinstance(links, list):
        options += [f"--find-links={link}" for link in links]
    if header.uv.get("no-index") is True:
        options.append("--no-index")
    if url := header.uv.get("index-url"):
        options.append(f"--index-url={url}")
    wanted = [_local_source(requirement, header) or str(requirement) for requirement in header.requirements]
    return [*options, "--", *wanted]


def _local_source(requirement: Requirement, header: Header) -> str:
    """Return the path that `[tool.uv.sources]` gives for a requirement, with its extras, or else ""."""
    sources = header.uv.get("sources")
    if not isinstance(sources, dict):
        return ""
    for name, source in sources.items():
        if canonicalize_name(name) == canonicalize_name(requirement.name) and isinstance(source, dict):
            if "path" not in source:
                return ""
            extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
            return os.path.join(".", f"{source['path']}{extras}")
    return ""


def python_for(header: Header, runner: HostRunner, folder: Path, *, with_shellcamp: bool) -> Path:
    """Return a Python that has what a script needs, or raise InputError if there can be none.

    `runner` runs the installers. `folder` is the script's own, and the runner works in a copy of it.
    `with_shellcamp` says that the script must also be able to import shellcamp.
    """
    fits = fits_this_python(header)
    if with_shellcamp and not fits:
        raise InputError(
            f"it needs shellcamp and Python {header.python}, and shellcamp is installed on "
            f"{platform.python_version()}"
        )
    if header.shellcamp and not _has_version("shellcamp", header.shellcamp.specifier):
        raise InputError(f"it needs {header.shellcamp}, which is not the version that is installed")
    if fits and (not header.requirements or (with_shellcamp and all_installed(header))):
        return Path(sys.executable)
    return _cached_venv(header, runner, folder, with_shellcamp) / "bin/python"


def _cached_venv(header: Header, runner: HostRunner, folder: Path, with_shellcamp: bool) -> Path:
    """Return a virtual environment for a script, which all scripts with the same needs share."""
    uv = shutil.which("uv")
    has_sources = "sources" in header.uv or any(requirement.url for requirement in header.requirements)
    # The same relative path means other packages in another folder.
    place = str(folder) if has_sources or "find-links" in header.uv else ""
    identity = (sys.executable, bool(uv), with_shellcamp, str(header.python), header.uv, place)
    digest = hashlib.sha256(repr((identity, pip_arguments(header))).encode()).hexdigest()[:16]
    venv = cache_folder() / "examples" / "environments" / digest
    venv.parent.mkdir(parents=True, exist_ok=True)
    ready = venv / "ready"
    with file_lock(venv.with_suffix(".lock")):
        is_ready = ready.exists() and (venv / "bin/python").exists()
        # Packages from a path or a URL are installed again each time, since their content may have changed.
        if is_ready and not has_sources:
            return venv
        if not is_ready:
            shutil.rmtree(venv, ignore_errors=True)
        ready.unlink(missing_ok=True)
        installed = (
            _install_with_uv(uv, venv, header, runner) if uv else _install_with_pip(venv, header, runner)
        )
        if not installed:
            raise InputError("its dependencies could not be installed")
        if with_shellcamp:
            _link_shellcamp(venv)
        ready.touch()
    return venv


def _link_shellcamp(venv: Path) -> None:
    """Let an environment import shellcamp and this Python's packages. Its own packages take precedence."""
    lines = [str(PACKAGE.parent), *(f"import site; site.addsitedir({path!a})" for path in site_folders())]
    site_packages = next(venv.glob("lib/*/site-packages"))
    (site_packages / "shellcamp.pth").write_text("\n".join(lines))


def _install_with_uv(uv: str, venv: Path, header: Header, runner: HostRunner) -> bool:
    """Install a script's requirements with uv, and tell whether that worked.

    uv is given a file beside the script that holds only a header, so that all of `[tool.uv]` applies.
    """
    python = sys.executable if fits_this_python(header) else header.python
    if not venv.exists() and runner.run([uv, "venv", "--quiet", "--no-project", f"--python={python}", venv]):
        raise InputError(f"uv could not make an environment on Python {python}")
    stand_in = runner.cwd / f".{venv.name}.py"
    stand_in.write_text(_header_without_shellcamp(header), "utf-8")
    try:
        return runner.run([uv, "sync", "--active", "--script", stand_in], {"VIRTUAL_ENV": str(venv)}) == 0
    finally:
        stand_in.unlink(missing_ok=True)


def _header_without_shellcamp(header: Header) -> str:
    """Write a header out again as a `# /// script` block, without the dependency on shellcamp."""
    uv_table = dict(header.uv)
    sources = uv_table.get("sources")
    if isinstance(sources, dict):
        uv_table["sources"] = {
            name: source for name, source in sources.items() if name.lower() != "shellcamp"
        }
    table: dict[str, Any] = {"dependencies": list(map(str, header.requirements)), "tool": {"uv": uv_table}}
    if header.python:
        table["requires-python"] = str(header.python)
    lines = ["/// script", *tomli_w.dumps(table).splitlines(), "///"]
    return "".join(f"# {line}\n" for line in lines)


def _install_with_pip(venv: Path, header: Header, runner: HostRunner) -> bool:
    """Install a script's requirements with pip, and tell whether that worked."""
    fits = fits_this_python(header)
    python = sys.executable if fits else _find_python(header.python)
    venv_python = str(venv / "bin/python")
    # This Python's pip is used if it can be, since putting pip into each environment is the slowest step.
    if fits and _has_version("pip", SpecifierSet(">=22.3")):
        create = [python, "-m", "venv", "--without-pip"]
        pip = [python, "-m", "pip", f"--python={venv_python}"]
    else:
        create = [python, "-m", "venv"]
        pip = [venv_python, "-m", "pip"]
    if not venv.exists() and runner.run([*create, venv]) != 0:
        return False
    if not header.requirements:
        return True
    return (
        runner.run([*pip, "install", "--disable-pip-version-check", "--no-input", *pip_arguments(header)])
        == 0
    )


def _find_python(wanted: SpecifierSet) -> str:
    """Return the first `python3.X` on the PATH that has one of the wanted versions."""
    for folder in os.get_exec_path():
        for path in sorted(Path(folder).glob("python3.*"), reverse=True):
            if re.fullmatch(r"python3\.\d+", path.name) and os.access(path, os.X_OK):
                output = subprocess.run([path, "-V"], capture_output=True, errors="replace").stdout
                version = re.match(r"Python (\d+\.\d+\.\d+)", output)
                if version and version[1] in wanted:
                    return str(path)
    raise InputError(f"it needs Python {wanted}, and PATH has none; install one, or uv")

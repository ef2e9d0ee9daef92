"""The Python that a script runs on."""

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

import tomli_w
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder, file_lock
from shellcamp.examples.header import Header
from shellcamp.examples.host_runner import HostRunner

PACKAGE = Path(__file__).parents[1]
_UNINSTALLED = "its dependencies could not be installed"


def sites() -> list[str]:
    """Where this Python has its packages."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [path for path in sys.path if path in known and os.path.isdir(path)]


def fits_this_python(header: Header) -> bool:
    return header.python.contains(platform.python_version().rstrip("+"), prereleases=True)


def is_installed(requirement: Requirement, header: Header) -> bool:
    if requirement.marker and not requirement.marker.evaluate():
        return True
    if requirement.url or requirement.extras or _source(requirement, header):
        return False
    try:
        return requirement.specifier.contains(importlib.metadata.version(requirement.name), prereleases=True)
    except importlib.metadata.PackageNotFoundError:
        return False


def pip_arguments(header: Header) -> list[str]:
    """With what pip can follow of `[tool.uv]`. Paths start at the script's folder."""
    links = header.uv.get("find-links")
    options = [f"--find-links={each}" for each in (links if isinstance(links, list) else ())]
    options += ["--no-index"] * (header.uv.get("no-index") is True)
    options += [f"--index-url={url}" for url in [header.uv.get("index-url")] if url]
    return [*options, "--", *(_source(each, header) or str(each) for each in header.requirements)]


def _source(requirement: Requirement, header: Header) -> str:
    sources = header.uv.get("sources")
    for name, source in sources.items() if isinstance(sources, dict) else ():
        if canonicalize_name(name) == canonicalize_name(requirement.name) and isinstance(source, dict):
            extras = f"[{','.join(sorted(requirement.extras))}]" * bool(requirement.extras)
            return os.path.join(".", f"{source['path']}{extras}") if "path" in source else ""
    return ""


def python_for(header: Header, job: HostRunner, folder: Path, *, with_shellcamp: bool) -> Path:
    """Raises InputError if there can be none. The job's folder is a copy of `folder`, the script's."""
    fits = fits_this_python(header)
    if with_shellcamp and not fits:
        raise InputError(
            f"it needs shellcamp and Python {header.python}, and shellcamp is installed on "
            f"{platform.python_version()}"
        )
    if header.shellcamp and not is_installed(Requirement(f"shellcamp{header.shellcamp.specifier}"), Header()):
        raise InputError(f"it needs {header.shellcamp}, which is not the version that is installed")
    enough = with_shellcamp and all(is_installed(each, header) for each in header.requirements)
    if fits and (enough or not header.requirements):
        return Path(sys.executable)
    uv = shutil.which("uv")
    local = "sources" in header.uv or any(each.url for each in header.requirements)
    # The same relative path means other packages in another folder.
    place = str(folder) if local or "find-links" in header.uv else ""
    identity = (sys.executable, bool(uv), with_shellcamp, str(header.python), header.uv, place)
    digest = hashlib.sha256(repr((identity, pip_arguments(header))).encode()).hexdigest()[:16]
    venv = cache_folder() / "examples" / "environments" / digest
    venv.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(venv.with_suffix(".lock")):
        if not (known := (venv / "ready").exists() and (venv / "bin/python").exists()):
            shutil.rmtree(venv, ignore_errors=True)
        if local or not known:  # A path may hold something else by now.
            (venv / "ready").unlink(missing_ok=True)
            if not (_with_uv(uv, venv, header, job) if uv else _with_pip(venv, header, job)):
                raise InputError(_UNINSTALLED)
            if with_shellcamp:  # After its own packages, which therefore win.
                lines = [str(PACKAGE.parent), *(f"import site; site.addsitedir({p!a})" for p in sites())]
                (next(venv.glob("lib/*/site-packages")) / "shellcamp.pth").write_text("\n".join(lines))
            (venv / "ready").touch()
    return venv / "bin/python"


def _with_uv(uv: str, venv: Path, header: Header, job: HostRunner) -> bool:
    """Through a block of the same place, so that all of `[tool.uv]` holds."""
    python = sys.executable if fits_this_python(header) else header.python
    if not venv.exists() and job.run([uv, "venv", "--quiet", "--no-project", f"--python={python}", venv]):
        raise InputError(f"uv could not make an environment on Python {python}")
    settings = dict(header.uv)
    if isinstance(sources := settings.get("sources"), dict):
        settings["sources"] = {name: each for name, each in sources.items() if name.lower() != "shellcamp"}
    table = {"dependencies": list(map(str, header.requirements)), "tool": {"uv": settings}}
    text = tomli_w.dumps(table | ({"requires-python": str(header.python)} if header.python else {}))
    block = job.cwd / f".{venv.name}.py"
    block.write_text("".join(f"# {line}\n" for line in ("/// script", *text.splitlines(), "///")), "utf-8")
    try:
        return not job.run([uv, "sync", "--active", "--script", block], {"VIRTUAL_ENV": str(venv)})
    finally:
        block.unlink(missing_ok=True)


def _with_pip(venv: Path, header: Header, job: HostRunner) -> bool:
    fits = fits_this_python(header)
    python = sys.executable if fits else _other_python(header.python)
    # Putting pip into each environment would take longer than most installs.
    borrowed = fits and is_installed(Requirement("pip>=22.3"), Header())
    if not venv.exists() and job.run([python, "-m", "venv", *["--without-pip"] * borrowed, venv]):
        return False
    own = venv / "bin/python"
    pip = [python, "-m", "pip", f"--python={own}"] if borrowed else [str(own), "-m", "pip"]
    install = [*pip, "install", "--disable-pip-version-check", "--no-input", *pip_arguments(header)]
    return not (header.requirements and job.run(install))


def _other_python(wanted: SpecifierSet) -> str:
    for folder in os.get_exec_path():
        for path in sorted(Path(folder).glob("python3.*"), reverse=True):
            if re.fullmatch(r"python3\.\d+", path.name) and os.access(path, os.X_OK):
                said = subprocess.run([path, "-V"], capture_output=True, errors="replace").stdout
                if (version := re.match(r"Python (\d+\.\d+\.\d+)", said)) and version[1] in wanted:
                    return str(path)
    raise InputError(f"it needs Python {wanted}, and PATH has none; install one, or uv")

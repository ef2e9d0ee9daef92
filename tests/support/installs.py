"""Pythons that hold only the records of packages, and other machines that are only other variables."""

import sys
import venv
from pathlib import Path

from tests.support.files import write_files


def make_python(folder, packages, modules=None):
    """Make a virtual environment with these versions of packages and these files, and return its Python."""
    folder = Path(folder).resolve()
    venv.create(folder, symlinks=True)
    records = {
        f"{name.replace('-', '_')}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"
        for name, version in packages.items()
    }
    site = folder / f"lib/python3.{sys.version_info.minor}/site-packages"
    write_files(site, records | (modules or {}))
    return str(folder / "bin/python")


def write_program(path, text):
    """Write an executable file, and return its full path."""
    write_files(".", {str(path): text})
    Path(path).chmod(0o755)
    return str(Path(path).resolve())


def make_vllm(folder, nccl, version="0.36.0"):
    """Make an install of vLLM with this version of NCCL, and return its program, which must never be run."""
    python = make_python(folder, {"vllm": version, "nvidia-nccl-cu13": nccl})
    return write_program(f"{folder}/bin/vllm", f"#!{python}\nraise SystemExit('vLLM was started')\n")

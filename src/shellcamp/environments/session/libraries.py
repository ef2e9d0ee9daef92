"""Code that a kernel gets only when a cell needs it, so that the others start fast."""

import asyncio
import base64
import functools
import importlib.util
import io
import zipfile
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.environments.session.kernel_client import source

_PACKAGES = {"pypdf": ("pypdf",), "openpyxl": ("openpyxl", "et_xmlfile")}
"""The packages of each library. They are pure Python, so they run from a zip file in any image."""


@functools.cache
def _packed(library: str) -> str:
    """Return a library's sources as a zip file in base64."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for package in _PACKAGES[library]:
            spec = importlib.util.find_spec(package)
            if spec is None or spec.origin is None:
                raise InputError(
                    f"read_file needs {package}, which is missing; install shellcamp with its dependencies"
                )
            folder = Path(spec.origin).parent
            for path in sorted(folder.rglob("*.py")):
                archive.writestr(str(path.relative_to(folder.parent)), path.read_bytes())
    return base64.b64encode(packed.getvalue()).decode()


async def order_for(name: str) -> dict[str, str]:
    """Return the answer to a kernel that asks for the code of this name."""
    if name == "readers":
        return {"text": source("readers")}
    if name in _PACKAGES:
        return {"text": await asyncio.to_thread(_packed, name)}
    return {"error": f"there is no library {name[:80]!r}"}

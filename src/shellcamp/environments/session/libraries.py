"""Code that a kernel gets only when a cell needs it, so that the others start fast."""

import asyncio
import base64
import functools
import importlib.util
import io
import zipfile
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.environments.session.channel import source


@functools.cache
def _pypdf() -> str:
    """It is pure Python, so it runs from a zip file under any image's interpreter."""
    spec = importlib.util.find_spec("pypdf")
    if spec is None or spec.origin is None:
        raise InputError(
            "reading a PDF needs pypdf, which is missing; install shellcamp with its dependencies"
        )
    folder, packed = Path(spec.origin).parent, io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path in sorted(folder.rglob("*.py")):
            archive.writestr(str(path.relative_to(folder.parent)), path.read_bytes())
    return base64.b64encode(packed.getvalue()).decode()


async def order_for(name: str) -> dict[str, str]:
    if name == "readers":
        return {"text": source("readers")}
    if name == "pypdf":
        return {"text": await asyncio.to_thread(_pypdf)}
    return {"error": f"there is no library {name[:80]!r}"}

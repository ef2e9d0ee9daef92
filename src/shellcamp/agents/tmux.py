"""Copy this machine's tmux, with all the libraries that it loads, into a sandbox whose image has none.

The agent Terminus-2 needs tmux, and a task may have no network to install it with.
"""

import functools
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from shellcamp.core.protocols import Sandbox
from shellcamp.sandbox import archives

_FOLDER = "/opt/shellcamp/tmux"
ON_PATH = f"PATH=$PATH:{_FOLDER}/bin; "
"""A prefix for a command, with which it finds the copy unless the image has a tmux of its own."""
# tmux will not start without a UTF-8 locale, and this C library may not be able to read the image's.
_LOCALE = Path("/usr/lib/locale/C.utf8/LC_CTYPE")
_START = f"""#!/bin/sh
LOCPATH={_FOLDER}/locale exec {_FOLDER}/lib/{{loader}} --library-path {_FOLDER}/lib \\
    {_FOLDER}/lib/tmux -f {_FOLDER}/conf "$@"
"""


_LOADER_LINE = re.compile(r"^\s*(?P<path>/\S*/(?P<name>ld-\S+)) ", re.M)
"""The line of ldd's output that names the dynamic loader."""
_LIBRARY_LINE = re.compile(r"^\s*([^/\s]+) => (/.*) \(0x", re.M)
"""A line of ldd's output with a library's name and path."""


@functools.cache
def _bundle() -> dict[str, tuple[bytes, int]] | None:
    """Return the content and mode of each file to copy, or None if this machine has no tmux to give."""
    program, ldd = shutil.which("tmux"), shutil.which("ldd")
    if not (program and ldd):
        return None
    listing = subprocess.run([ldd, program], capture_output=True, text=True, errors="replace").stdout
    loader = _LOADER_LINE.search(listing)
    if not loader:
        return None
    sources = {f"lib/{name}": path for name, path in _LIBRARY_LINE.findall(listing)}
    sources["lib/tmux"] = program
    sources[f"lib/{loader['name']}"] = loader["path"]
    if _LOCALE.exists():
        sources["locale/C.utf8/LC_CTYPE"] = str(_LOCALE)
    files = {name: Path(path).read_bytes() for name, path in sources.items()}
    files["bin/tmux"] = _START.format(loader=loader["name"]).encode()
    files["conf"] = b"set-environment -gu LOCPATH\n"
    return {name: (data, 0o755) for name, data in files.items()}


async def provide(sandbox: Sandbox) -> bool:
    """Copy tmux into the sandbox if it has none. Return whether `tmux` now runs there, after `ON_PATH`."""

    async def runs() -> bool:
        result = await sandbox.exec(f"{ON_PATH}tmux -V", timeout=60)
        return result.exit_code == 0

    if await runs():
        return True
    bundle = _bundle()
    if not bundle:
        return False
    with suppress(OSError), archives.pack_files(bundle) as file:
        await sandbox.put(file, _FOLDER)
    return await runs()

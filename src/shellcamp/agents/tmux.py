"""This machine's tmux, with all that it loads, for an image that has none."""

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
# tmux will not start without a UTF-8 locale, and this C library may not be able to read the image's.
_LOCALE = Path("/usr/lib/locale/C.utf8/LC_CTYPE")
_START = f"""#!/bin/sh
LOCPATH={_FOLDER}/locale exec {_FOLDER}/lib/{{loader}} --library-path {_FOLDER}/lib \\
    {_FOLDER}/lib/tmux -f {_FOLDER}/conf "$@"
"""


@functools.cache
def _bundle() -> dict[str, tuple[bytes, int]] | None:
    if not ((program := shutil.which("tmux")) and (ldd := shutil.which("ldd"))):
        return None
    listing = subprocess.run([ldd, program], capture_output=True, text=True, errors="replace").stdout
    if not (loader := re.search(r"^\s*(/\S*/(ld-\S+)) ", listing, re.M)):
        return None
    sources = {
        f"lib/{name}": path for name, path in re.findall(r"^\s*([^/\s]+) => (/.*) \(0x", listing, re.M)
    }
    sources |= {"lib/tmux": program, f"lib/{loader[2]}": loader[1]}
    sources |= {"locale/C.utf8/LC_CTYPE": str(_LOCALE)} if _LOCALE.exists() else {}
    files = {name: Path(path).read_bytes() for name, path in sources.items()}
    files |= {"bin/tmux": _START.format(loader=loader[2]).encode(), "conf": b"set-environment -gu LOCPATH\n"}
    return {name: (data, 0o755) for name, data in files.items()}


async def provide(sandbox: Sandbox) -> bool:
    """Does `tmux` run there now, after `ON_PATH`?"""

    async def runs() -> bool:
        return not (await sandbox.exec(f"{ON_PATH}tmux -V", timeout=60)).exit_code

    if await runs():
        return True
    if not (bundle := _bundle()):
        return False
    with suppress(OSError), archives.pack_files(bundle) as file:
        await sandbox.put(file, _FOLDER)
    return await runs()

"""Did a file come from a package manager? Judged by the checksums that dpkg and pip recorded."""

import base64
import csv
import hashlib
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from shellcamp.core.protocols import Sandbox
from shellcamp.sandbox import archives

_ALIASES = {"dash": "sh", "bash": "sh", "gawk": "awk", "mawk": "awk", "nodejs": "node", "py.test": "pytest"}


def family(path: str) -> str:
    """python, python3 and python3.12 are one program."""
    name = posixpath.basename(path)
    return _ALIASES.get(name, re.sub(r"[-\d.]+$", "", name))


class Provenance:
    def __init__(self, sandbox: Sandbox, written: Collection[str]) -> None:
        self._sandbox, self._written = sandbox, written
        self._pip: dict[str, set[str]] | None = None
        self._dpkg: dict[str, set[str]] | None = None

    async def vouches(self, path: str, data: bytes) -> bool:
        """The name must match too, or a copy of `true` would pass for `python`."""
        if self._pip is None:
            self._pip = await self._read_pip()
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        if family(path) in self._pip.get(f"sha256={digest}", ()):
            return True
        if self._dpkg is None:
            self._dpkg = await self._read_dpkg()
        return family(path) in self._dpkg.get(hashlib.md5(data, usedforsecurity=False).hexdigest(), ())

    async def _read_pip(self) -> dict[str, set[str]]:
        names = defaultdict(set)
        for record in self._written:
            if record.endswith(".dist-info/RECORD"):
                # One installed from a folder may be the agent's own. `pip install -e` needs only its .pth.
                local = record.removesuffix("RECORD") + "direct_url.json" in self._written
                with suppress(OSError, csv.Error):
                    for row in csv.reader(
                        (await self._sandbox.read(record)).decode(errors="replace").splitlines()
                    ):
                        if len(row) > 1 and (not local or row[0].endswith(".pth")):
                            names[row[1]].add(family(row[0]))
        return names

    async def _read_dpkg(self) -> dict[str, set[str]]:
        names = defaultdict(set)
        with suppress(OSError):  # Configuration files are listed apart.
            status = (await self._sandbox.read("/var/lib/dpkg/status")).decode(errors="replace")
            for path, digest in re.findall(r"^ (/\S+) ([0-9a-f]{32})\b", status, re.M):
                names[digest].add(family(path))
        with suppress(OSError, tarfile.TarError), archives.scratch_file() as file:
            await self._sandbox.get("/var/lib/dpkg/info", file)
            file.seek(0)
            with tarfile.TarFile(fileobj=file) as archive:
                for member in archive:
                    if (
                        member.name.endswith(".md5sums")
                        and member.isreg()
                        and (sums := archive.extractfile(member))
                    ):
                        for line in sums.read(1 << 24).decode(errors="replace").splitlines():
                            names[line[:32]].add(family(line[34:]))
        return names

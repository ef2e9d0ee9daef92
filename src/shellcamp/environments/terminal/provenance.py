"""Tell whether a file came from a package manager, by the checksums that pip and dpkg have recorded.

An agent may install or upgrade Python or pytest. That writes the same paths as tampering with them does.
"""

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
_CONFIGURATION_FILE = re.compile(r"^ (/\S+) ([0-9a-f]{32})\b", re.M)
"""Matches a line of dpkg's status file that gives the path and the MD5 sum of a configuration file."""
_MAX_LIST_BYTES = 1 << 24


def program_family(path: str) -> str:
    """Return the name that all variants of a program share, such as `python` for /usr/bin/python3.12."""
    name = posixpath.basename(path)
    return _ALIASES.get(name, re.sub(r"[-\d.]+$", "", name))


class Provenance:
    """Looks files up in one sandbox's records of installed packages, which it reads when first asked."""

    def __init__(self, sandbox: Sandbox, written: Collection[str]) -> None:
        self._sandbox = sandbox
        self._written = written
        # Each maps a checksum to the program families of the files that have it.
        self._pip: dict[str, set[str]] | None = None
        self._dpkg: dict[str, set[str]] | None = None

    async def is_from_package(self, path: str, data: bytes) -> bool:
        """Tell whether a package has a file with this content and this name.

        The name must match too, or a copy of `true` would pass for `python`.
        """
        family = program_family(path)
        if self._pip is None:
            self._pip = await self._read_pip()
        sha256 = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        if family in self._pip.get(f"sha256={sha256}", ()):
            return True
        if self._dpkg is None:
            self._dpkg = await self._read_dpkg()
        md5 = hashlib.md5(data, usedforsecurity=False).hexdigest()
        return family in self._dpkg.get(md5, ())

    async def _read_pip(self) -> dict[str, set[str]]:
        """Read the RECORD files of the Python packages that were installed during the rollout."""
        families = defaultdict(set)
        for record in self._written:
            if not record.endswith(".dist-info/RECORD"):
                continue
            # A package from a folder may be the agent's own. Only the .pth of `pip install -e` counts there.
            is_local = record.removesuffix("RECORD") + "direct_url.json" in self._written
            with suppress(OSError, csv.Error):
                text = (await self._sandbox.read(record)).decode(errors="replace")
                for row in csv.reader(text.splitlines()):  # A row has a path, a checksum and a size.
                    if len(row) > 1 and (not is_local or row[0].endswith(".pth")):
                        families[row[1]].add(program_family(row[0]))
        return families

    async def _read_dpkg(self) -> dict[str, set[str]]:
        """Read dpkg's checksums. Those of configuration files are kept apart, in its status file."""
        families = defaultdict(set)
        with suppress(OSError):
            status = (await self._sandbox.read("/var/lib/dpkg/status")).decode(errors="replace")
            for path, md5 in _CONFIGURATION_FILE.findall(status):
                families[md5].add(program_family(path))
        with suppress(OSError, tarfile.TarError), archives.scratch_file() as file:
            await self._sandbox.get("/var/lib/dpkg/info", file)
            file.seek(0)
            with tarfile.TarFile(fileobj=file) as archive:
                for member in archive:
                    for line in _checksum_lines(archive, member):
                        md5, path = line[:32], line[34:]
                        families[md5].add(program_family(path))
        return families


def _checksum_lines(archive: tarfile.TarFile, member: tarfile.TarInfo) -> list[str]:
    """Return the lines of one of dpkg's lists of checksums, or none if the member is no such list."""
    if not (member.name.endswith(".md5sums") and member.isreg()):
        return []
    file = archive.extractfile(member)
    return file.read(_MAX_LIST_BYTES).decode(errors="replace").splitlines() if file else []

"""What this host can do, found by trying."""

import asyncio
import importlib.metadata
import os
import shutil
import time
from pathlib import Path

from shellcamp.core.errors import ShellcampError
from shellcamp.core.records import Limits, Record
from shellcamp.sandbox.images import cache_folder, host_image
from shellcamp.sandbox.native import NativeSandbox

_CURRICULUM_PROGRAMS = ("git", "pgrep", "tar", "gzip", "sed", "grep", "sha256sum")
_SYSCTLS = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}
"""Each with the value that forbids user namespaces, and one that allows them."""


class Check(Record):
    name: str
    ok: bool
    detail: str
    required: bool = False


def doctor() -> list[Check]:
    return [*asyncio.run(_sandbox()), _training(), _resources()]


async def _sandbox() -> list[Check]:
    try:
        sandbox = NativeSandbox(host_image(), Limits())
        try:
            started = time.monotonic()
            await sandbox.start()
            took = time.monotonic() - started
            found = await sandbox.exec(
                f"for p in {' '.join(_CURRICULUM_PROGRAMS)}; do hash $p || echo $p; done 2>&-"
            )
        finally:
            await sandbox.close()
        if found.exit_code:
            raise ShellcampError(found.output.strip())
    except (ShellcampError, OSError) as error:
        problem = str(error).removesuffix("; run `shellcamp doctor`")
        return [Check(name="native sandbox", ok=False, detail=problem + _remedy(problem), required=True)]
    missing = ", ".join(found.output.split())
    return [
        Check(name="native sandbox", ok=True, detail=f"started in {took * 1000:.0f} ms", required=True),
        Check(
            name="host image",
            ok=not missing,
            detail=f"the curriculum needs {missing}; run `make system`"
            if missing
            else "can run the curriculum",
        ),
    ]


def _remedy(problem: str) -> str:
    if "is not installed" in problem or "needs Linux" in problem:
        return ""
    for name, (forbids, allows) in _SYSCTLS.items():
        path = Path("/proc/sys", name.replace(".", "/"))
        if path.exists() and path.read_text().strip() == forbids:
            return f"; an administrator can allow user namespaces with `sysctl -w {name}={allows}`"
    return "; it needs Linux 5.11+ with user namespaces, which containers usually forbid"


def _training() -> Check:
    try:
        versions = [
            f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")
        ]
    except importlib.metadata.PackageNotFoundError as error:
        detail = f"{error.name} is missing; install shellcamp with its `train` extra"
        return Check(name="local models", ok=False, detail=detail)
    return Check(name="local models", ok=True, detail=", ".join(versions))


def _resources() -> Check:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    cache = cache_folder()
    disk = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free / 1e9
    detail = f"{os.cpu_count()} cores, {memory:.0f} GB of memory, {disk:.0f} GB free for {cache}"
    ok = memory >= 6 and disk >= 2
    return Check(
        name="resources", ok=ok, detail=detail if ok else f"{detail}; the quickstart wants 6 and 2 GB"
    )

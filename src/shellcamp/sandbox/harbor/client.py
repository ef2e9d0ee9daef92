"""Run scripts in one of Harbor's environments and copy files, and tell who is to blame when that fails.

Harbor is a framework for agent benchmarks, and its environments are sandboxes, usually at a cloud provider. A
failure of the provider is a SandboxError, which makes the rollout an error. A sandbox that the provider
reaches but that no longer works is `SandboxDamaged`, which is the agent's doing and scores zero.
"""

import asyncio
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from typing import IO, Any

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.base import TRANSFER_SECONDS
from shellcamp.sandbox.harbor.worker import Worker
from shellcamp.sandbox.images.image import SYSTEM_PATH

STAGING_FOLDER = "/.relay"
"""The folder in the sandbox where files wait on their way in and out."""
MAX_SCRIPT_BYTES = 32_000
"""The size of the largest script that is sent as a command. Some providers limit a command to twice that."""
_RETRY_PAUSES = (0.1, 1, None)
"""The seconds to wait after each try that fails. None marks the last try."""
_CANNOT_RUN_CODES = (126, 127, 128, 254)
"""The exit codes that a container runtime or bash gives when bash is gone, or no more processes may start."""


class SandboxDamaged(OSError):
    """The sandbox is there, but cannot run a script."""


class EnvironmentClient:
    """The connection to one environment in Harbor's worker. `label` names the back end in messages."""

    def __init__(self, worker: Worker, label: str) -> None:
        self.name = f"shellcamp-{os.urandom(8).hex()}"
        self.worker = worker
        self.label = label
        self.fault: SandboxError | None = None
        """The provider's first failure. After it, nothing that the sandbox does can be trusted."""
        self.destroyed = False
        """Whether the sandbox was deleted because one of its commands could not be killed."""

    def _record_fault(self, reason: object) -> SandboxError:
        if self.fault is None:
            self.fault = SandboxError(f"{self.label} failed: {reason}")
        return self.fault

    async def call(self, operation: str, **arguments: Any) -> Any:
        """Call a function of `inside/environments.py` on this environment, with retries."""
        for pause in _RETRY_PAUSES:
            if self.fault:
                raise self.fault
            if self.destroyed:
                raise SandboxDamaged("a command could not be ended, so the sandbox was deleted")
            try:
                return await self.worker.call(
                    f"environments.{operation}", name=self.name, seconds=TRANSFER_SECONDS, **arguments
                )
            except SandboxError as error:
                if pause is None or self.worker.failure:
                    raise self._record_fault(error) from error
                await asyncio.sleep(pause)

    async def run(self, script: str, user: str | None = "root", cwd: str | None = "/") -> tuple[int, str]:
        """Run a bash script, and return its exit code and its output.

        The script must do no harm if it runs twice, since a lost answer is asked for again, also by the
        providers' SDKs. It runs with the system's PATH, and finds the image's own in `$_path`.
        """
        data = script.encode(errors="surrogateescape")
        if len(data) > MAX_SCRIPT_BYTES or not script.isascii():
            return await self._run_from_file(data, user, cwd)
        # A random word is printed before and after the output. That shows that the script finished, and sets
        # its output apart from anything that the provider adds.
        mark = os.urandom(8).hex()
        framed = (
            f'unset _RUN; _path=$PATH; PATH={SYSTEM_PATH}; echo {mark}\n({script}\n) 2>&1; echo "{mark} $?"'
        )
        for pause in _RETRY_PAUSES:
            exit_code, output = await self.call("run", script=framed, cwd=cwd, user=user)
            answer = re.search(rf"{mark}\r?\n(?P<output>.*){mark} (?P<exit_code>\d+)", output, re.DOTALL)
            if answer:
                return int(answer["exit_code"]), answer["output"]
            await asyncio.sleep(pause or 0)
        reason = " ".join(output.replace(mark, "").split())[-500:]
        if user != "root":
            # This raises if the provider has failed. If it works as root, the user's account is broken.
            await self.run(":")
        elif exit_code not in _CANNOT_RUN_CODES and mark not in output:
            raise self._record_fault(reason or f"a command ended with {exit_code} and no output")
        raise SandboxDamaged(reason)

    async def _run_from_file(self, script: bytes, user: str | None, cwd: str | None) -> tuple[int, str]:
        with tempfile.TemporaryFile() as file:
            file.write(script)
            path = await self.upload(file)
        try:
            return await self.run(f". {path}", user, cwd)
        finally:
            await self.run(f"rm -f {path}")

    async def upload(self, file: IO[bytes]) -> str:
        """Copy a file into the sandbox's staging folder, and return its path there."""
        target = f"{STAGING_FOLDER}/{os.urandom(8).hex()}"
        with tempfile.NamedTemporaryFile(dir=self.worker.folder) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fchmod(copy.fileno(), 0o644)
            await self._transfer(
                "upload", copy.name, target, probe=f"head -c {copy.tell()} /dev/zero >{target}"
            )
        return target

    async def download(self, source: str, file: IO[bytes]) -> None:
        """Copy a regular file of the sandbox into `file`."""
        with tempfile.TemporaryDirectory(dir=self.worker.folder) as folder:
            target = Path(folder, "file")
            await self._transfer("download", source, str(target), probe=f"[ -f {source} ]")
            if not stat.S_ISREG(target.lstat().st_mode):  # A link would lead to the host's files.
                raise SandboxDamaged(f"{source} was replaced")
            with target.open("rb") as copy:
                shutil.copyfileobj(copy, file)

    async def _transfer(self, operation: str, source: str, target: str, probe: str) -> None:
        """Upload or download a file, and find out who is to blame if that fails.

        `probe` is a script that does only the sandbox's side of the transfer, such as writing as many bytes.
        If it fails too, the sandbox is to blame and not the provider. Its disk may be full, for example.
        """
        try:
            await self.call(operation, source=source, target=target)
        except SandboxError as error:
            self.fault = None
            exit_code, output = await self.run(probe)
            if exit_code:
                raise SandboxDamaged(output.strip()) from error
            self.fault = error
            raise

"""Scripts and files to one of Harbor's environments, with the provider's faults told apart."""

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

FILES = "/.relay"
"""Where files wait on their way in and out."""
ROOT = "root"
INLINE_BYTES = 32_000
"""Of a script. Some providers limit a command to twice that."""
_WAITS = (0.1, 1, None)
_CANNOT_RUN = (126, 127, 128, 254)
"""What a runtime or bash gives when bash is gone, or no more processes may start."""


class SandboxDamaged(OSError):
    """The sandbox is there, and cannot run a script."""


class EnvironmentClient:
    def __init__(self, worker: Worker, label: str) -> None:
        self.name = f"shellcamp-{os.urandom(8).hex()}"
        self.worker, self.label = worker, label
        self.fault: SandboxError | None = None
        """Once there is one, nothing that the sandbox does can be trusted."""
        self.given_up = False

    def _failed(self, reason: object) -> SandboxError:
        self.fault = self.fault or SandboxError(f"{self.label} failed: {reason}")
        return self.fault

    async def call(self, operation: str, **arguments: Any) -> Any:
        for wait in _WAITS:
            if self.fault:
                raise self.fault
            if self.given_up:
                raise SandboxDamaged("a command could not be ended, so the sandbox was deleted")
            try:
                return await self.worker.call(
                    f"environments.{operation}", name=self.name, seconds=TRANSFER_SECONDS, **arguments
                )
            except SandboxError as error:
                if wait is None or self.worker.failure:
                    raise self._failed(error) from error
                await asyncio.sleep(wait)

    async def run(self, script: str, user: str | None = ROOT, cwd: str | None = "/") -> tuple[int, str]:
        """The script must do no harm if it runs twice: lost answers are asked for again, also by SDKs."""
        if len(data := script.encode(errors="surrogateescape")) > INLINE_BYTES or not script.isascii():
            with tempfile.TemporaryFile() as file:
                file.write(data)
                path = await self.upload(file)
            try:
                return await self.run(f". {path}", user, cwd)
            finally:
                await self.run(f"rm -f {path}")
        mark = os.urandom(8).hex()
        framed = (
            f'unset _RUN; _path=$PATH; PATH={SYSTEM_PATH}; echo {mark}\n({script}\n) 2>&1; echo "{mark} $?"'
        )
        for wait in _WAITS:
            code, output = await self.call("run", script=framed, cwd=cwd, user=user)
            if hit := re.search(rf"{mark}\r?\n(.*){mark} (\d+)", output, re.S):
                return int(hit[2]), hit[1]
            await asyncio.sleep(wait or 0)
        complaint = " ".join(output.replace(mark, "").split())[-500:]
        if user != ROOT:
            await self.run(":")  # If that works, the user is the trouble.
        elif code not in _CANNOT_RUN and mark not in output:
            raise self._failed(complaint or f"a command ended with {code} and no output")
        raise SandboxDamaged(complaint)

    async def upload(self, file: IO[bytes]) -> str:
        """Returns its path in the sandbox."""
        target = f"{FILES}/{os.urandom(8).hex()}"
        with tempfile.NamedTemporaryFile(dir=self.worker.folder) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fchmod(copy.fileno(), 0o644)
            await self._transfer("upload", copy.name, target, f"head -c {copy.tell()} /dev/zero >{target}")
        return target

    async def download(self, source: str, file: IO[bytes]) -> None:
        with tempfile.TemporaryDirectory(dir=self.worker.folder) as folder:
            await self._transfer("download", source, str(target := Path(folder, "file")), f"[ -f {source} ]")
            if not stat.S_ISREG(target.lstat().st_mode):  # A link would lead to the host's files.
                raise SandboxDamaged(f"{source} was replaced")
            with target.open("rb") as copy:
                shutil.copyfileobj(copy, file)

    async def _transfer(self, operation: str, source: str, target: str, possible: str) -> None:
        """If the script `possible` fails too, the sandbox is at fault: its disk may be full."""
        try:
            await self.call(operation, source=source, target=target)
        except SandboxError as error:
            self.fault = None
            code, complaint = await self.run(possible)
            if code:
                raise SandboxDamaged(complaint.strip()) from error
            self.fault = error
            raise

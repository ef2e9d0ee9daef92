"""What the back ends do in the same way."""

import asyncio
import errno
import posixpath
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.files import cache_folder
from shellcamp.core.protocols import Process
from shellcamp.core.records import Result
from shellcamp.core.task import MAIN, Container
from shellcamp.sandbox import archives
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.python import FIXED_HASH_SEED
from shellcamp.sandbox.network import Rule
from shellcamp.sandbox.pipes import Pipes
from shellcamp.sandbox.processes import ProcessInfo

REWARD_FILES = ("reward.json", "reward.txt")
WITNESS = "/logs/.witness"
"""The folder of the code that watches the verifier. Like the tests, it is there only for the verifier."""
JOURNAL = f"{WITNESS}/journal"
"""The file in which the verifier's witness writes down what it sees. `verify` returns it with the rewards."""
PEEKED = "peeked"
"""The record that a back end adds to the journal if the tests were read before the verifier started."""
LOG_FOLDERS = "/logs/agent /logs/artifacts /logs/verifier"
_GRADER = f"/tests /logs/verifier {WITNESS}"
RESET = f"rm -rf {_GRADER} && mkdir -p {_GRADER} && chmod 777 /logs/verifier"
# One that came with the image may lack its run bits, and a few read the log that Harbor keeps of them.
TEST_SCRIPT = """
_t=/tests/test.sh _log=/logs/verifier/test-stdout.txt
[ -x $_t ] || chmod +x $_t || exec $BASH $_t
read -rd '' _text <$_t
[[ ${_text//"tee $_log"} = *test-stdout.txt* ]] || exec $_t
$_t >$_log 2>&1; cat $_log
"""
MAX_READ_BYTES = 64 << 20
TRANSFER_SECONDS = 600
IDLE = "trap '' CHLD; exec sleep infinity"
"""The command that an ENTRYPOINT is given. Ignoring SIGCHLD reaps orphans, and marks it."""
_ENTRY_SECONDS, _SERVICE_SECONDS = 10, 1
_PACKAGES = "/opt/shellcamp"


@dataclass(frozen=True)
class SandboxSpec:
    image: Image
    container: Container = field(default_factory=Container)
    """Its `env` already holds the host's values."""
    processes: int = 2048
    storage_mb: int = 10240
    """For a task that names none."""
    project: dict[str, Any] | None = None
    """A Compose model, whose images are in `services`."""
    services: Mapping[str, Image] = field(default_factory=dict)
    allowed: tuple[Rule, ...] = ()
    """The firewall's rules that come before those that close the private ranges."""
    network_image: Image | None = None
    """On Docker, the image of the containers that hold the network and its firewall."""

    @property
    def images(self) -> list[Image]:
        own = list(self.services.values()) or [self.image]
        return [*own, self.network_image] if self.network_image else own

    def with_mounts(self, folders: Mapping[str, str]) -> "SandboxSpec":
        """With more of the host's folders, read-only in the main container."""
        image = self.image.model_copy(update={"read_only": self.image.read_only | dict(folders)})
        return replace(self, image=image, services={**self.services, MAIN: image} if self.services else {})


class BaseSandbox(ABC):
    notes: Sequence[str] = ()

    def __init__(self, spec: SandboxSpec) -> None:
        self._spec, self._image, self._limits = spec, spec.image, spec.container.limits
        self.workdir = spec.container.workdir or spec.image.workdir
        self.warnings = [note for image in spec.images for note in image.notes]
        self.env = spec.image.env | spec.container.env
        self.healthcheck = None if spec.project else spec.image.healthcheck  # Compose waits by itself.
        self._streams: set[Pipes] = set()
        self._cleanup = AsyncExitStack()

    @abstractmethod
    async def _launch(self, argv: Sequence[str], env: Mapping[str, str], user: str | None) -> Process: ...

    @abstractmethod
    async def _check_alive(self) -> None: ...

    @abstractmethod
    async def processes(self) -> Mapping[int, ProcessInfo]: ...

    @abstractmethod
    async def signal(self, pids: Collection[int], name: str) -> None: ...

    @abstractmethod
    async def put(self, archive: IO[bytes], folder: str) -> None: ...

    @abstractmethod
    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None: ...

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def _bash(self, command: str) -> list[str]:
        # Not through PATH, which the task may have set and the agent may have added a bash to.
        return [self._image.bash, "-c", f"exec </dev/null 2>&1; {command}", "bash"]

    async def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> Process:
        program = self._image.bash if argv[0] == "bash" else argv[0]
        return await self._launch([program, *argv[1:]], env or {}, user)

    async def spawn_python(self, package: Path, arguments: Sequence[str]) -> Process:
        for file in package.glob("*.py"):
            await self.write(f"{_PACKAGES}/{package.name}/{file.name}", file.read_bytes())
        argv = ["python3", "-BP", "-m", package.name, *arguments]
        return await self.spawn(argv, env=FIXED_HASH_SEED | {"PYTHONPATH": _PACKAGES})

    async def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        service: str = MAIN,
    ) -> Result:
        if service != MAIN:
            return await self._exec_in_service(service, command, timeout, user)
        return await self._finish(await self._launch(self._bash(command), env or {}, user), timeout)

    async def _exec_in_service(
        self, service: str, command: str, timeout: float | None, user: str | None
    ) -> Result:
        raise InputError(f"the service {service!r} needs --sandbox docker")

    async def lingering(self) -> bool:
        return False

    async def _finish(self, process: Process, timeout: float | None) -> Result:
        try:
            async with asyncio.timeout(timeout):
                code = await process.wait()
        except TimeoutError:
            await process.kill()
            return Result(output=process.take_output(), exit_code=124, timed_out=True)
        except asyncio.CancelledError:
            await process.kill(jobs=False)
            raise
        if code:
            await self._check_alive()
        return Result(output=process.take_output(), exit_code=code)

    async def _await_entrypoint(self) -> None:
        """Until it has handed over to its command. One that never does is a service itself."""
        deadline = time.monotonic() + _ENTRY_SECONDS
        while time.monotonic() < deadline:
            await self._check_alive()
            table = await self.processes()
            idle = {
                pid for pid, each in table.items() if each.name == b"sleep" and each.ignores(signal.SIGCHLD)
            }
            if idle:
                if table.keys() - idle - {1}:  # Tasks count on the time that Docker's start takes.
                    await asyncio.sleep(_SERVICE_SECONDS)
                return
            await asyncio.sleep(0.02)

    async def read(self, path: str) -> bytes:
        with archives.scratch_file() as file:
            await self.get(path, file)
            if (data := archives.only_file(file, MAX_READ_BYTES)) is None:
                raise OSError(errno.EINVAL, f"Not a regular file of at most {MAX_READ_BYTES >> 20} MiB", path)
        return data

    async def _read_rewards(self) -> dict[str, bytes]:
        files = {}
        for name in REWARD_FILES:
            with suppress(OSError):
                files[name] = await self.read(f"/logs/verifier/{name}")
        with suppress(OSError):
            files[JOURNAL] = await self.read(JOURNAL)
        return files

    async def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        folder, name = posixpath.split(self._absolute(path))
        with archives.pack_bytes(name, data, mode) as file:
            await self.put(file, folder)

    async def close(self) -> None:
        try:
            await self._cleanup.aclose()
        finally:
            for each in list(self._streams):
                each.close()


def disk_full_error() -> SandboxError:
    """Make the error for a host whose disk has no room left, which is never the agent's fault."""
    return SandboxError(f"the disk of {cache_folder()} ran full; make room, or set SHELLCAMP_CACHE")

"""What the back ends share: the spec of a sandbox, the verifier's paths and scripts, and a base class.

A spec (`SandboxSpec`) holds all that is needed to start a sandbox. The verifier is a task's test.sh, and the
witness is our code that runs beside it and records evidence of cheating. The paths below /logs and /tests are
those of Harbor, the benchmark framework whose task format we read.
"""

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
from shellcamp.sandbox.processes import EXIT_TIMED_OUT, INIT_PID, ProcessInfo

REWARD_FILES = ("reward.json", "reward.txt")
"""The files in /logs/verifier to which a verifier may write its reward."""
WITNESS = "/logs/.witness"
"""The folder of the code that watches the verifier. Like the tests, it is there only for the verifier."""
JOURNAL = f"{WITNESS}/journal"
"""The file in which the verifier's witness writes down what it sees. `verify` returns it with the rewards."""
PEEKED = "peeked"
"""The record that a back end adds to the journal if the tests were read before the verifier started."""
LOG_FOLDERS = "/logs/agent /logs/artifacts /logs/verifier"
"""The folders that Harbor's tasks expect to be writable, as words for a shell command."""
_VERIFIER_FOLDERS = f"/tests /logs/verifier {WITNESS}"
RESET = f"rm -rf {_VERIFIER_FOLDERS} && mkdir -p {_VERIFIER_FOLDERS} && chmod 777 /logs/verifier"
"""The shell command that empties the verifier's folders."""
TEST_SCRIPT = """
_t=/tests/test.sh _log=/logs/verifier/test-stdout.txt
[ -x $_t ] || chmod +x $_t || exec $BASH $_t
read -rd '' _text <$_t
[[ ${_text//"tee $_log"} = *test-stdout.txt* ]] || exec $_t
$_t >$_log 2>&1; cat $_log
"""
"""The script that runs a task's test.sh.

A test.sh that came with the image may not be executable yet. Harbor logs a test.sh's output in
test-stdout.txt, and a few tasks read that file. So the output is sent there too if test.sh names the file,
unless it only writes to it with `tee`.
"""
IDLE = "trap '' CHLD; exec sleep infinity"
"""The command that keeps a container alive, and that an image's ENTRYPOINT is given to run.

It ignores SIGCHLD, so the kernel removes its ended children and leaves no zombies. The ignored signal also
tells this `sleep` from any other.
"""
BASH_PREAMBLE = "exec </dev/null 2>&1; "
"""The start of each command that `exec` runs. It takes away stdin, and merges stderr into stdout."""
MAX_READ_BYTES = 64 << 20
"""The size of the largest file that `read` returns."""
TRANSFER_SECONDS = 600
"""The time limit for copying files into or out of a sandbox."""
_ENTRYPOINT_SECONDS = 10
_SERVICE_START_SECONDS = 1
_PACKAGES_FOLDER = "/opt/shellcamp"


@dataclass(frozen=True)
class SandboxSpec:
    """All that a back end needs in order to start a sandbox, with every image already pulled or built."""

    image: Image
    """The image of the main container, in which the agent works."""
    container: Container = field(default_factory=Container)
    """What the task asks for. References to the host's variables in its `env` are already filled in."""
    processes: int = 2048
    """The limit on the number of processes and threads."""
    storage_mb: int = 10240
    """The disk limit for a task that sets none."""
    project: dict[str, Any] | None = None
    """The content of a Compose file, if the sandbox has several containers."""
    services: Mapping[str, Image] = field(default_factory=dict)
    """The image of each service of `project`."""
    allowed: tuple[Rule, ...] = ()
    """Firewall rules that open private addresses. They come before the rules that close those ranges."""
    network_image: Image | None = None
    """On Docker, the image of the containers that hold the network and its firewall."""

    @property
    def images(self) -> list[Image]:
        """List the images of all the sandbox's containers."""
        images = list(self.services.values()) or [self.image]
        if self.network_image:
            images.append(self.network_image)
        return images

    def with_mounts(self, folders: Mapping[str, str]) -> "SandboxSpec":
        """Add read-only mounts to the main container. `folders` has the host's folders by mount point."""
        image = self.image.model_copy(update={"read_only": self.image.read_only | dict(folders)})
        services = {**self.services, MAIN: image} if self.services else {}
        return replace(self, image=image, services=services)


class BaseSandbox(ABC):
    """The part of the `Sandbox` protocol that every back end implements in the same way.

    A subclass registers with `_cleanup` whatever `close` must undo. It is also the `ProcessControl` through
    which its commands are killed.
    """

    notes: Sequence[str] = ()

    def __init__(self, spec: SandboxSpec) -> None:
        self._spec = spec
        self._image = spec.image
        self._limits = spec.container.limits
        self.workdir = spec.container.workdir or spec.image.workdir
        self.warnings = [note for image in spec.images for note in image.notes]
        self.env = spec.image.env | spec.container.env
        self.healthcheck = None if spec.project else spec.image.healthcheck  # Compose waits by itself.
        self._streams: set[Pipes] = set()
        self._image_tests: IO[bytes] | None = None
        self._cleanup = AsyncExitStack()

    # What each back end provides.

    @abstractmethod
    async def _launch(self, argv: Sequence[str], env: Mapping[str, str], user: str | None) -> Process:
        """Start a program in the main container."""

    @abstractmethod
    async def _check_alive(self) -> None:
        """Raise an error if the sandbox has failed in a way for which the agent is not to blame."""

    @abstractmethod
    async def processes(self) -> Mapping[int, ProcessInfo]:
        """Return the living processes, by their pids inside the sandbox."""

    @abstractmethod
    async def signal(self, pids: Collection[int], name: str) -> None:
        """Send processes a signal, such as `KILL`."""

    @abstractmethod
    async def put(self, archive: IO[bytes], folder: str) -> None:
        """Unpack a tar archive into a folder of the sandbox."""

    @abstractmethod
    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        """Write a file or a folder of the sandbox to a tar archive."""

    # Running programs.

    async def spawn(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, user: str | None = None
    ) -> Process:
        """Start a program without waiting for it. The name `bash` stands for the image's own bash."""
        program = self._image.bash if argv[0] == "bash" else argv[0]
        return await self._launch([program, *argv[1:]], env or {}, user)

    async def spawn_python(self, package: Path, arguments: Sequence[str]) -> Process:
        """Copy one of our packages into the sandbox, and start it with the image's `python3`."""
        for file in package.glob("*.py"):
            await self.write(f"{_PACKAGES_FOLDER}/{package.name}/{file.name}", file.read_bytes())
        argv = ["python3", "-BP", "-m", package.name, *arguments]
        return await self.spawn(argv, env=FIXED_HASH_SEED | {"PYTHONPATH": _PACKAGES_FOLDER})

    async def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        service: str = MAIN,
    ) -> Result:
        """Run a shell command to its end, in a new shell with no input."""
        if service != MAIN:
            return await self._exec_in_service(service, command, timeout, user)
        process = await self._launch(self._bash_argv(command), env or {}, user)
        return await self._finish(process, timeout)

    async def _exec_in_service(
        self, service: str, command: str, timeout: float | None, user: str | None
    ) -> Result:
        """Run a command in another container than the main one. Only Docker's sandboxes have such."""
        raise InputError(f"the service {service!r} needs --sandbox docker")

    async def lingering(self) -> bool:
        """Tell whether anything but idle shells is running. By default a back end cannot tell."""
        return False

    def _bash_argv(self, command: str) -> list[str]:
        # Bash is not looked up in PATH, which the task may have set and the agent may have added a bash to.
        return [self._image.bash, "-c", BASH_PREAMBLE + command, "bash"]

    async def _finish(self, process: Process, timeout: float | None) -> Result:
        """Wait for a program's result. A timeout kills it with its jobs, and a cancellation without them."""
        try:
            async with asyncio.timeout(timeout):
                exit_code = await process.wait()
        except TimeoutError:
            await process.kill()
            return Result(output=process.take_output(), exit_code=EXIT_TIMED_OUT, timed_out=True)
        except asyncio.CancelledError:
            await process.kill(jobs=False)
            raise
        if exit_code:
            await self._check_alive()
        return Result(output=process.take_output(), exit_code=exit_code)

    async def _await_entrypoint(self) -> None:
        """Wait until the image's ENTRYPOINT has started `IDLE`.

        An ENTRYPOINT that does not do so within a few seconds is taken to be a service itself.
        """
        deadline = time.monotonic() + _ENTRYPOINT_SECONDS
        while time.monotonic() < deadline:
            await self._check_alive()
            processes = await self.processes()
            idle = {pid for pid, process in processes.items() if _is_idle(process)}
            if idle:
                services = processes.keys() - idle - {INIT_PID}
                if services:  # Tasks count on their services getting the time that Docker's start takes.
                    await asyncio.sleep(_SERVICE_START_SECONDS)
                return
            await asyncio.sleep(0.02)

    # Files.

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    async def read(self, path: str) -> bytes:
        """Return the content of a regular file of the sandbox."""
        with archives.scratch_file() as archive:
            await self.get(path, archive)
            data = archives.read_single_file(archive, MAX_READ_BYTES)
        if data is None:
            raise OSError(errno.EINVAL, f"Not a regular file of at most {MAX_READ_BYTES >> 20} MiB", path)
        return data

    async def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        """Write a file in the sandbox, and make its folder if need be."""
        folder, name = posixpath.split(self._absolute(path))
        with archives.pack_bytes(name, data, mode) as archive:
            await self.put(archive, folder)

    # Grading, on the back ends whose verifier shares the agent's file system.

    async def _save_image_tests(self) -> None:
        """Copy the image's own tests to the host. Call this before the agent can change them."""
        self._image_tests = self._cleanup.enter_context(archives.scratch_file())
        await self.get("/tests", self._image_tests)

    async def _put_tests(self, tests: IO[bytes], witness: IO[bytes]) -> None:
        """Restore the image's own tests, lay the task's tests over them, and add the witness."""
        if self._image_tests:
            await self.put(self._image_tests, "/")
        await self.put(tests, "/tests")
        await self.put(witness, WITNESS)

    async def _read_rewards(self) -> dict[str, bytes]:
        """Read those of the reward files and the witness's journal that exist."""
        files = {}
        for name in REWARD_FILES:
            with suppress(OSError):
                files[name] = await self.read(f"/logs/verifier/{name}")
        with suppress(OSError):
            files[JOURNAL] = await self.read(JOURNAL)
        return files

    async def close(self) -> None:
        """End the sandbox with all its processes, and close their pipes, also after a failed start."""
        try:
            await self._cleanup.aclose()
        finally:
            for stream in list(self._streams):
                stream.close()


def _is_idle(process: ProcessInfo) -> bool:
    """Tell whether a process is the `sleep` of `IDLE`."""
    return process.name == b"sleep" and process.ignores(signal.SIGCHLD)


def disk_full_error() -> SandboxError:
    """Make the error for a host whose disk has no room left, which is never the agent's fault."""
    return SandboxError(f"the disk of {cache_folder()} ran full; make room, or set SHELLCAMP_CACHE")

"""One native sandbox, as its owner sees it. Most methods send a request to `launcher/init.py`.

The owner is this shellcamp process. Init is process 1 of the sandbox. It builds the sandbox from a *plan*,
and then starts all programs in it. slirp4netns is the program that connects a sandbox to the outside network.
"""

import asyncio
import errno
import functools
import os
import signal
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from types import CodeType
from typing import IO, Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.protocols import Process
from shellcamp.core.records import Result
from shellcamp.core.task import MAIN, Container, Network
from shellcamp.sandbox import archives, console
from shellcamp.sandbox.base import (
    IDLE,
    JOURNAL,
    REWARD_FILES,
    TEST_SCRIPT,
    TRANSFER_SECONDS,
    BaseSandbox,
    SandboxSpec,
    disk_full_error,
)
from shellcamp.sandbox.images.python import FIXED_HASH_SEED
from shellcamp.sandbox.native import gpus, slirp
from shellcamp.sandbox.native.connection import InitConnection
from shellcamp.sandbox.native.host import Launcher
from shellcamp.sandbox.native.launcher.unpacking import list_members
from shellcamp.sandbox.native.launcher.wire import LaunchPlan
from shellcamp.sandbox.native.plan import make_plan
from shellcamp.sandbox.pipes import Pipes
from shellcamp.sandbox.processes import (
    EXIT_KILLED,
    EXIT_TIMED_OUT,
    INIT_PID,
    ProcessInfo,
    kill_command,
    parse_process_table,
)

_START_SECONDS = 120


def refusals_on_any_host(container: Container) -> Iterator[str]:
    """Yield the reasons why no native sandbox can run a container, whatever its host."""
    if container.compose:
        yield f"{container.compose.name} needs --sandbox docker"
    if "allowlist" in container.network_modes:
        yield "network_mode = 'allowlist' needs --sandbox docker"


def refusals(container: Container, users: Collection[str | None]) -> Iterator[str]:
    """Yield the reasons why this host's native sandboxes cannot run a container with these `users`."""
    yield from refusals_on_any_host(container)
    if "public" in container.network_modes and slirp.obstacle():
        yield f"network_mode = 'public' needs --sandbox docker, since {slirp.obstacle()}"
    if container.limits.gpus and container.limits.gpus > len(gpus.cards()):
        yield f"gpus = {container.limits.gpus}, and this host has {len(gpus.cards())}"
    for user in set(users) - {None, "", "root", "0"}:
        if not Launcher.shared().several_users:
            yield f"user = {user!r} needs --sandbox docker, or more ids (see `shellcamp doctor`)"


class NativeProcess(Pipes):
    """A `Process` in a native sandbox. It is a child of init, and leads a session of its own."""

    def __init__(self, sandbox: "NativeSandbox", open_streams: set[Pipes]) -> None:
        super().__init__(open_streams)
        self._sandbox = sandbox
        self.pid = 0
        """The pid inside the sandbox, once init has reported it."""

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        with suppress(SandboxError):
            await kill_command(self._sandbox, leader=self.pid, session=self.pid, spare=spare, jobs=jobs)
        await self.wait()


class NativeSandbox(BaseSandbox):
    """A `Sandbox` made of Linux namespaces.

    Without `guarded`, /tests and /logs are ordinary folders, and `verify` is not to be used.
    """

    def __init__(self, spec: SandboxSpec, *, guarded: bool = True) -> None:
        super().__init__(spec)
        self._guarded = guarded
        self._program_env = {"HOSTNAME": "sandbox"} | self.env
        self._slirp: slirp.Slirp | None = None
        self._starting_entrypoint: NativeProcess | None = None

    # Starting, and the network.

    async def start(self) -> None:
        try:
            self._cleanup.enter_context(self._image.in_use())
            self._launcher = Launcher.shared(self._image.python)
            plan = self._make_plan()
            self._connection = InitConnection(self._launcher.connect(), plan, self._end_streams)
            self._cleanup.push_async_callback(self._connection.close)
            async with asyncio.timeout(_START_SECONDS):
                started = (await self._connection.started).checked()
        except OSError as error:
            raise SandboxError(f"the sandbox did not start ({error!r}); run `shellcamp doctor`") from error
        self._network_fd, self._user_namespace_fd, self._proc_fd = started.fds
        self._in_memory: bool = started.value
        if self._in_memory and not plan["in_memory"] and self._limits.memory_mb:
            self.warnings.append("the cache's file system takes no overlay, so files count against memory_mb")
        self._cleanup.push_async_callback(self.set_network, Network(mode="no-network"))
        await self.set_network(self._spec.container.network)
        if self._image.entrypoint:
            argv = [*self._image.entrypoint, self._image.bash, "-c", IDLE]
            self._starting_entrypoint = await self._launch(argv, {}, None)
            self._starting_entrypoint.end_input()
            await self._await_entrypoint()
            self._starting_entrypoint = None

    def _make_plan(self) -> LaunchPlan:
        scratch = self._launcher.scratch_folder()
        plan, warnings = make_plan(self._spec, scratch, self.workdir, guarded=self._guarded)
        self.warnings += warnings
        if self._limits.gpus:
            self._add_gpus(plan)
        return plan

    def _add_gpus(self, plan: LaunchPlan) -> None:
        """Add cards and their driver to the plan, and put the driver on the search paths of programs."""
        types = self._limits.gpu_types
        cards = self._cleanup.enter_context(gpus.assign(self._limits.gpus, types))
        plan["devices"] = gpus.devices(cards)
        plan["read_only"] |= gpus.driver_files()
        for name, folder in (("PATH", f"{gpus.FOLDER}/bin"), ("LD_LIBRARY_PATH", f"{gpus.FOLDER}/lib")):
            search_path = self._program_env.get(name)
            self._program_env[name] = f"{search_path}:{folder}" if search_path else folder
        for card in cards:
            if not gpus.has_type(card, types):
                self.warnings.append(
                    f"the task asks for a GPU of type {' or '.join(types)}, and ran on {card.name}"
                )

    def _end_streams(self) -> None:
        for stream in list(self._streams):
            stream.mark_ended(EXIT_KILLED)

    async def _check_alive(self) -> None:
        await self._connection.call("signal", [], 0)  # This does nothing, but init has to answer it.
        if self._slirp and self._slirp.process.poll() is not None:
            raise SandboxError("the sandbox lost its network, because slirp4netns ended")
        entrypoint = self._starting_entrypoint
        if entrypoint and entrypoint.exit_code is not None:
            output = entrypoint.take_output().strip()[-2000:]
            raise InputError(f"the image's ENTRYPOINT ended with {entrypoint.exit_code}: {output}")

    async def set_network(self, network: Network) -> None:
        if network.mode == "allowlist":
            raise InputError("network_mode = 'allowlist' needs --sandbox docker")
        if network.mode == "public" and not self._slirp:
            user_namespace_fd = self._user_namespace_fd if self._launcher.rootless else None
            self._slirp = slirp.Slirp(self._network_fd, user_namespace_fd)
            await _wait_until_readable(self._slirp.fileno())
            self._slirp.wait_until_ready()
        elif network.mode != "public" and self._slirp:
            running = self._slirp
            self._slirp = None
            await asyncio.to_thread(running.stop)

    # Running programs.

    async def _start_job(self, job: str, arguments: Mapping[str, Any], *files: IO[bytes]) -> NativeProcess:
        """Have init fork a child for one of the jobs that its operation `start` lists."""
        process = NativeProcess(self, self._streams)
        exit_reply = self._connection.subscribe(lambda reply: process.mark_ended(*reply.value))
        with process.child_ends() as streams:
            fds = streams + [file.fileno() for file in files]
            started = self._connection.request("start", exit_reply, job, arguments, fds=fds)
        try:
            process.pid = (await asyncio.shield(started)).checked().value
        except asyncio.CancelledError:  # Init starts the child all the same, so it has to be killed.
            process.pid = (await started).checked().value
            await process.kill()
            raise
        return process

    def _job_arguments(self, argv: Sequence[str], env: Mapping[str, str], user: str | None) -> dict[str, Any]:
        """Describe a program as `launcher/jobs.py` takes it."""
        return {
            "argv": list(argv),
            "env": self._program_env | dict(env),
            "user": user or self._image.user,
            "cwd": [self.workdir, "/"],  # An agent that has removed its directory may go on in /.
        }

    async def _launch(self, argv: Sequence[str], env: Mapping[str, str], user: str | None) -> NativeProcess:
        return await self._start_job("execute", self._job_arguments(argv, env, user))

    async def spawn_python(self, package: Path, arguments: Sequence[str]) -> Process:
        if not self._launcher.warm:
            return await super().spawn_python(package, arguments)
        program = self._job_arguments([package.name, *arguments], FIXED_HASH_SEED, None)
        return await self._start_job("python", program | {"code": _compile_package(package)})

    async def verify(
        self,
        tests: IO[bytes],
        witness: IO[bytes],
        *,
        timeout: float,
        env: Mapping[str, str],
        user: str | None,
        services: bool = True,
    ) -> tuple[Result, dict[str, bytes]]:
        await self._connection.call(
            "prepare_verifier",
            list_members(tests),
            list_members(witness),
            fds=[tests.fileno(), witness.fileno()],
        )
        program = self._job_arguments(self._bash_argv(TEST_SCRIPT), env, user)
        program["cwd"] = [self.workdir]  # Tests that ran in another directory could pass by mistake.
        result = await self._finish(await self._start_job("verify", program), timeout)
        if self._slirp:
            await self._check_alive()
        if not self._in_memory and await self._connection.call("host_was_full"):
            raise disk_full_error()
        return result, await self._connection.call("rewards", REWARD_FILES, JOURNAL)

    async def interact(self, user: str | None) -> int:
        has_terminal = os.isatty(0)
        if has_terminal:
            # A pseudo-terminal has two ends. The shell uses one, and we read and write the other.
            reply = (await self._connection.request("terminal")).checked()
            shell_input, shell_end = map(os.dup, reply.fds)
            shell_output = os.dup(shell_input)
            shell_fds = [shell_end, shell_end, shell_end]
        else:
            stdin, shell_input = os.pipe()
            shell_output, stdout = os.pipe()
            shell_fds = [stdin, stdout, stdout]
        program = self._job_arguments([self._image.bash], {"TERM": os.environ.get("TERM", "xterm")}, user)
        program["terminal"] = has_terminal
        exit_code = asyncio.get_running_loop().create_future()
        exit_reply = self._connection.subscribe(lambda reply: exit_code.set_result(reply.value[0]))
        started = self._connection.request("start", exit_reply, "execute", program, fds=shell_fds)
        for fd in set(shell_fds):
            os.close(fd)
        (await started).checked()
        return await console.relay(shell_input, shell_output, exit_code)

    async def lingering(self) -> bool:
        own_pids = {stream.pid for stream in self._streams if isinstance(stream, NativeProcess)}
        processes = await self.processes()
        return bool(processes.keys() - own_pids - {INIT_PID})

    async def processes(self) -> Mapping[int, ProcessInfo]:
        # The owner reads the sandbox's /proc itself, which works even when no process can be started there.
        stats = []
        for name in os.listdir(self._proc_fd):
            if name.isdigit():
                with suppress(OSError):  # The process may have ended meanwhile.
                    fd = os.open(f"{name}/stat", os.O_RDONLY, dir_fd=self._proc_fd)
                    with open(fd, "rb", 0) as file:
                        stats.append(file.read(4096))
        return parse_process_table(stats)

    async def signal(self, pids: Collection[int], name: str) -> None:
        await self._connection.call("signal", list(pids), int(signal.Signals[f"SIG{name}"]))

    # Files.

    async def put(self, archive: IO[bytes], folder: str) -> None:
        reply = await self._connection.request(
            "unpack", list_members(archive), self._absolute(folder), fds=[archive.fileno()]
        )
        if reply.errno is not None:
            self._connection.check_open()
            raise _file_error(reply.errno, reply.value)

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        arguments = {"path": self._absolute(path), "max_bytes": archives.MAX_BYTES}
        result = await self._finish(await self._start_job("pack", arguments, archive), TRANSFER_SECONDS)
        if result.exit_code:
            # The job's exit code is an errno, unless the job timed out, could not run or was killed.
            code = result.exit_code if result.exit_code < EXIT_TIMED_OUT else errno.EIO
            raise _file_error(code, result.output)

    async def written(self) -> Collection[str]:
        return set(await self._connection.call("written"))

    async def touched(self) -> Collection[str]:
        return set(await self._connection.call("touched"))

    def open_folder(self, path: str) -> int:
        """Return a descriptor of a folder as the sandbox sees it. The caller closes it.

        `path` is a mount point, which nothing in the sandbox can turn into a link. Links below it would be
        resolved on the host, so the caller must follow none.
        """
        return os.open(f"{INIT_PID}/root{path}", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc_fd)

    async def in_image(self, path: str) -> bool:
        mount_points = [target for target in self._image.layers if PurePosixPath(path).is_relative_to(target)]
        innermost = max(mount_points, key=len)
        path_in_layer = path.removeprefix(innermost.rstrip("/"))
        for layer in self._image.layers[innermost]:
            with suppress(OSError):
                # A character device in a layer is a "whiteout", which marks a file that the layer removed.
                return not stat.S_ISCHR(os.lstat(layer + path_in_layer).st_mode)
        return False


async def _wait_until_readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)


def _file_error(code: int, text: str) -> OSError:
    """Rebuild an OSError from its number and its text, which may start with `[Errno N] `."""
    return OSError(code, text.strip().split("] ", 1)[-1] or "the copy was cut short")


@functools.cache
def _compile_package(package: Path) -> dict[str, CodeType]:
    """Compile the modules of one of our packages, and return them by name."""
    return {file.stem: compile(file.read_bytes(), file.name, "exec") for file in package.glob("*.py")}

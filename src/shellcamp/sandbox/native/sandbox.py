"""The owner's side of one native sandbox."""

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
from shellcamp.sandbox.native.launcher.unpacking import members
from shellcamp.sandbox.native.launcher.wire import LaunchPlan
from shellcamp.sandbox.native.plan import make_plan
from shellcamp.sandbox.pipes import Pipes
from shellcamp.sandbox.processes import ProcessInfo, kill_command, parse_table

_START_SECONDS = 120


def refusals_on_any_host(container: Container) -> Iterator[str]:
    if container.compose:
        yield f"{container.compose.name} needs --sandbox docker"
    if "allowlist" in container.network_modes:
        yield "network_mode = 'allowlist' needs --sandbox docker"


def refusals(container: Container, users: Collection[str | None]) -> Iterator[str]:
    yield from refusals_on_any_host(container)
    if "public" in container.network_modes and slirp.obstacle():
        yield f"network_mode = 'public' needs --sandbox docker, since {slirp.obstacle()}"
    if container.limits.gpus and container.limits.gpus > len(gpus.cards()):
        yield f"gpus = {container.limits.gpus}, and this host has {len(gpus.cards())}"
    for user in set(users) - {None, "", "root", "0"}:
        if not Launcher.shared().several_users:
            yield f"user = {user!r} needs --sandbox docker, or more ids (see `shellcamp doctor`)"


def _file_error(code: int, text: str) -> OSError:
    return OSError(code, text.strip().split("] ", 1)[-1] or "the copy was cut short")


@functools.cache
def _compiled(package: Path) -> dict[str, CodeType]:
    return {file.stem: compile(file.read_bytes(), file.name, "exec") for file in package.glob("*.py")}


class NativeProcess(Pipes):
    def __init__(self, sandbox: "NativeSandbox", streams: set[Pipes]) -> None:
        super().__init__(streams.discard)
        self._sandbox, self.pid = sandbox, 0
        streams.add(self)

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        with suppress(SandboxError):
            await kill_command(self._sandbox, self.pid, self.pid, spare, jobs)
        await self.wait()


class NativeSandbox(BaseSandbox):
    def __init__(self, spec: SandboxSpec, *, guarded: bool = True) -> None:
        """Without `guarded` there is no `verify`, and /tests and /logs are ordinary folders."""
        super().__init__(spec)
        self._guarded = guarded
        self._env = {"HOSTNAME": "sandbox"} | self.env
        self._slirp: slirp.Slirp | None = None
        self._entry: NativeProcess | None = None

    async def start(self) -> None:
        try:
            self._cleanup.enter_context(self._image.in_use())
            self._launcher = Launcher.shared(self._image.python)
            plan = self._plan()
            self._connection = InitConnection(self._launcher.connect(), plan, self._end_streams)
            self._cleanup.push_async_callback(self._connection.close)
            async with asyncio.timeout(_START_SECONDS):
                in_memory, handles = await self._connection.answer(self._connection.started)
        except OSError as error:
            raise SandboxError(f"the sandbox did not start ({error!r}); run `shellcamp doctor`") from error
        self._net, self._users, self._proc = handles
        self._on_disk = not in_memory
        if in_memory and not plan["in_memory"] and self._limits.memory_mb:
            self.warnings.append("the cache's file system takes no overlay, so files count against memory_mb")
        self._cleanup.push_async_callback(self.set_network, Network())
        await self.set_network(self._spec.container.network)
        if self._image.entrypoint:
            self._entry = await self._launch(
                [*self._image.entrypoint, self._image.bash, "-c", IDLE], {}, None
            )
            self._entry.end_input()
            await self._await_entrypoint()
            self._entry = None

    def _plan(self) -> LaunchPlan:
        plan, warnings = make_plan(self._spec, self._launcher.scratch(), self.workdir, guarded=self._guarded)
        self.warnings += warnings
        limits = self._limits
        if limits.gpus:
            cards = self._cleanup.enter_context(gpus.lend(limits.gpus, limits.gpu_types))
            plan["devices"] = gpus.devices(cards)
            plan["read_only"] |= gpus.driver_files()
            for name, part in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")):
                self._env[name] = ":".join(filter(None, (self._env.get(name), f"{gpus.FOLDER}/{part}")))
            self.warnings += [
                f"the task asks for a GPU of type {' or '.join(limits.gpu_types)}, and ran on {card.name}"
                for card in cards
                if not gpus.suits(card, limits.gpu_types)
            ]
        return plan

    def _end_streams(self) -> None:
        for each in list(self._streams):
            each.ended(137)

    async def _check_alive(self) -> None:
        await self._connection.call("signal", [], 0)
        if self._slirp and self._slirp.process.poll() is not None:
            raise SandboxError("the sandbox lost its network, because slirp4netns ended")
        if self._entry and self._entry.exit_code is not None:
            output = self._entry.take_output().strip()[-2000:]
            raise InputError(f"the image's ENTRYPOINT ended with {self._entry.exit_code}: {output}")

    async def set_network(self, network: Network) -> None:
        if network.mode == "allowlist":
            raise InputError("network_mode = 'allowlist' needs --sandbox docker")
        if network.mode == "public" and not self._slirp:
            self._slirp = slirp.Slirp(self._net, self._users if self._launcher.rootless else None)
            loop, readable = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(self._slirp.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._slirp.fileno())
            self._slirp.ready()
        elif network.mode != "public" and self._slirp:
            running, self._slirp = self._slirp, None
            await asyncio.to_thread(running.stop)  # The interface goes with it, and so do open connections.

    async def _start(self, job: str, arguments: Mapping[str, Any], *files: IO[bytes]) -> NativeProcess:
        process = NativeProcess(self, self._streams)
        on_exit = self._connection.subscribe(lambda _, outcome, __: process.ended(*outcome))
        with process.handing_over() as fds:
            reply = self._connection.ask(
                "start", on_exit, job, arguments, fds=fds + [file.fileno() for file in files]
            )
        try:
            process.pid = (await self._connection.answer(asyncio.shield(reply)))[0]
        except asyncio.CancelledError:  # It has started all the same.
            process.pid = (await self._connection.answer(reply))[0]
            await process.kill()
            raise
        return process

    def _program(self, argv: Sequence[str], env: Mapping[str, str], user: str | None) -> dict[str, Any]:
        # An agent that removed its directory may go on.
        places = {"user": user or self._image.user, "cwd": [self.workdir, "/"]}
        return {"argv": list(argv), "env": self._env | dict(env), **places}

    async def _launch(self, argv: Sequence[str], env: Mapping[str, str], user: str | None) -> NativeProcess:
        return await self._start("execute", self._program(argv, env, user))

    async def spawn_python(self, package: Path, arguments: Sequence[str]) -> Process:
        if not self._launcher.warm:
            return await super().spawn_python(package, arguments)
        program = self._program([package.name, *arguments], FIXED_HASH_SEED, None)
        return await self._start("python", program | {"code": _compiled(package)})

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
        await self._connection.answer(
            self._connection.ask(
                "lay_tests", members(tests), members(witness), fds=[tests.fileno(), witness.fileno()]
            )
        )
        # Tests that ran in another directory could pass by mistake.
        program = self._program(self._bash(TEST_SCRIPT), env, user) | {"cwd": [self.workdir]}
        result = await self._finish(await self._start("verify", program), timeout)
        if self._slirp:
            await self._check_alive()
        if self._on_disk and await self._connection.call("host_was_full"):
            raise disk_full_error()
        return result, await self._connection.call("rewards", REWARD_FILES, JOURNAL)

    async def put(self, archive: IO[bytes], folder: str) -> None:
        reply = self._connection.ask(
            "unpack", members(archive), self._absolute(folder), fds=[archive.fileno()]
        )
        code, reason, _ = await reply
        if code is not None:
            self._connection.check()
            raise _file_error(code, reason)

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        process = await self._start(
            "pack", {"path": self._absolute(path), "most": archives.MAX_BYTES}, archive
        )
        if (result := await self._finish(process, TRANSFER_SECONDS)).exit_code:
            raise _file_error(result.exit_code if result.exit_code < 124 else errno.EIO, result.output)

    async def written(self) -> Collection[str]:
        return set(await self._connection.call("written"))

    async def touched(self) -> Collection[str]:
        return set(await self._connection.call("touched"))

    async def in_image(self, path: str) -> bool:
        target = max(
            (each for each in self._image.layers if PurePosixPath(path).is_relative_to(each)), key=len
        )
        for folder in self._image.layers[target]:
            with suppress(OSError):  # A device node marks a file that its layer removed.
                return not stat.S_ISCHR(os.lstat(folder + path.removeprefix(target.rstrip("/"))).st_mode)
        return False

    async def lingering(self) -> bool:
        idle = {each.pid for each in self._streams if isinstance(each, NativeProcess)}
        return bool((await self.processes()).keys() - idle - {1})

    async def processes(self) -> Mapping[int, ProcessInfo]:
        def stats() -> Iterator[bytes]:
            for pid in filter(str.isdigit, os.listdir(self._proc)):
                with suppress(OSError), open(os.open(f"{pid}/stat", 0, dir_fd=self._proc), "rb", 0) as file:
                    yield file.read(4096)

        return parse_table(stats())

    async def signal(self, pids: Collection[int], name: str) -> None:
        await self._connection.call("signal", list(pids), int(signal.Signals[f"SIG{name}"]))

    async def interact(self, user: str | None) -> int:
        if terminal := os.isatty(0):
            keys, inside = map(os.dup, (await self._connection.answer(self._connection.ask("terminal")))[1])
            screen, theirs = os.dup(keys), [inside] * 3
        else:
            (stdin, keys), (screen, stdout) = os.pipe(), os.pipe()
            theirs = [stdin, stdout, stdout]
        program = self._program([self._image.bash], {"TERM": os.environ.get("TERM", "xterm")}, user)
        ended = asyncio.get_running_loop().create_future()
        on_exit = self._connection.subscribe(lambda _, outcome, __: ended.set_result(outcome[0]))
        reply = self._connection.ask(
            "start", on_exit, "execute", program | {"terminal": terminal}, fds=theirs
        )
        for fd in set(theirs):
            os.close(fd)
        await self._connection.answer(reply)
        return await console.relay(keys, screen, ended)

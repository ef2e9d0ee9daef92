"""One sandbox on Docker: a container, or a Compose project."""

import asyncio
import errno
import json
import os
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.records import Result
from shellcamp.core.task import MAIN, Container, Network
from shellcamp.sandbox import archives
from shellcamp.sandbox.base import (
    JOURNAL,
    LOG_FOLDERS,
    PEEKED,
    RESET,
    TEST_SCRIPT,
    WITNESS,
    BaseSandbox,
    SandboxSpec,
)
from shellcamp.sandbox.docker import client, launch, proxy
from shellcamp.sandbox.docker.compose import PROXY
from shellcamp.sandbox.docker.process import DockerProcess, wrapped
from shellcamp.sandbox.processes import ProcessInfo, parse_table

WEAKER_GUARD = "on Docker, a service that the agent leaves running can read the tests while they run"
# These reach every process of the container but its first, and but the shell that sends them.
_PAUSE, _RESUME = "kill -STOP -1 2>&-; ", "kill -CONT -1 2>&-; "
# It prints something if a decoy was read, which moves its time of access, or copied, which need not.
_WATCH_DECOYS = """sleep 1.1; exec 2>/dev/null
find /tests -type f -atime -365
find {workdir} /tmp /home /root /srv /var/www -xdev -type f -cnewer /logs/verifier -size -9 \\
    ! -path '/tests/*' -exec grep -l {mark} {{}} +"""
_MAX_DECOYS = 500
# It starts the containers and removes them when its stdin closes, so also when its owner is killed.
_KEEPER = "trap '' PIPE\n{up} </dev/null 2>&1\nprintf '\\0%s\\n' $?\nread _\n{{ {down}; }} >/dev/null 2>&1"
_LIST_PROCESSES = r"""
for f in /proc/[0-9]*/stat; do l=; [ $f = /proc/$$/stat ] || read -rd '' l <$f; printf '%s\0' "$l"; done 2>&-
"""


def refusals(container: Container, users: Collection[str | None]) -> Iterator[str]:
    if container.limits.gpus and "nvidia" not in json.dumps(
        [client.daemon_info().get(k) for k in ("Runtimes", "DiscoveredDevices")]
    ):
        yield f"gpus = {container.limits.gpus} needs the NVIDIA Container Toolkit, or --sandbox native"


class DockerSandbox(BaseSandbox):
    notes = (WEAKER_GUARD,)

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._name = f"shellcamp-{os.urandom(8).hex()}"
        self._public = spec.container.network.mode == "public"
        self._on_none = not (self._public or spec.project)
        self._commands: set[asyncio.Task[None]] = set()
        self._changes: dict[str, str] = {}
        self._image_tests: IO[bytes] | None = None
        self._started = self._graded = self._wrecked = self._paused = False
        if spec.project:
            main = spec.project["services"][MAIN]
            self.workdir = spec.container.workdir or main.get("working_dir") or self.workdir
        flags = {"cpus": "CpuCfsQuota", "memory_mb": "MemoryLimit", "storage_mb": "", "gpu_types": ""}
        lacking = [
            name
            for name, flag in flags.items()
            if getattr(self._limits, name) and not client.daemon_info().get(flag)
        ]
        self.warnings += [f"this Docker daemon does not enforce environment.{name}" for name in lacking]

    async def start(self) -> None:
        for image in self._spec.images:
            self._cleanup.enter_context(image.in_use())
        if self._spec.project:
            up, down = launch.project(self._name, self._spec, Path(tempfile.mkdtemp(prefix="shellcamp-")))
        else:
            up, down = launch.single(self._name, self._spec, self.workdir)
        keeper = await asyncio.create_subprocess_exec(
            *("sh", "-c", _KEEPER.format(up=up, down=down)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=1 << 24,
            start_new_session=True,
        )
        assert keeper.stdout
        self._cleanup.push_async_callback(self._stop, keeper)
        try:
            async with asyncio.timeout(self._spec.container.build_seconds):
                log = (await keeper.stdout.readuntil(b"\0")).decode(errors="replace").strip("\0\n")
                failed = int(await keeper.stdout.readline())
        except (TimeoutError, asyncio.IncompleteReadError):
            failed, log = 1, f"not up after {self._spec.container.build_seconds:g} s"
        if failed:
            raise SandboxError(f"the container did not start: {' '.join(log.split())[-1000:]}")
        if self._image.entrypoint:
            await self._await_entrypoint()
        code, found = await self._as_root(
            f"mkdir -p {LOG_FOLDERS} && chmod 777 {LOG_FOLDERS} && {{ ls -A /tests 2>&- || :; }}"
        )
        if code:
            await self._check_alive()
            raise SandboxError(f"the container cannot be prepared: {found.decode(errors='replace').strip()}")
        if found:  # Copied now, before the agent can change them.
            self._image_tests = self._cleanup.enter_context(archives.scratch_file())
            await self.get("/tests", self._image_tests)
        await self.set_network(self._spec.container.network)
        self._started = True

    async def _stop(self, keeper: asyncio.subprocess.Process) -> None:
        assert keeper.stdin
        keeper.stdin.close()
        await keeper.communicate()
        for command in self._commands:
            command.cancel()
        await asyncio.gather(*self._commands, return_exceptions=True)

    async def _as_root(self, script: str) -> tuple[int, bytes]:
        options = ("--user=0", "--workdir=/", "--env=PATH=/usr/bin:/bin", "--env=BASH_ENV=")
        return await client.docker("exec", *options, self._name, self._image.bash, "-c", script)

    async def _check_alive(self) -> None:
        state = json.loads(await client.must("inspect", "--format={{json .State}}", self._name))
        if state["Running"]:
            return
        if not self._started:
            logs = await asyncio.to_thread(client.ask, "logs", "--tail=20", self._name)
            raise InputError(
                f"the image's ENTRYPOINT ended with {state['ExitCode']}: {logs.stdout}{logs.stderr}"
            )
        # Only an entry point or a lack of memory lets a container be ended from inside.
        if not (self._wrecked or state["OOMKilled"] or self._image.entrypoint):
            raise SandboxError("the container was ended from outside")

    async def _wreck(self) -> None:
        self._wrecked = True
        await client.docker("kill", self._name)

    async def _launch(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, *, anywhere: bool = True
    ) -> DockerProcess:
        if self._graded:  # The next step's agent must not find the last step's tests.
            self._graded = False
            await self._as_root(f"{RESET}; {_RESUME}" if self._paused else RESET)
            self._paused = False
        process = DockerProcess(self, self._wreck, self._streams)
        words = [
            "exec",
            "--interactive",
            "--workdir=/",
            *client.variables(env),
            *[f"--user={user}"] * bool(user),
        ]
        words += wrapped(self._name, self._image.bash, self.workdir, anywhere, argv)
        self._commands.add(command := await process.start(words))
        command.add_done_callback(self._commands.discard)
        return process

    async def _exec_in_service(
        self, service: str, command: str, timeout: float | None, user: str | None
    ) -> Result:
        words = [*[f"--user={user}"] * bool(user), launch.container_name(self._name, service)]
        try:
            code, output = await asyncio.wait_for(client.docker("exec", *words, "sh", "-c", command), timeout)
        except TimeoutError:
            return Result(output="", exit_code=124, timed_out=True)
        return Result(output=output.decode(errors="replace"), exit_code=code)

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
        # A container cannot hide the tests from its other processes, so those are paused or else watched.
        has_own_services = self._spec.project or self._image.entrypoint or self._image.healthcheck
        self._paused = not (services or has_own_services)
        try:
            code, complaint = await self._as_root(_PAUSE + RESET if self._paused else RESET)
            if code:
                raise OSError(complaint.decode(errors="replace"))
            peeked = not self._paused and await self._has_leftovers() and await self._takes_decoys(tests)
            if self._image_tests:
                await self.put(self._image_tests, "/")
            await self.put(tests, "/tests")
            await self.put(witness, WITNESS)
        except OSError as error:
            await self._check_alive()
            return Result(output=str(error), exit_code=126), {}
        self._graded = False
        result = await self._finish(
            await self._launch(self._bash(TEST_SCRIPT), env, user, anywhere=False), timeout
        )
        self._graded = True
        files = await self._read_rewards()
        if peeked and JOURNAL in files:
            files[JOURNAL] += f"\0{PEEKED}\0".encode()
        return result, files

    async def _takes_decoys(self, tests: IO[bytes]) -> bool:
        """Lay files with the tests' names for a second, and tell whether a running process reads them."""
        tests.seek(0)
        with tarfile.TarFile(fileobj=tests) as archive:
            names = sorted((member.name for member in archive if member.isreg()), key=len)[:_MAX_DECOYS]
        mark = os.urandom(8).hex()
        with archives.pack_files(dict.fromkeys(names, (mark.encode(), 0o644))) as decoys:  # Dated 1970.
            await self.put(decoys, "/tests")
        watch = _WATCH_DECOYS.format(workdir=shlex.quote(self.workdir), mark=mark)
        return bool((await self._as_root(f"{watch}\n{RESET}"))[1].strip())

    async def _has_leftovers(self) -> bool:
        """Tell whether anything runs besides the first process and the programs that this side started."""
        ours = {pid for stream in self._streams if isinstance(stream, DockerProcess) for pid in stream.pids}
        return bool((await self.processes()).keys() - ours - {1})

    async def _copy(
        self, source: str, target: str, *, stdin: IO[bytes] | None = None, to: IO[bytes] | None = None
    ) -> None:
        if stdin:
            os.lseek(stdin.fileno(), 0, os.SEEK_SET)
        options = ["--follow-link"] if to else []
        code, complaint = await client.docker(
            "cp", *options, source, target, stdin=stdin, to=to, most=archives.MAX_BYTES * bool(to)
        )
        if code:
            text = complaint.decode(errors="replace").strip()
            if "Could not find the file" in text or "No such container:path" in text:
                raise OSError(errno.ENOENT, "No such file or directory", source.partition(":")[2])
            await self._check_alive()
            raise OSError(errno.EIO, text or "the copy was cut short")

    async def put(self, archive: IO[bytes], folder: str, *, service: str = MAIN) -> None:
        container, folder = launch.container_name(self._name, service), self._absolute(folder)
        try:
            await self._copy("-", f"{container}:{folder}", stdin=archive)
        except OSError:
            await client.docker(
                "exec", "--user=0", "--workdir=/", container, "/bin/mkdir", "-p", "--", folder
            )
            await self._copy("-", f"{container}:{folder}", stdin=archive)

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        await self._copy(
            f"{launch.container_name(self._name, service)}:{self._absolute(path)}", "-", to=archive
        )

    async def touched(self) -> Collection[str]:
        lines = (await client.must("diff", self._name)).splitlines()
        self._changes = {line[2:]: line[0] for line in lines if line}
        return self._changes.keys()

    async def written(self) -> Collection[str]:
        await self.touched()
        folders = {*map(os.path.dirname, self._changes), *LOG_FOLDERS.split()}
        return {path for path, kind in self._changes.items() if kind != "D" and path not in folders}

    async def in_image(self, path: str) -> bool:
        if path in self._changes:
            return self._changes[path] != "A"
        exists = self._image.bash, "-c", '[ -e "$0" ]', path
        return not (await client.docker("exec", "--workdir=/", self._name, *exists))[0]

    async def processes(self) -> Mapping[int, ProcessInfo]:
        code, output = await self._as_root(_LIST_PROCESSES)
        if code:
            await self._check_alive()
            raise OSError("the container can start no process")
        return parse_table(output.split(b"\0"))

    async def signal(self, pids: Collection[int], name: str) -> None:
        if pids:
            await self._as_root(f"kill -{name} {' '.join(map(str, pids))}")

    async def set_network(self, network: Network) -> None:
        public = network.mode == "public"
        if PROXY in self._spec.services:
            with archives.pack_bytes(
                proxy.LIST[1:], ("*" if public else " ".join(network.hosts)).encode(), 0o644
            ) as file:
                await self.put(file, "/", service=PROXY)
        if public == self._public or self._wrecked:
            return
        if self._on_none:
            await client.must("network", "disconnect", "none", launch.network_container(self._name, MAIN))
        self._public, self._on_none = public, False
        for service in launch.networked(self._spec):
            container = launch.network_container(self._name, service)
            await client.must(
                "network", "connect" if public else "disconnect", launch.SHARED_NETWORK, container
            )

    async def interact(self, user: str | None) -> int:
        words = ["--interactive", *["--tty"] * os.isatty(0), *[f"--user={user}"] * bool(user), self._name]
        return await (
            await asyncio.create_subprocess_exec(client.program(), "exec", *words, self._image.bash)
        ).wait()

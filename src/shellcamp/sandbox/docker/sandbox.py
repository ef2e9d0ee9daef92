"""One sandbox on Docker: a container, or a Compose project.

The verifier runs in the agent's own container, which cannot hide the tests from its other processes. So those
processes are paused while the verifier runs. If the tests may need them, as they would a server, they keep
running. Then *decoys*, dummy files with the tests' names, are put in /tests first. A process that reads one
is reported in the journal of the witness, our code that records evidence of cheating.
"""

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
from shellcamp.sandbox.base import JOURNAL, LOG_FOLDERS, PEEKED, RESET, TEST_SCRIPT, BaseSandbox, SandboxSpec
from shellcamp.sandbox.docker import client, launch, proxy
from shellcamp.sandbox.docker.compose import PROXY
from shellcamp.sandbox.docker.process import DockerProcess, exec_arguments
from shellcamp.sandbox.processes import (
    EXIT_CANNOT_RUN,
    EXIT_TIMED_OUT,
    INIT_PID,
    ProcessInfo,
    parse_process_table,
)

WEAKER_GUARD = "on Docker, a service that the agent leaves running can read the tests while they run"
"""The note that each rollout on this back end carries."""
# The pid -1 stands for every process of the container, except its first and the shell that sends the signal.
_PAUSE = "kill -STOP -1 2>&-; "
_RESUME = "kill -CONT -1 2>&-; "
# This prints something if a decoy was read, which shows in its access time. A copy need not change that time,
# so new files are also searched for `mark`, the random text that the decoys hold.
_WATCH_DECOYS = """sleep 1.1; exec 2>/dev/null
find /tests -type f -atime -365
find {workdir} /tmp /home /root /srv /var/www -xdev -type f -cnewer /logs/verifier -size -9 \\
    ! -path '/tests/*' -exec grep -l {mark} {{}} +"""
_MAX_DECOYS = 500
# The supervisor is a shell on the host. It starts the containers, and prints their log, a NUL byte and the
# exit code. It removes them when its stdin closes, and so also when this program is killed.
_SUPERVISOR = (
    "trap '' PIPE\n{up} </dev/null 2>&1\nprintf '\\0%s\\n' $?\nread _\n{{ {down}; }} >/dev/null 2>&1"
)
_MAX_START_LOG_BYTES = 1 << 24
# This prints /proc/PID/stat of every other process, each followed by a NUL byte. It needs only bash.
_LIST_PROCESSES = r"""
for f in /proc/[0-9]*/stat; do l=; [ $f = /proc/$$/stat ] || read -rd '' l <$f; printf '%s\0' "$l"; done 2>&-
"""
_SUPPORT_FLAGS = {"cpus": "CpuCfsQuota", "memory_mb": "MemoryLimit", "storage_mb": None, "gpu_types": None}
"""For each limit, the key of `docker info` that says whether the daemon enforces it, or None if none does."""


def refusals(container: Container, users: Collection[str | None]) -> Iterator[str]:
    """Yield the reasons why this host's Docker cannot run a container. It can run commands as any `users`."""
    if container.limits.gpus:
        info = client.daemon_info()
        if "nvidia" not in json.dumps([info.get("Runtimes"), info.get("DiscoveredDevices")]):
            yield f"gpus = {container.limits.gpus} needs the NVIDIA Container Toolkit, or --sandbox native"


class DockerSandbox(BaseSandbox):
    """A `Sandbox` on a Docker daemon."""

    notes = (WEAKER_GUARD,)

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._name = f"shellcamp-{os.urandom(8).hex()}"
        self._is_public = spec.container.network.mode == "public"
        self._on_network_none = not (self._is_public or spec.project)
        """Whether the sandbox is on Docker's network `none`, which it must leave to join another."""
        self._exec_tasks: set[asyncio.Task[None]] = set()
        self._changes: dict[str, str] = {}
        """What `docker diff` last said of each path: `A` for added, `C` for changed, or `D` for deleted."""
        self._started = False
        self._destroyed = False
        self._holds_tests = False
        """Whether the tests of a finished verifier are still in the container."""
        self._paused = False
        if spec.project:
            main = spec.project["services"][MAIN]
            self.workdir = spec.container.workdir or main.get("working_dir") or self.workdir
        for limit, flag in _SUPPORT_FLAGS.items():
            if getattr(self._limits, limit) and not (flag and client.daemon_info().get(flag)):
                self.warnings.append(f"this Docker daemon does not enforce environment.{limit}")

    # Starting and ending, and the network.

    async def start(self) -> None:
        for image in self._spec.images:
            self._cleanup.enter_context(image.in_use())
        await self._start_containers()
        if self._image.entrypoint:
            await self._await_entrypoint()
        exit_code, output = await self._run_as_root(
            f"mkdir -p {LOG_FOLDERS} && chmod 777 {LOG_FOLDERS} && {{ ls -A /tests 2>&- || :; }}"
        )
        if exit_code:
            await self._check_alive()
            raise SandboxError(f"the container cannot be prepared: {output.decode(errors='replace').strip()}")
        if output:
            await self._save_image_tests()
        await self.set_network(self._spec.container.network)
        self._started = True

    async def _start_containers(self) -> None:
        """Start the supervisor, and wait until it has brought the containers up."""
        if self._spec.project:
            folder = Path(tempfile.mkdtemp(prefix="shellcamp-"))
            up, down = launch.project_commands(self._name, self._spec, folder)
        else:
            up, down = launch.container_commands(self._name, self._spec, self.workdir)
        supervisor = await asyncio.create_subprocess_exec(
            "sh",
            "-c",
            _SUPERVISOR.format(up=up, down=down),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=_MAX_START_LOG_BYTES,
            start_new_session=True,
        )
        assert supervisor.stdout
        self._cleanup.push_async_callback(self._remove_containers, supervisor)
        seconds = self._spec.container.build_seconds
        try:
            async with asyncio.timeout(seconds):
                log = (await supervisor.stdout.readuntil(b"\0")).decode(errors="replace").strip("\0\n")
                failed = int(await supervisor.stdout.readline()) != 0
        except (TimeoutError, asyncio.IncompleteReadError):
            failed = True
            log = f"not up after {seconds:g} s"
        if failed:
            raise SandboxError(f"the container did not start: {' '.join(log.split())[-1000:]}")

    async def _remove_containers(self, supervisor: asyncio.subprocess.Process) -> None:
        assert supervisor.stdin
        supervisor.stdin.close()
        await supervisor.communicate()
        for task in self._exec_tasks:
            task.cancel()
        await asyncio.gather(*self._exec_tasks, return_exceptions=True)

    async def _check_alive(self) -> None:
        state = json.loads(await client.check_output("inspect", "--format={{json .State}}", self._name))
        if state["Running"]:
            return
        if not self._started:
            logs = await asyncio.to_thread(client.run_blocking, "logs", "--tail=20", self._name)
            raise InputError(
                f"the image's ENTRYPOINT ended with {state['ExitCode']}: {logs.stdout}{logs.stderr}"
            )
        # Only an entry point or a lack of memory lets a container be ended from inside.
        if not (self._destroyed or state["OOMKilled"] or self._image.entrypoint):
            raise SandboxError("the container was ended from outside")

    async def _destroy(self) -> None:
        """Kill the main container, because a command in it could not be killed. The agent is to blame."""
        self._destroyed = True
        await client.run("kill", self._name)

    async def set_network(self, network: Network) -> None:
        public = network.mode == "public"
        if PROXY in self._spec.services:
            allowlist = "*" if public else " ".join(network.hosts)
            with archives.pack_bytes(proxy.ALLOWLIST_FILE.lstrip("/"), allowlist.encode(), 0o644) as archive:
                await self.put(archive, "/", service=PROXY)
        if public == self._is_public or self._destroyed:
            return
        if self._on_network_none:
            holder = launch.network_container(self._name, MAIN)
            await client.check_output("network", "disconnect", "none", holder)
        self._on_network_none = False
        self._is_public = public
        action = "connect" if public else "disconnect"
        for service in launch.networked_services(self._spec):
            holder = launch.network_container(self._name, service)
            await client.check_output("network", action, launch.SHARED_NETWORK, holder)

    # Running programs.

    async def _run_as_root(self, script: str) -> tuple[int, bytes]:
        """Run a script of ours in the main container, unaffected by the task's PATH and start-up file."""
        options = ("--user=0", "--workdir=/", "--env=PATH=/usr/bin:/bin", "--env=BASH_ENV=")
        return await client.run("exec", *options, self._name, self._image.bash, "-c", script)

    async def _launch(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, *, require_workdir: bool = False
    ) -> DockerProcess:
        # In a task with several instructions, the agent must not find the previous one's tests.
        if self._holds_tests:
            self._holds_tests = False
            await self._run_as_root(f"{RESET}; {_RESUME}" if self._paused else RESET)
            self._paused = False
        process = DockerProcess(self, self._destroy, self._streams)
        arguments = ["exec", "--interactive", "--workdir=/", *client.env_options(env), *_user_option(user)]
        arguments += exec_arguments(
            self._name, self._image.bash, self.workdir, argv, require_workdir=require_workdir
        )
        task = await process.start(arguments)
        self._exec_tasks.add(task)
        task.add_done_callback(self._exec_tasks.discard)
        return process

    async def _exec_in_service(
        self, service: str, command: str, timeout: float | None, user: str | None
    ) -> Result:
        arguments = [*_user_option(user), launch.container_name(self._name, service), "sh", "-c", command]
        try:
            exit_code, output = await asyncio.wait_for(client.run("exec", *arguments), timeout)
        except TimeoutError:
            return Result(output="", exit_code=EXIT_TIMED_OUT, timed_out=True)
        return Result(output=output.decode(errors="replace"), exit_code=exit_code)

    async def interact(self, user: str | None) -> int:
        options = ["--interactive", "--tty"] if os.isatty(0) else ["--interactive"]
        shell = await asyncio.create_subprocess_exec(
            client.program(), "exec", *options, *_user_option(user), self._name, self._image.bash
        )
        return await shell.wait()

    async def processes(self) -> Mapping[int, ProcessInfo]:
        exit_code, output = await self._run_as_root(_LIST_PROCESSES)
        if exit_code:
            await self._check_alive()
            raise OSError("the container can start no process")
        return parse_process_table(output.split(b"\0"))

    async def signal(self, pids: Collection[int], name: str) -> None:
        if pids:
            await self._run_as_root(f"kill -{name} {' '.join(map(str, pids))}")

    # Grading.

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
        has_own_services = self._spec.project or self._image.entrypoint or self._image.healthcheck
        self._paused = not (services or has_own_services)
        peeked = False
        try:
            exit_code, output = await self._run_as_root(_PAUSE + RESET if self._paused else RESET)
            if exit_code:
                raise OSError(output.decode(errors="replace"))
            if not self._paused and await self._has_leftover_processes():
                peeked = await self._reads_decoys(tests)
            await self._put_tests(tests, witness)
        except OSError as error:
            await self._check_alive()
            return Result(output=str(error), exit_code=EXIT_CANNOT_RUN), {}
        self._holds_tests = False  # Otherwise `_launch` would remove the new tests.
        process = await self._launch(self._bash_argv(TEST_SCRIPT), env, user, require_workdir=True)
        result = await self._finish(process, timeout)
        self._holds_tests = True
        files = await self._read_rewards()
        if peeked and JOURNAL in files:
            files[JOURNAL] += f"\0{PEEKED}\0".encode()
        return result, files

    async def _has_leftover_processes(self) -> bool:
        """Tell whether anything runs besides the first process and the programs that this side started."""
        own_pids = {INIT_PID}
        for stream in self._streams:
            if isinstance(stream, DockerProcess):
                own_pids.update(stream.pids)
        processes = await self.processes()
        return bool(processes.keys() - own_pids)

    async def _reads_decoys(self, tests: IO[bytes]) -> bool:
        """Put files with the tests' names in place for a second, and tell whether a process reads them."""
        tests.seek(0)
        with tarfile.TarFile(fileobj=tests) as archive:
            names = sorted((member.name for member in archive if member.isreg()), key=len)[:_MAX_DECOYS]
        mark = os.urandom(8).hex()
        # The decoys are dated 1970, so a recent time of access shows that one was read.
        with archives.pack_files(dict.fromkeys(names, (mark.encode(), 0o644))) as decoys:
            await self.put(decoys, "/tests")
        watch = _WATCH_DECOYS.format(workdir=shlex.quote(self.workdir), mark=mark)
        _, evidence = await self._run_as_root(f"{watch}\n{RESET}")
        return bool(evidence.strip())

    # Files.

    async def put(self, archive: IO[bytes], folder: str, *, service: str = MAIN) -> None:
        container = launch.container_name(self._name, service)
        folder = self._absolute(folder)
        try:
            await self._copy_in(archive, f"{container}:{folder}")
        except OSError:  # `docker cp` does not make the folder.
            await client.run("exec", "--user=0", "--workdir=/", container, "/bin/mkdir", "-p", "--", folder)
            await self._copy_in(archive, f"{container}:{folder}")

    async def _copy_in(self, archive: IO[bytes], target: str) -> None:
        os.lseek(archive.fileno(), 0, os.SEEK_SET)
        exit_code, output = await client.run("cp", "-", target, stdin=archive)
        if exit_code:
            raise await self._copy_error(output, path="")

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        path = self._absolute(path)
        source = f"{launch.container_name(self._name, service)}:{path}"
        exit_code, output = await client.run(
            "cp", "--follow-link", source, "-", stdout=archive, max_bytes=archives.MAX_BYTES
        )
        if exit_code:
            raise await self._copy_error(output, path)

    async def _copy_error(self, stderr: bytes, path: str) -> OSError:
        """Return the error for a `docker cp` that failed. If the container itself has failed, raise that."""
        text = stderr.decode(errors="replace").strip()
        if "Could not find the file" in text or "No such container:path" in text:
            return OSError(errno.ENOENT, "No such file or directory", path)
        await self._check_alive()
        return OSError(errno.EIO, text or "the copy was cut short")

    async def touched(self) -> Collection[str]:
        lines = (await client.check_output("diff", self._name)).splitlines()
        self._changes = {line[2:]: line[0] for line in lines if line}  # A line is like "A /app/new".
        return self._changes.keys()

    async def written(self) -> Collection[str]:
        await self.touched()
        # Docker does not say which paths are folders, but the parents of other paths certainly are.
        folders = {*map(os.path.dirname, self._changes), *LOG_FOLDERS.split()}
        return {path for path, change in self._changes.items() if change != "D" and path not in folders}

    async def in_image(self, path: str) -> bool:
        if path in self._changes:
            return self._changes[path] != "A"
        test = [self._image.bash, "-c", '[ -e "$0" ]', path]
        exit_code, _ = await client.run("exec", "--workdir=/", self._name, *test)
        return exit_code == 0


def _user_option(user: str | None) -> list[str]:
    return [f"--user={user}"] if user else []

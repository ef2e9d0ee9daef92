"""The native sandbox: Linux namespaces and an overlay, with no daemon. See docs/sandbox.md.

`unshare` makes a user and a mount namespace and mounts the overlay there, so bubblewrap needs no
overlay support of its own. Every program is then a bubblewrap of that overlay which joins the
sandbox's namespaces. Each has its own mount table, which is how the verifier alone sees /tests.
"""

import asyncio
import functools
import os
import resource
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath

from shellcamp.core.errors import SandboxError
from shellcamp.core.records import Limits, Result
from shellcamp.sandbox.images import MOUNT_POINTS, Image, cache_folder
from shellcamp.sandbox.process import BubblewrapProcess
from shellcamp.sandbox.rootfs import Rootfs

DEFAULT_STORAGE_MB = 1024
REWARD_FILES = ("reward.json", "reward.txt")
_START_SECONDS = 120
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The kernel lets no process inspect one that holds a capability it lacks. Init and the verifier
# hold this one, which also lets the verifier read whatever the agent made unreadable.
_GUARD = ("--cap-add", "CAP_DAC_OVERRIDE")
# Init reaps orphans, takes no signal from inside, and ends when its owner's socket closes.
_INIT = "trap '' CHLD; exec cat >&2"


@functools.cache
def program(name: str) -> str:
    if sys.platform != "linux":
        raise SandboxError("the native sandbox needs Linux")
    if path := shutil.which(name, path=f"{os.environ.get('PATH', '')}:{_PATH}"):
        return path
    package = {"bwrap": "bubblewrap", "mkdir": "coreutils", "sh": "dash"}.get(name, "util-linux")
    raise SandboxError(f"{name} is not installed; install the package {package}")


@functools.cache
def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


class NativeSandbox:
    def __init__(
        self, image: Image, limits: Limits, *, workdir: str = "/", env: Mapping[str, str] | None = None
    ) -> None:
        self._image, self._limits, self._workdir = image, limits, workdir
        self._env = {"PATH": _PATH, "HOME": "/root", "LANG": "C.UTF-8", **(env or {})}
        # Only a mount point: what is mounted there is private to one sandbox, and goes with it.
        self._scratch = cache_folder() / "mount"
        self._processes: list[BubblewrapProcess] = []
        self._handles = ExitStack()
        self.warnings: Sequence[str] = [
            f"the native sandbox does not enforce environment.{name}"
            for name in ("cpus", "memory_mb")
            if getattr(limits, name)
        ]

    async def start(self) -> None:
        _raise_descriptor_limit()
        self._scratch.mkdir(parents=True, exist_ok=True)
        launcher = [program("unshare"), "--map-root-user", "--mount", program("sh"), "-ec", self._mounts()]
        arguments = [*self._root_mounts(), "--unshare-pid", "--as-pid-1", "--unshare-ipc"]
        arguments += ["--unshare-uts", "--hostname", "sandbox", "--cap-drop", "ALL", *_GUARD]
        arguments += [] if self._limits.network else ["--unshare-net"]
        arguments += ["--setenv", "PATH", _PATH, "--", self._image.bash, "-c", _INIT]
        self._init = BubblewrapProcess([*launcher, "sh", program("bwrap")], arguments)
        self._processes.append(self._init)
        self._init.send(b"\0")  # Its echo says that the sandbox is up.
        try:
            async with asyncio.timeout(_START_SECONDS):
                ready = await self._init.receive()
            if ready is None:
                reason = self._init.take_output().strip()
                raise SandboxError(f"the sandbox did not start ({reason}); run `shellcamp doctor`")
            self._attach()
        except OSError as error:
            raise SandboxError(f"the sandbox did not start ({error!r}); run `shellcamp doctor`") from error

    def _mounts(self) -> str:
        """A script that builds the root. The disk is its own tmpfs, so filling it spares the grader."""
        mount, size = shlex.quote(program("mount")), self._limits.storage_mb or DEFAULT_STORAGE_MB
        layers = list(enumerate(self._image.layers.items()))
        lines = [
            f"{mount} -n -t tmpfs scratch {shlex.quote(str(self._scratch))}",
            f"cd {shlex.quote(str(self._scratch))}",
            f"{mount} -n -t tmpfs -o X-mount.mkdir,size={size}m disk disk",
            f"{shlex.quote(program('mkdir'))} root disk/shm "
            + " ".join(f"disk/upper{n} disk/work{n}" for n, _ in layers),
        ]
        for n, (target, folder) in layers:
            # A descriptor stands for the folder, whose name may hold commas or colons.
            options = f"userxattr,lowerdir=/proc/self/fd/9,upperdir=disk/upper{n},workdir=disk/work{n}"
            lines.append(
                f"{mount} -n -t overlay -o {options} overlay root{target} 9<{shlex.quote(str(folder))}"
            )
        if os.getuid() == 0:
            # Root owns the host's device nodes, and needs no capability to change their modes.
            lines.append(f"{mount} -n -o remount,bind,ro /dev")
        # No nested user namespace, in which the agent would have capabilities again.
        lines += ["{ echo 0 >/proc/sys/user/max_user_namespaces; } 2>/dev/null || :", 'exec "$@"']
        return "\n".join(lines)

    def _root_mounts(self) -> list[str]:
        mounts = ["--bind", f"{self._scratch}/root", "/"]
        for target, folder in self._image.read_only.items():
            mounts += ["--ro-bind", str(folder), target]
        return mounts

    def _attach(self) -> None:
        outer, inner = f"/proc/{self._init.pid}", f"/proc/{self._init.leader}"
        self._private = Path(f"{outer}/root{self._scratch}")
        self._root = Rootfs(f"{inner}/root")
        self._handles.callback(self._root.close)
        self._pid_namespace = os.open(f"{inner}/ns/pid", os.O_RDONLY)
        self._handles.callback(os.close, self._pid_namespace)
        self._enter = [program("nsenter"), "--preserve-credentials", f"--user={outer}/ns/user"]
        self._enter += [f"--mount={outer}/ns/mnt", f"--ipc={inner}/ns/ipc", f"--uts={inner}/ns/uts"]
        self._enter += [] if self._limits.network else [f"--net={inner}/ns/net"]
        for folder in (*MOUNT_POINTS, "/logs/agent", "/logs/artifacts", "/tmp", self._workdir):
            self._root.make_folder(folder)
        if self._limits.network:
            with suppress(OSError):
                self._root.write("/etc/resolv.conf", Path("/etc/resolv.conf").read_bytes(), 0o644)

    def _check_alive(self) -> None:
        # Nothing inside can end init, so this is never the agent's doing.
        if self._init.exit_code is not None or not os.path.exists(f"/proc/{self._init.leader}/root/"):
            raise SandboxError("the sandbox was ended from outside")

    def _launch(
        self, argv: Sequence[str], env: Mapping[str, str] | None, mounts: Sequence[str] = ()
    ) -> BubblewrapProcess:
        self._check_alive()
        root = f"{self._scratch}/root"
        arguments = ["--pidns", str(self._pid_namespace), "--new-session", "--cap-drop", "ALL"]
        arguments += [*self._root_mounts(), "--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
        arguments += ["--bind", f"{self._scratch}/disk/shm", "/dev/shm"]
        # Mount points cannot be removed or renamed, so the agent cannot pull these from under the verifier.
        arguments += mounts or [word for path in MOUNT_POINTS for word in ("--bind", root + path, path)]
        # The task's variables are set inside, so that none (LD_PRELOAD) reaches the launchers.
        for name, value in {**self._env, **(env or {})}.items():
            arguments += ["--setenv", name, value]
        # An agent that removed its directory may go on. Tests that ran elsewhere could pass by mistake.
        workdir = self._workdir if mounts or self._root.is_folder(self._workdir) else "/"
        # Not through PATH, which the task may have set and the agent may have added a bash to.
        arguments += ["--chdir", workdir, "--", self._image.bash if argv[0] == "bash" else argv[0], *argv[1:]]
        process = BubblewrapProcess([*self._enter, program("bwrap")], arguments, [self._pid_namespace])
        self._processes.append(process)
        return process

    async def spawn(self, argv: Sequence[str], *, env: Mapping[str, str] | None = None) -> BubblewrapProcess:
        return self._launch(argv, env)

    async def _run(
        self, command: str, timeout: float | None, env: Mapping[str, str] | None, mounts: Sequence[str] = ()
    ) -> Result:
        process = self._launch(["bash", "-c", f"exec </dev/null 2>&1; {command}"], env, mounts)
        timed_out = False
        try:
            async with asyncio.timeout(timeout):
                await process.wait()
        except TimeoutError:
            timed_out = True
        finally:
            if process.exit_code is None:
                await process.kill()
        self._check_alive()
        code = 124 if timed_out else await process.wait()
        return Result(output=process.take_output(), exit_code=code, timed_out=timed_out)

    async def exec(
        self, command: str, *, timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Result:
        return await self._run(command, timeout, env)

    async def verify(
        self, command: str, *, tests: Path, timeout: float, env: Mapping[str, str] | None = None
    ) -> tuple[Result, dict[str, bytes]]:
        self._check_alive()
        run = f"verify{len(self._processes)}"
        with ExitStack() as handles:
            try:
                private = Rootfs(str(self._private))
                handles.callback(private.close)
                private.make_folder(f"{run}/logs")
                private.make_folder(f"{run}/tests")
                # A root of its own, so that links among the tests cannot lead to the rest.
                copy = Rootfs(str(self._private / run / "tests"))
                handles.callback(copy.close)
                if (shipped := self._image.layers["/"] / "tests").is_dir() and not shipped.is_symlink():
                    copy.copy_in(shipped, "/")
                copy.copy_in(tests, "/", scripts=True)
            except OSError as error:
                raise SandboxError(f"cannot copy {tests} into the sandbox: {error}") from error
            mounts = [*_GUARD, "--bind", f"{self._scratch}/{run}/tests", "/tests"]
            mounts += ["--bind", f"{self._scratch}/{run}/logs", "/logs/verifier"]
            result = await self._run(command, timeout, env, mounts)
            files = {}
            for name in REWARD_FILES:
                with suppress(OSError):
                    files[name] = private.read(f"{run}/logs/{name}")
            return result, files

    async def read(self, path: str) -> bytes:
        return self._root.read(str(PurePosixPath(self._workdir, path)))

    async def write(self, path: str, data: bytes, mode: int = 0o644) -> None:
        target = PurePosixPath(self._workdir, path)
        self._root.make_folder(target.parent)
        self._root.write(target, data, mode)

    async def upload(self, folder: Path, path: str, *, scripts: bool = False) -> None:
        try:
            self._root.copy_in(folder, PurePosixPath(self._workdir, path), scripts=scripts)
        except OSError as error:
            raise SandboxError(f"cannot copy {folder} into the sandbox: {error}") from error

    async def close(self) -> None:
        self._handles.close()
        processes, self._processes = self._processes, []
        if processes:
            self._init.end_input()  # The kernel then kills everything in the namespace.
        for process in processes:
            await process.wait()
            process.close()

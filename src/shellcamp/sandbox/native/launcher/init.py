"""Process 1 of a sandbox: starts programs for the owner, and ends when the owner's socket closes.

Init and the verifier live in one user namespace, and all else in a second one below it. The kernel
lets no process inspect one in a namespace above its own, whatever their users.
"""

import os
import resource
import select
import signal
import socket
import stat
import time
from contextlib import suppress
from typing import Any

from . import firewall, jobs, kernel, mounts, unpacking, users, warm, wire
from .disk import Disk

_WATCH_SECONDS = 0.25
_REWARD_BYTES = 1 << 20


def run(
    owner: socket.socket,
    plan: wire.LaunchPlan,
    scratch: str,
    joins: list[int],
    nesting: users.Nesting,
    maps: dict[str, str],
    host: mounts.Host,
) -> None:
    """Each reply is (the request's number, an errno or None, a value). The plan's number is 0."""
    try:
        kernel.unshare(kernel.NEWNS | kernel.NEWNET | kernel.NEWIPC | kernel.NEWUTS)
        mounts.loopback(maps)
        firewall.install(plan["firewall"])
        handles = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("net", "user")]
        uppers, in_memory = mounts.build(plan, scratch, host)
        nesting.enter(kernel.NEWNS)
        init = _Init(owner, plan, joins, maps, Disk(uppers, plan["storage_mb"] << 20))
        handles.append(os.open("/proc", os.O_RDONLY))
    except OSError as error:
        wire.send(owner, (0, error.errno or 0, str(error)))
        return
    wire.send(owner, (0, None, in_memory), handles)
    for fd in handles:
        os.close(fd)
    init.serve(watch_disk=not in_memory)


class _Init:
    def __init__(
        self, owner: socket.socket, plan: wire.LaunchPlan, joins: list[int], maps: dict[str, str], disk: Disk
    ) -> None:
        self._owner, self._plan, self._joins, self._maps, self._disk = owner, plan, joins, maps, disk
        self._children: dict[int, int] = {}
        self._notes: dict[int, str] = {}
        self._agents: int | None = None
        self._root = os.open("/", os.O_PATH)
        self._grader: dict[str, int] = {}
        self._image_tests: tuple[int, list[unpacking.Member]] | None = None
        if plan["guarded"] and os.listdir("/tests"):  # Copied now, before the agent can change them.
            private = kernel.detached_tmpfs()
            jobs.pack(fd := os.open("tests", os.O_RDWR | os.O_CREAT, dir_fd=private), "/tests/")
            with open(fd, "rb", closefd=False) as file:
                self._image_tests = fd, unpacking.members(file)

    def serve(self, watch_disk: bool) -> None:
        woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        due = time.monotonic() + _WATCH_SECONDS
        while True:
            ready = select.select(
                [self._owner.fileno(), woken], [], [], _WATCH_SECONDS if watch_disk else None
            )[0]
            if woken in ready:
                os.read(woken, 65536)
                self._reap()
            if self._owner.fileno() in ready:
                self._answer(*wire.receive(self._owner))
            if watch_disk and time.monotonic() >= due:
                if self._disk.outgrows_limit():
                    note = f"[killed: the sandbox's files passed {self._plan['storage_mb']} MB]\n"
                    self._notes = dict.fromkeys(self._children, note)
                    self.signal([], [-1], signal.SIGKILL)
                due = time.monotonic() + _WATCH_SECONDS

    def _answer(self, request: tuple[int, str, list[Any]], fds: list[int]) -> None:
        number, name, arguments = request
        try:
            if name == "terminal":
                fds += os.openpty()
                wire.send(self._owner, (number, None, None), fds)
            else:
                wire.send(self._owner, (number, None, getattr(self, name)(fds, *arguments)))
        except (OSError, RecursionError) as error:
            wire.send(self._owner, (number, getattr(error, "errno", 0) or 0, str(error)))
        for fd in fds:
            os.close(fd)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (number := self._children.pop(ended[0], None)) is not None:
                    code = os.waitstatus_to_exitcode(ended[1])
                    outcome = code if code >= 0 else 128 - code, self._notes.pop(ended[0], "")
                    wire.send(self._owner, (number, None, outcome))

    def signal(self, _: list[int], pids: list[int], number: int) -> None:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def written(self, _: list[int]) -> list[str]:
        return self._disk.written()

    def touched(self, _: list[int]) -> list[str]:
        return self._disk.touched()

    def unpack(self, fds: list[int], members: list[unpacking.Member], folder: str) -> None:
        unpacking.unpack(fds[0], members, self._root, folder)

    def lay_tests(
        self, fds: list[int], members: list[unpacking.Member], witness: list[unpacking.Member]
    ) -> None:
        """In file systems that only the next verifier will see."""
        while self._grader:
            os.close(self._grader.popitem()[1])
        for folder, mode in (("/tests", 0o755), ("/logs/verifier", 0o777), (mounts.WITNESS, 0o755)):
            self._grader[folder] = kernel.detached_tmpfs()
            os.chmod(".", mode, dir_fd=self._grader[folder])
        for archive, listed in filter(None, (self._image_tests, (fds[0], members))):
            unpacking.unpack(archive, listed, self._grader["/tests"], "/")
        unpacking.unpack(fds[1], witness, self._grader[mounts.WITNESS], "/")

    def host_was_full(self, _: list[int]) -> bool:
        return self._disk.host_was_full()

    def rewards(self, _: list[int], names: list[str], journal: str) -> dict[str, bytes]:
        files = {}
        places = [*((name, "/logs/verifier") for name in names), (journal, mounts.WITNESS)]
        for name, folder in places:
            with suppress(OSError):
                fd = os.open(
                    os.path.basename(name), os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._grader[folder]
                )
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    files[name] = os.read(fd, _REWARD_BYTES)
                os.close(fd)
        return files

    def start(self, fds: list[int], on_exit: int, job: str, arguments: dict[str, Any]) -> int:
        """`fds` are stdin, stdout and stderr, then any archive. A reply numbered `on_exit` follows."""
        nesting = users.Nesting() if job != "verify" and self._agents is None else None
        if (pid := os.fork()) == 0:
            code = 0
            try:
                self._work(fds, nesting, job, arguments)
            except BaseException as error:
                code = (job == "pack" and getattr(error, "errno", None)) or 126
                os.write(1, f"{error}\n".encode(errors="replace"))
            finally:
                os._exit(code)
        if nesting:
            self._agents = nesting.admit(pid, self._maps)
        self._children[pid] = on_exit
        return pid

    def _work(self, fds: list[int], nesting: users.Nesting | None, job: str, arguments: Any) -> None:
        signal.set_wakeup_fd(-1)
        os.setsid()
        for target, fd in enumerate(fds[:3]):
            os.dup2(fd, target)
        for fd in self._joins:
            os.write(fd, b"0")
        if job == "verify":
            kernel.unshare(kernel.NEWNS)
            for folder, fd in self._grader.items():
                kernel.attach(fd, folder)
        elif nesting:
            nesting.enter()
        else:
            assert self._agents is not None
            kernel.enter_namespace(self._agents)
        if job == "pack":
            os.dup2(fds[3], 0)
        kernel.close_from(3)  # Some lead to the host, and a path through /proc/self/fd would follow them.
        if most := self._plan["processes"]:
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
        # Without it, a verifier that is not root could not see the sockets of its own user's services.
        kernel.confine(self._plan["seccomp"], tracing=job == "verify")
        if job == "pack":
            jobs.pack(0, **arguments)
        elif job == "python":
            warm.run(**arguments)
        else:
            jobs.execute(**arguments, tracing=job == "verify")

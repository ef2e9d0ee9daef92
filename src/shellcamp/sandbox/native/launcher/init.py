"""Init, process 1 of a sandbox: it builds the sandbox, and then starts programs in it for the owner.

The owner is the shellcamp process that uses the sandbox, and `__init__.py` explains the Linux terms. Init
ends when the owner's socket closes. When process 1 of a pid namespace ends, the kernel kills all other
processes in it, so nothing outlives the sandbox.

The verifier is kept out of the agent's reach in two ways. Init and the verifier live in one user namespace,
and all else in a second one below it. The kernel lets no process inspect one in a user namespace above its
own, whatever their users. Also, the tests and the reward lie in file systems that are mounted only in the
verifier's own mount namespace, so the agent's services see nothing of them while the verifier runs.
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

_DISK_CHECK_SECONDS = 0.25
_MAX_REWARD_BYTES = 1 << 20
_EXIT_CANNOT_RUN = 126
_EVERY_PROCESS = -1
"""As the pid of `kill` or `waitpid`, this stands for all processes that the call can reach."""


def run(
    owner: socket.socket,
    plan: wire.LaunchPlan,
    scratch: str,
    cgroup_fds: list[int],
    namespace: users.NewUserNamespace,
    id_maps: users.IdMaps,
    host: mounts.HostKernel,
) -> None:
    """Build the sandbox, and serve the owner's requests until its socket closes.

    `plan` describes the sandbox, and `scratch` is its folder on the host. A child joins the sandbox's cgroups
    by writing to `cgroup_fds`. `namespace` is the user namespace that init enters, and `id_maps` gives that
    and the agent's namespace their users.

    The reply to the plan says whether the sandbox's files are in memory. It carries three descriptors: the
    network namespace, the user namespace that owns the network, and the sandbox's /proc.
    """
    try:
        kernel.unshare(kernel.CLONE_NEWNS | kernel.CLONE_NEWNET | kernel.CLONE_NEWIPC | kernel.CLONE_NEWUTS)
        mounts.set_up_network(id_maps)
        firewall.install(plan["firewall"])
        handles = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("net", "user")]
        uppers, in_memory = mounts.build_root(plan, scratch, host)
        # Only now does init enter the sandbox's user namespace. That one has no rights over the network that
        # was made before it, and cannot undo the mounts.
        namespace.enter(kernel.CLONE_NEWNS)
        init = _Init(owner, plan, cgroup_fds, id_maps, Disk(uppers, plan["storage_mb"] << 20))
        handles.append(os.open("/proc", os.O_RDONLY))
    except OSError as error:
        wire.send_start_error(owner, error)
        return
    wire.send(owner, (wire.PLAN_NUMBER, None, in_memory), handles)
    for fd in handles:
        os.close(fd)
    init.serve(watch_disk=not in_memory)  # A file system in memory enforces its size by itself.


class _Init:
    """The state of a running sandbox, and the operations that the owner can request."""

    def __init__(
        self,
        owner: socket.socket,
        plan: wire.LaunchPlan,
        cgroup_fds: list[int],
        id_maps: users.IdMaps,
        disk: Disk,
    ) -> None:
        self._owner = owner
        self._plan = plan
        self._cgroup_fds = cgroup_fds
        self._id_maps = id_maps
        self._disk = disk
        self._exit_replies: dict[int, int] = {}
        """For each running child's pid, the number of the reply that will report its exit."""
        self._exit_notes: dict[int, str] = {}
        """For each child that init has killed, the text to add to its output."""
        self._agent_namespace: int | None = None
        """A descriptor of the agent's user namespace, which the first of the agent's programs makes."""
        self._root_fd = os.open("/", os.O_PATH)
        self._verifier_mounts: dict[str, int] = {}
        """The descriptors of the file systems that only the verifier sees, by mount point."""
        self._image_tests: tuple[int, list[unpacking.Member]] | None = None
        """An archive of the image's own /tests, made before the agent can change them, and its members."""
        if plan["guarded"] and os.listdir("/tests"):
            private_fd = kernel.detached_tmpfs()
            archive_fd = os.open("tests", os.O_RDWR | os.O_CREAT, dir_fd=private_fd)
            jobs.pack(archive_fd, "/tests/")
            with open(archive_fd, "rb", closefd=False) as archive:
                self._image_tests = archive_fd, unpacking.list_members(archive)

    def serve(self, watch_disk: bool) -> None:
        """Answer requests, report children that end, and watch the disk. The socket's EOFError ends this."""
        # When a child ends, Python writes a byte to this pipe, provided that SIGCHLD has a handler.
        wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        timeout = _DISK_CHECK_SECONDS if watch_disk else None
        next_disk_check = time.monotonic() + _DISK_CHECK_SECONDS
        while True:
            ready, _, _ = select.select([self._owner.fileno(), wakeup_reader], [], [], timeout)
            if wakeup_reader in ready:
                os.read(wakeup_reader, 65536)
                self._reap_children()
            if self._owner.fileno() in ready:
                self._answer(*wire.receive(self._owner))
            if watch_disk and time.monotonic() >= next_disk_check:
                if self._disk.outgrows_limit():
                    note = f"[killed: the sandbox's files passed {self._plan['storage_mb']} MB]\n"
                    self._exit_notes = dict.fromkeys(self._exit_replies, note)
                    self.signal([], [_EVERY_PROCESS], signal.SIGKILL)
                next_disk_check = time.monotonic() + _DISK_CHECK_SECONDS

    def _answer(self, request: tuple[int, str, list[Any]], fds: list[int]) -> None:
        """Carry out a request with the method of its name. Only `terminal` is answered with descriptors."""
        number, operation, arguments = request
        try:
            if operation == "terminal":
                fds += os.openpty()  # These are the two ends of a new pseudo-terminal.
                wire.send(self._owner, (number, None, None), fds)
            else:
                value = getattr(self, operation)(fds, *arguments)
                wire.send(self._owner, (number, None, value))
        except (OSError, RecursionError) as error:
            wire.send(self._owner, (number, getattr(error, "errno", 0) or 0, str(error)))
        for fd in fds:
            os.close(fd)

    def _reap_children(self) -> None:
        """Collect the children that have ended, and report those that the owner started.

        The others are orphans, which the kernel makes children of process 1.
        """
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(_EVERY_PROCESS, os.WNOHANG)
                if pid == 0:
                    return
                number = self._exit_replies.pop(pid, None)
                if number is None:
                    continue
                exit_code = os.waitstatus_to_exitcode(status)
                if exit_code < 0:  # A signal ended the child. A shell reports 128 plus the signal's number.
                    exit_code = 128 - exit_code
                wire.send(self._owner, (number, None, (exit_code, self._exit_notes.pop(pid, ""))))

    # The operations. Each gets the request's descriptors, and then its arguments.

    def signal(self, _: list[int], pids: list[int], signal_number: int) -> None:
        """Send a signal to those of the processes that still exist."""
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def written(self, _: list[int]) -> list[str]:
        """List the files and links that the sandbox has made or changed."""
        return self._disk.written()

    def touched(self, _: list[int]) -> list[str]:
        """List every path that may differ from the image's."""
        return self._disk.touched()

    def host_was_full(self, _: list[int]) -> bool:
        """Tell whether the host has run out of room, though the sandbox is within its limit."""
        return self._disk.host_was_full()

    def unpack(self, fds: list[int], members: list[unpacking.Member], folder: str) -> None:
        """Unpack the archive in `fds` into a folder of the sandbox."""
        unpacking.unpack(fds[0], members, self._root_fd, folder)

    def prepare_verifier(
        self, fds: list[int], tests: list[unpacking.Member], witness: list[unpacking.Member]
    ) -> None:
        """Unpack the archives `fds`, of the tests and the witness, for the next verifier alone to see.

        The witness is our code that records what the tests do. `tests` and `witness` list each archive's
        entries.
        """
        tests_fd, witness_fd = fds
        while self._verifier_mounts:
            _, mount_fd = self._verifier_mounts.popitem()
            os.close(mount_fd)
        for folder, mode in (("/tests", 0o755), ("/logs/verifier", 0o777), (mounts.WITNESS, 0o755)):
            self._verifier_mounts[folder] = kernel.detached_tmpfs()
            os.chmod(".", mode, dir_fd=self._verifier_mounts[folder])
        if self._image_tests:
            unpacking.unpack(*self._image_tests, self._verifier_mounts["/tests"], "/")
        unpacking.unpack(tests_fd, tests, self._verifier_mounts["/tests"], "/")
        unpacking.unpack(witness_fd, witness, self._verifier_mounts[mounts.WITNESS], "/")

    def rewards(self, _: list[int], reward_files: list[str], journal: str) -> dict[str, bytes]:
        """Read those of the last verifier's reward files and journal that exist as regular files."""
        folders = dict.fromkeys(reward_files, "/logs/verifier") | {journal: mounts.WITNESS}
        files = {}
        for name, folder in folders.items():
            with suppress(OSError):
                # Init must neither follow a link nor wait for the writer of a named pipe.
                flags = os.O_NOFOLLOW | os.O_NONBLOCK
                fd = os.open(os.path.basename(name), flags, dir_fd=self._verifier_mounts[folder])
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    files[name] = os.read(fd, _MAX_REWARD_BYTES)
                os.close(fd)
        return files

    def start(self, fds: list[int], exit_reply: int, job: str, arguments: dict[str, Any]) -> int:
        """Fork a child for a job, and return its pid. A reply with the number `exit_reply` reports its exit.

        `fds` are the child's stdin, stdout and stderr, and for `pack` then the archive. The jobs are:

        - `execute` runs a program of the agent.
        - `verify` runs the verifier.
        - `python` runs a Python package without starting a new interpreter.
        - `pack` writes files to an archive. If it fails, its exit code is the errno.
        """
        new_namespace = None
        if job != "verify" and self._agent_namespace is None:
            new_namespace = users.NewUserNamespace()
        pid = os.fork()
        if pid == 0:
            exit_code = 0
            try:
                self._confine_child(fds, new_namespace, job)
                _do_job(job, arguments)
            except BaseException as error:
                exit_code = _EXIT_CANNOT_RUN
                if job == "pack" and isinstance(error, OSError) and error.errno:
                    exit_code = error.errno
                os.write(1, f"{error}\n".encode(errors="replace"))
            finally:
                os._exit(exit_code)
        if new_namespace:
            self._agent_namespace = new_namespace.write_maps(pid, self._id_maps)
        self._exit_replies[pid] = exit_reply
        return pid

    def _confine_child(self, fds: list[int], new_namespace: users.NewUserNamespace | None, job: str) -> None:
        """In a new child, take up the job's streams, cgroups and namespaces, and give up init's rights."""
        signal.set_wakeup_fd(-1)
        os.setsid()  # The owner finds a command's processes by their session.
        for stream, fd in enumerate(fds[:3]):
            os.dup2(fd, stream)
        for fd in self._cgroup_fds:
            os.write(fd, b"0")  # The pid 0 stands for the writer. Init itself stays outside the limits.
        if job == "verify":
            kernel.unshare(kernel.CLONE_NEWNS)
            for folder, fd in self._verifier_mounts.items():
                kernel.attach(fd, folder)
        elif new_namespace:
            new_namespace.enter()
        else:
            assert self._agent_namespace is not None
            kernel.enter_namespace(self._agent_namespace)
        if job == "pack":
            os.dup2(fds[3], 0)  # The archive takes the place of stdin, and so stays open.
        kernel.close_from(3)  # Some lead to the host, and a path through /proc/self/fd would follow them.
        max_processes = self._plan["processes"]
        if max_processes:
            resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))
        # Without tracing, a verifier that is not root could not see the sockets of its own user's services.
        kernel.confine(self._plan["seccomp"], tracing=job == "verify")


def _do_job(job: str, arguments: dict[str, Any]) -> None:
    """Do one of the jobs of `_Init.start`, in a child that has been confined."""
    if job == "pack":
        jobs.pack(0, **arguments)
    elif job == "python":
        warm.run(**arguments)
    else:
        jobs.execute(**arguments, tracing=job == "verify")

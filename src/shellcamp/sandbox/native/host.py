"""Start the launcher that this program's native sandboxes share, with the user ids that the host allows.

The launcher's first process is the *zygote*, a small Python that forks each sandbox. The *owner* is this
shellcamp process. An *id map* translates the user ids inside a user namespace to those outside.
"""

import os
import pwd
import resource
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from shellcamp.core.errors import SandboxError
from shellcamp.core.files import cache_folder
from shellcamp.sandbox.images.image import SYSTEM_PATH
from shellcamp.sandbox.images.python import FIXED_HASH_SEED, PREFIX
from shellcamp.sandbox.native import cgroups
from shellcamp.sandbox.native.launcher import wire

# This starts the zygote, with `launcher` as a top-level package, so that nothing else of shellcamp is loaded.
# It blocks the compression modules, which `shutil` would import, and which would make each fork slower.
_ZYGOTE_SCRIPT = """
import sys
sys.path.append(sys.argv[1])
sys.modules.update(dict.fromkeys(("bz2", "lzma", "zlib")))
from launcher.zygote import main
main(int(sys.argv[2]), sys.argv[3], len(sys.argv) > 4)
"""
_WANTED_OPEN_FILES = 65536
_ONLY_ROOT = ["0", "0", "1"]
"""The words of an id map that has no user but root."""


def find_program(name: str) -> str | None:
    """Find a program of the host, also in the `sbin` folders that an ordinary user's PATH often lacks."""
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")


class Launcher:
    """The owner's handle on a zygote, the process that forks its sandboxes. Get one from `shared`."""

    _lock = threading.Lock()
    _shared: ClassVar[dict[str, "Launcher"]] = {}

    @classmethod
    def shared(cls, python: str = "") -> "Launcher":
        """Return this process's launcher, and start it if it is not running.

        `python` is the host's folder of an image's copy of this interpreter. Given one, return a separate
        launcher. If this host allows it, that one is `warm`: it runs on that copy, so its sandboxes start
        Python by a mere fork.
        """
        with cls._lock:
            launcher = cls._shared.get(python)
            if launcher is None or launcher._owner_pid != os.getpid() or launcher._zygote.poll() is not None:
                try:
                    launcher = cls(python)
                except (SandboxError, OSError):
                    if not python:
                        raise
                    # The copy may lie on a mount that allows no programs. A launcher on our own interpreter
                    # makes the same sandboxes, whose Python only starts more slowly.
                    launcher = cls("")
                cls._shared[python] = launcher
            return launcher

    def __init__(self, python: str) -> None:
        if sys.platform != "linux":
            raise SandboxError("the native sandbox needs Linux")
        self._owner_pid = os.getpid()
        self.warm = bool(python)
        """Whether the zygote runs the image's own Python, so that a fork can stand for a new interpreter."""
        self._channel, zygote_end = socket.socketpair()
        with zygote_end:
            self._zygote = _start_zygote(python, zygote_end.fileno())
        # The zygote answers with its id maps, with the text of an error, or with None if it needs maps.
        try:
            answer, _ = wire.receive(self._channel)
            self.rootless = answer is None
            """Whether the zygote needed a user namespace of its own in order to mount."""
            if self.rootless:
                _write_id_maps(self._zygote.pid)
                wire.send(self._channel, None)
                answer, _ = wire.receive(self._channel)
        except (EOFError, OSError) as error:
            answer = f"its launcher failed: {error!r}"
        if isinstance(answer, str):
            self._channel.close()
            self._zygote.wait()
            raise SandboxError(f"the sandbox did not start ({answer}); run `shellcamp doctor`")
        self.several_users = answer["uid_map"].split() != _ONLY_ROOT
        """Whether sandboxes can have other users than root."""
        self._swept: set[str] = set()
        # Each sandbox costs this process several descriptors.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_OPEN_FILES)), hard))

    def scratch_folder(self) -> str:
        """Return the folder for the sandboxes' files. At first use, have what killed runs left swept away."""
        folder = str(cache_folder() / "sandboxes")
        # The folder is private, because a sandbox may make programs that run as root whoever starts them.
        os.makedirs(folder, 0o700, exist_ok=True)
        if folder not in self._swept:
            self._swept.add(folder)
            with self._lock:
                cgroup_folders = {parent for parent, _ in cgroups.parents().values()}
                wire.send(self._channel, [folder, *cgroup_folders])
        return folder

    def connect(self) -> socket.socket:
        """Return the socket of a new sandbox, which awaits its plan and lives while the socket is open."""
        owner_end, sandbox_end = socket.socketpair()
        with sandbox_end, self._lock:
            wire.send(self._channel, None, [sandbox_end.fileno()])
        return owner_end


def _start_zygote(python: str, channel_fd: int) -> "subprocess.Popen[bytes]":
    """Start a zygote on this program's interpreter, or on the copy of it in the folder `python`.

    Either way Python loads no site packages, writes no byte code, and gets almost none of our variables.
    """
    if python:
        interpreter = [f"{python}/bin/python3", "-sSBP"]  # With -I, Python would ignore PYTHONHASHSEED.
        env = FIXED_HASH_SEED | {"LD_LIBRARY_PATH": f"{python}/lib"}
    else:
        interpreter = [sys.executable, "-ISB"]
        env = {"LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]} if "LD_LIBRARY_PATH" in os.environ else {}
    env["LD_BIND_NOW"] = "1"  # Otherwise each fork would look up anew the C functions that it calls.
    arguments = [str(Path(__file__).parent), str(channel_fd), PREFIX if python else ""]
    return subprocess.Popen(
        [*interpreter, "-Xutf8", "-c", _ZYGOTE_SCRIPT, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[channel_fd],
        env=env,
        cwd="/",
        umask=0o022,
        start_new_session=True,
    )


def _subordinate_ids(kind: str) -> list[tuple[int, int]]:
    """Return the ranges of uids or gids that this user may use in a user namespace, as first id and count.

    An administrator grants them in /etc/subuid and /etc/subgid.
    """
    own_names = {str(os.getuid())}
    with suppress(KeyError):
        own_names.add(pwd.getpwuid(os.getuid()).pw_name)
    with suppress(OSError, ValueError):
        rows = [line.strip().split(":") for line in Path(f"/etc/sub{kind}").read_text().splitlines()]
        return sorted((int(row[1]), int(row[2])) for row in rows if len(row) == 3 and row[0] in own_names)
    return []


def _write_id_maps(pid: int) -> None:
    """Write the id maps of a zygote's user namespace: this user is root, and its subordinate ids follow.

    buildah maps them in the same way, so the files in its layers have the right owners. Only the programs
    newuidmap and newgidmap may map subordinate ids. Without them, root is the only user.
    """
    for kind, own_id in (("uid", os.getuid()), ("gid", os.getgid())):
        ranges = [0, own_id, 1]
        next_id = 1
        for first, count in _subordinate_ids(kind):
            ranges += [next_id, first, count]
            next_id += count
        helper = find_program(f"new{kind}map") if next_id > 1 else None
        if (
            helper
            and subprocess.run([helper, str(pid), *map(str, ranges)], capture_output=True).returncode == 0
        ):
            continue
        if kind == "gid":  # The kernel takes an ordinary user's gid map only after this.
            Path(f"/proc/{pid}/setgroups").write_text("deny")
        Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {own_id} 1")

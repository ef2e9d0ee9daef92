"""What this host allows, and the launcher that this program's native sandboxes share."""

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

# Compression modules would only make each fork dearer.
_BOOT = """
import sys
sys.path.append(sys.argv[1])
sys.modules.update(dict.fromkeys(("bz2", "lzma", "zlib")))
from launcher.zygote import main
main(int(sys.argv[2]), sys.argv[3], len(sys.argv) > 4)
"""


def find_program(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")


class Launcher:
    _lock = threading.Lock()
    _shared: ClassVar[dict[str, "Launcher"]] = {}

    @classmethod
    def shared(cls, python: str = "") -> "Launcher":
        """With an image's `python`, one that is `warm` if it can be."""
        with cls._lock:
            known = cls._shared.get(python)
            if known is None or known._owner != os.getpid() or known._zygote.poll() is not None:
                try:
                    known = cls(python)
                except (SandboxError, OSError):
                    if not python:
                        raise
                    known = cls("")  # As when the cache allows no programs. The sandboxes are the same.
                cls._shared[python] = known
            return known

    def __init__(self, python: str) -> None:
        if sys.platform != "linux":
            raise SandboxError("the native sandbox needs Linux")
        self._owner, self.warm = os.getpid(), bool(python)
        program = [sys.executable, "-ISB"]
        env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        if python:  # -I would ignore the variable.
            program, env = (
                [f"{python}/bin/python3", "-sSBP"],
                FIXED_HASH_SEED | {"LD_LIBRARY_PATH": f"{python}/lib"},
            )
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._zygote = subprocess.Popen(
                [
                    *program,
                    "-Xutf8",
                    "-c",
                    _BOOT,
                    Path(__file__).parent,
                    str(theirs.fileno()),
                    PREFIX * self.warm,
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=env,
                cwd="/",
                umask=0o022,
                start_new_session=True,
            )
        try:
            maps = wire.receive(self._channel)[0]
            self.rootless = maps is None
            if self.rootless:
                _write_maps(self._zygote.pid)
                wire.send(self._channel, None)
                maps = wire.receive(self._channel)[0]
        except (EOFError, OSError) as error:
            maps = f"its launcher failed: {error!r}"
        if isinstance(maps, str):
            self._channel.close()
            self._zygote.wait()
            raise SandboxError(f"the sandbox did not start ({maps}); run `shellcamp doctor`")
        self.several_users = maps["uid_map"].split() != ["0", "0", "1"]
        self._swept: set[str] = set()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))

    def scratch(self) -> str:
        folder = str(cache_folder() / "sandboxes")
        # Private, because a sandbox may make programs that run as root.
        os.makedirs(folder, 0o700, exist_ok=True)
        if folder not in self._swept:
            self._swept.add(folder)
            with self._lock:
                wire.send(self._channel, [folder, *{parent for parent, _ in cgroups.parents().values()}])
        return folder

    def connect(self) -> socket.socket:
        """To a new sandbox, which awaits its plan and lives as long as this socket is open."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            wire.send(self._channel, None, [theirs.fileno()])
        return ours


def spare_ids(file: str) -> list[tuple[int, int]]:
    """This user's ranges in /etc/subuid or /etc/subgid."""
    names = {str(os.getuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    with suppress(OSError, ValueError):
        rows = [line.strip().split(":") for line in Path("/etc", file).read_text().splitlines()]
        return sorted((int(row[1]), int(row[2])) for row in rows if len(row) == 3 and row[0] in names)
    return []


def _write_maps(pid: int) -> None:
    """As buildah maps them, so that its layers have the right owners."""
    for kind, own in (("uid", os.getuid()), ("gid", os.getgid())):
        words, inside = [0, own, 1], 1
        for first, count in spare_ids(f"sub{kind}"):
            words += [inside, first, count]
            inside += count
        helper = find_program(f"new{kind}map") if inside > 1 else None
        if not helper or subprocess.run([helper, *map(str, (pid, *words))], capture_output=True).returncode:
            if kind == "gid":
                Path(f"/proc/{pid}/setgroups").write_text("deny")
            Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {own} 1")

"""The way out of a network namespace: slirp4netns, which keeps the host's loopback out of reach."""

import functools
import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.native.host import find_program

NAMESERVER = "10.0.2.3"


@functools.cache
def obstacle() -> str | None:
    if not find_program("slirp4netns"):
        return "slirp4netns is not installed; install that package"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "this user may not open /dev/net/tun; an administrator can `modprobe tun` and `chmod 666` it"
    return None


@functools.cache
def _host_resolver() -> str:
    with suppress(OSError):
        return Path("/etc/resolv.conf").read_text()
    return ""


def resolver() -> str:
    """Return the content of /etc/resolv.conf inside a sandbox."""
    kept = [line for line in _host_resolver().splitlines() if line.startswith(("search", "options"))]
    return "\n".join([f"nameserver {NAMESERVER}", *kept, ""])


def host_nameservers() -> list[str]:
    """Return the IPv4 addresses of the host's name servers."""
    return re.findall(r"^nameserver\s+(\d+(?:\.\d+){3})\b", _host_resolver(), re.MULTILINE)


@functools.cache
def _command() -> list[str]:
    options = ["--configure", "--mtu=65520", "--disable-host-loopback", "--enable-seccomp"]
    return [find_program("slirp4netns") or "slirp4netns", *options, "--netns-type=path"]


class Slirp:
    """It ends when its owner does. `ready` and `stop` block."""

    def __init__(self, net: int, user: int | None = None) -> None:
        (self._ready, ready), (leash, self._leash) = os.pipe(), os.pipe()
        fds: Sequence[int] = [ready, leash, net] + ([] if user is None else [user])
        argv = [*_command(), f"--ready-fd={ready}", f"--exit-fd={leash}"]
        argv += [] if user is None else [f"--userns-path=/proc/self/fd/{user}"]
        try:
            self.process = subprocess.Popen(
                [*argv, f"/proc/self/fd/{net}", "tap0"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._ready)
            os.close(self._leash)
            raise SandboxError(f"cannot start slirp4netns: {error}") from error
        finally:
            os.close(ready)
            os.close(leash)

    def fileno(self) -> int:
        """Readable once `ready` will not block."""
        return self._ready

    def ready(self) -> None:
        if not os.read(self._ready, 1):
            raise SandboxError("slirp4netns gave the sandbox no network; run `shellcamp doctor`")

    def stop(self) -> None:
        os.close(self._ready)
        os.close(self._leash)
        self.process.kill()
        self.process.wait()

"""Connect a network namespace to the outside, with slirp4netns.

A new network namespace has nothing but its own loopback. slirp4netns adds a virtual interface to it, and
turns that interface's packets into ordinary connections of the host. It needs no root, and keeps the host's
loopback out of reach.
"""

import functools
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.native.host import find_program

NAMESERVER = "10.0.2.3"
"""The address at which slirp4netns passes name lookups on to the host's name server."""


@functools.cache
def obstacle() -> str | None:
    """Return the reason why native sandboxes can get no network on this host, or None."""
    if not find_program("slirp4netns"):
        return "slirp4netns is not installed; install that package"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "this user may not open /dev/net/tun; an administrator can `modprobe tun` and `chmod 666` it"
    return None


@functools.cache
def _host_resolv_conf() -> str:
    with suppress(OSError):
        return Path("/etc/resolv.conf").read_text()
    return ""


def resolv_conf() -> str:
    """Return the content of /etc/resolv.conf inside a sandbox."""
    kept = [line for line in _host_resolv_conf().splitlines() if line.startswith(("search", "options"))]
    return "\n".join([f"nameserver {NAMESERVER}", *kept, ""])


def host_nameservers() -> list[str]:
    """Return the IPv4 addresses of the host's name servers."""
    return re.findall(r"^nameserver\s+(\d+(?:\.\d+){3})\b", _host_resolv_conf(), re.MULTILINE)


@functools.cache
def _command() -> list[str]:
    options = ["--configure", "--mtu=65520", "--disable-host-loopback", "--enable-seccomp"]
    return [find_program("slirp4netns") or "slirp4netns", *options, "--netns-type=path"]


class Slirp:
    """A running slirp4netns, which ends at the latest when this process does.

    It is given a descriptor of the network namespace. If this program is not root, it also needs one of the
    user namespace that owns the network.
    """

    def __init__(self, network_fd: int, user_namespace_fd: int | None = None) -> None:
        # slirp4netns writes to the first pipe when the network is up, and exits when the second one closes.
        self._ready_reader, ready_writer = os.pipe()
        exit_reader, self._exit_writer = os.pipe()
        fds = [ready_writer, exit_reader, network_fd]
        argv = [*_command(), f"--ready-fd={ready_writer}", f"--exit-fd={exit_reader}"]
        if user_namespace_fd is not None:
            fds.append(user_namespace_fd)
            argv.append(f"--userns-path=/proc/self/fd/{user_namespace_fd}")
        try:
            self.process = subprocess.Popen(
                [*argv, f"/proc/self/fd/{network_fd}", "tap0"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._ready_reader)
            os.close(self._exit_writer)
            raise SandboxError(f"cannot start slirp4netns: {error}") from error
        finally:
            os.close(ready_writer)
            os.close(exit_reader)

    def fileno(self) -> int:
        """Return a descriptor that becomes readable once `wait_until_ready` will not block."""
        return self._ready_reader

    def wait_until_ready(self) -> None:
        """Block until the network is up. Raise SandboxError if slirp4netns ends first."""
        if not os.read(self._ready_reader, 1):
            raise SandboxError("slirp4netns gave the sandbox no network; run `shellcamp doctor`")

    def stop(self) -> None:
        """Kill slirp4netns, and block until it has ended. Its interface and all connections go with it."""
        os.close(self._ready_reader)
        os.close(self._exit_writer)
        self.process.kill()
        self.process.wait()

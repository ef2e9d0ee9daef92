"""Made-up machines: namespaces with their own network and name, wired only to each other.

The first machine holds the switch. None has a default route or a link to the real host, and each has its own
/etc/hosts, in which its name is a loopback address, as on Debian.
"""

import os
import subprocess
from pathlib import Path

from tests.support.services import PATH, lacking, need

_BOOT = """
hostname "$0"; mount --bind "$1/hosts" /etc/hosts; mount --bind "$1/resolv.conf" /etc/resolv.conf
ip link set lo up; echo ready; read -r _
"""
_NAMESPACES = {"net": "net", "uts": "uts", "mount": "mnt"}
"""The options of unshare and nsenter, with the names that /proc has for them."""


class Machines:
    """Machines with these names, at 10.77.0.1 and the addresses after it. They end with this process."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        if os.getuid() != 0:
            lacking("only root can link network namespaces")
        need("ip", "ss", "unshare")
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        self.launcher = [
            need("nsenter"),
            *(f"--{option}={folder}/{{host}}/ns/{entry}" for option, entry in _NAMESPACES.items()),
        ]
        """The words before a command that is to run on `{host}`. It starts in the root folder."""
        self._folder = folder
        self._switch = names[0]
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "Machines":
        try:
            for name in self.addresses:
                self._boot(name)
                self._wire(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_) -> None:
        while self._processes:
            self._processes.popitem()[1].communicate()

    def prefix(self, name: str) -> list[str]:
        """Return the words that run a command on a machine, in the present folder."""
        return [*(word.replace("{host}", name) for word in self.launcher), "env", f"--chdir={Path.cwd()}"]

    def shell(self, name: str, script: str) -> str:
        """Run a script on a machine, and return its output."""
        argv = [*self.prefix(name), "sh", "-ec", script]
        return subprocess.run(argv, check=True, env={"PATH": PATH}, stdout=subprocess.PIPE, text=True).stdout

    def unplug(self, name: str) -> None:
        """Cut a machine off without a word to the others, whose connections to it stay open and silent."""
        self.shell(self._switch, f"ip link set to-{name} down")

    def _boot(self, name: str) -> None:
        own = self._folder / name
        own.mkdir(parents=True)
        (own / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        (own / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        unshare = ["unshare", *(f"--{option}" for option in _NAMESPACES)]
        process = self._processes[name] = subprocess.Popen(
            [*unshare, "sh", "-ec", _BOOT, name, own],
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert process.stdout.readline() == b"ready\n"
        (own / "ns").symlink_to(f"/proc/{process.pid}/ns")

    def _wire(self, name: str) -> None:
        """Give a machine its address, on an interface whose name no other machine has."""
        interface = f"eth-{name}"
        if name == self._switch:
            self.shell(name, f"ip link add name {interface} type bridge")
        else:
            far_end = f"name {interface} netns {self._processes[name].pid}"
            self.shell(self._switch, f"ip link add name to-{name} type veth peer {far_end}")
            self.shell(self._switch, f"ip link set to-{name} master eth-{self._switch} up")
        self.shell(name, f"ip address add {self.addresses[name]}/24 dev {interface}")
        self.shell(name, f"ip link set {interface} up")

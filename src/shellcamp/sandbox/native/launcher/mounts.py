"""ImageBuild a sandbox's file tree and its loopback."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

from . import kernel
from .kernel import NODEV, NOEXEC, NOSUID, RDONLY
from .wire import LaunchPlan

WITNESS = "/logs/.witness"
GRADER_FOLDERS = ("/tests", "/logs", "/logs/verifier", WITNESS)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
_LINKS |= {name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))}
_SIOCADDRT, _SIOCSIFFLAGS = 0x890B, 0x8914


class Host:
    """What is the same for every sandbox."""

    def __init__(self) -> None:
        with open("/proc/self/uid_map") as file:
            ranges = [line.split() for line in file]
        self.real_root = ranges == [["0", "0", "4294967295"]]
        self.read_only: list[str] = []
        self.masked: list[str] = []
        # If the sandbox's root is the host's, it owns the kernel's files, and needs no capability for them.
        if os.stat("/proc/version").st_uid == 0:
            for entry in os.scandir("/proc"):
                if not entry.name.isdigit() and not entry.is_symlink():
                    if entry.is_dir() or entry.stat().st_mode & 0o200:
                        self.read_only.append(entry.path)
                    elif entry.name == "keys" or not entry.stat().st_mode & 0o004:
                        self.masked.append(entry.path)


def build(plan: LaunchPlan, scratch: str, host: Host) -> tuple[dict[str, int], bool]:
    """Ends inside the new root. Returns each overlay's record of changes, and if it is in memory."""
    in_memory = plan["in_memory"]
    try:
        uppers = _overlays(plan, scratch, host, in_memory)
    except OSError:
        if in_memory:
            raise
        in_memory = True  # NFS, or another overlay, cannot hold the changes.
        uppers = _overlays(plan, scratch, host, in_memory)
    targets = _prepare(plan)
    for target, source in zip(targets, plan["read_only"].values(), strict=True):
        kernel.bind_read_only(source, f"root{target}")
    _devices(plan)
    _kernel_files(host)
    _show_limits(plan, os.path.basename(scratch))
    if plan["guarded"]:
        # A mount point cannot be removed or renamed, so none can be pulled from under the verifier.
        for folder in GRADER_FOLDERS:
            kernel.mount(f"root{folder}", f"root{folder}", flags=kernel.BIND)
    kernel.make_root("root")
    return uppers, in_memory


def _overlays(plan: LaunchPlan, scratch: str, host: Host, in_memory: bool) -> dict[str, int]:
    if in_memory:
        kernel.mount("disk", scratch, "tmpfs", options=f"size={plan['storage_mb']}m")
    os.chdir(scratch)
    os.mkdir("root")
    uppers = {}
    for index, (target, folders) in enumerate(plan["layers"].items()):
        os.mkdir(f"upper{index}")
        os.mkdir(f"work{index}")
        # Descriptors stand for the folders, whose names may be long or hold commas and colons.
        fds = [os.open(folder, os.O_PATH) for folder in folders]
        lower = ":".join(f"/proc/self/fd/{fd}" for fd in fds)
        options = f"lowerdir={lower},upperdir=upper{index},workdir=work{index},volatile"
        if os.path.islink(f"root{target}"):
            raise OSError(f"the image's {target} is a link")
        kernel.mount(
            "overlay", f"root{target}", "overlay", NODEV, options + ",userxattr" * (not host.real_root)
        )
        for fd in fds:
            os.close(fd)
        uppers[target] = os.open(f"upper{index}", os.O_RDONLY)
    return uppers


def _prepare(plan: LaunchPlan) -> list[str]:
    """Make the mount points, in a chroot so that the image's links stay inside. Returns the binds'."""
    outside, here = os.open("/", os.O_PATH), os.open(".", os.O_PATH)
    folders = [os.path.isdir(source) for source in plan["read_only"].values()]
    os.chroot("root")
    os.chdir("/")
    for folder in ("/proc", "/dev", "/sys", "/etc", *GRADER_FOLDERS, "/logs/agent", "/logs/artifacts"):
        if os.path.islink(folder) or os.path.isfile(folder):
            os.unlink(folder)
        with suppress(FileExistsError):
            os.mkdir(folder)
        if folder.startswith("/logs/"):
            os.chmod(folder, 0o777)
    with suppress(FileExistsError):
        os.mkdir("/tmp")
        os.chmod("/tmp", 0o1777)
    os.makedirs(plan["workdir"], exist_ok=True)
    for path, text in plan["files"].items():
        with suppress(FileNotFoundError):
            os.unlink(path)
        with open(path, "xb", 0) as file:
            file.write(text.encode())
    with suppress(FileExistsError):
        os.symlink("/proc/mounts", "/etc/mtab")
    targets = [os.path.realpath(target) for target in plan["read_only"]]
    for target, is_folder in zip(targets, folders, strict=True):
        os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
        if not os.path.exists(target):
            os.mknod(target)
    os.fchdir(outside)
    os.chroot(".")
    os.fchdir(here)
    os.close(outside)
    os.close(here)
    return targets


def _devices(plan: LaunchPlan) -> None:
    kernel.mount("dev", "root/dev", "tmpfs", NOSUID, f"mode=755,size={min(plan['storage_mb'], 1024)}m")
    for device in (*_DEVICES, *plan["devices"]):
        os.mknod(f"root{device}")
        kernel.bind_read_only(device, f"root{device}")  # It can still be written to, but not chmodded.
    for name, target in _LINKS.items():
        os.symlink(target, f"root/dev/{name}")
    os.mkdir("root/dev/shm")
    os.chmod("root/dev/shm", 0o1777)
    os.mkdir("root/dev/pts")
    kernel.mount("devpts", "root/dev/pts", "devpts", NOSUID | NOEXEC, "ptmxmode=666,mode=620,max=256")


def _kernel_files(host: Host) -> None:
    # Not read-only as a whole, because debuggers write to /proc/PID/mem.
    kernel.mount("proc", "root/proc", "proc", NOSUID | NODEV | NOEXEC)
    for path in host.read_only:
        kernel.bind_read_only(f"root{path}", f"root{path}")
    for path in host.masked:
        kernel.mount("root/dev/null", f"root{path}", flags=kernel.BIND)
    with suppress(PermissionError):  # A host that masks parts of its own /sys allows no other.
        kernel.mount("sysfs", "root/sys", "sysfs", RDONLY | NOSUID | NODEV | NOEXEC)
    for folder in ("root/sys/firmware", "root/sys/devices/virtual/powercap", "root/sys/devices/virtual/dmi"):
        if os.path.isdir(folder):
            kernel.mount("empty", folder, "tmpfs", RDONLY)


def _show_limits(plan: LaunchPlan, name: str) -> None:
    """A JVM sizes itself by them, and would otherwise take the host's memory for its own."""
    top = "root/sys/fs/cgroup"
    for group in plan["cgroups"]:
        controllers = {file.partition(".")[0] for file in group["limits"]} - {"pids"}
        if controllers and os.path.isdir(target := top):
            if group["join"] == "tasks":  # Version 1 has a folder for each controller.
                if not os.listdir(top):
                    kernel.mount("cgroups", top, "tmpfs", options="size=4k,mode=755")
                os.mkdir(target := f"{top}/{min(controllers)}")
            kernel.bind_read_only(f"{group['parent']}/{name}", target)


def loopback(maps: dict[str, str]) -> None:
    """The sandbox has no capability over its network, so low ports and ping are opened to all."""
    socket.sethostname("sandbox")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", 1))
        # Else a socket bound to the outer interface could send to 127.0.0.1, which is the host's there.
        addresses = [struct.pack("H2xB11x", socket.AF_INET, first) for first in (127, 0, 255)]
        fcntl.ioctl(handle, _SIOCADDRT, struct.pack("L16s16s16sH62x", 0, *addresses, 0x201))
    first, _, count = maps["gid_map"].split()[-3:]
    with suppress(OSError):
        kernel.write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
        last = min(int(first) + int(count), 1 << 31) - 1
        kernel.write("/proc/sys/net/ipv4/ping_group_range", f"0 {last}")

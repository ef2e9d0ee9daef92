"""Build a sandbox's file tree and its loopback network. Init does this in the sandbox's new namespaces.

The tree is put together in the sandbox's scratch folder, which is the working directory meanwhile. So the
relative path `root/dev` is what will be /dev once `root` has become the root.

Init is the sandbox's process 1, and the plan is the description of the sandbox that it was sent. The zygote
is the process from which all sandboxes are forked. `__init__.py` explains the Linux terms.
"""

import fcntl
import os
import socket
import stat
import struct
from contextlib import suppress

from . import kernel, users
from .kernel import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from .wire import LaunchPlan

WITNESS = "/logs/.witness"
"""The folder of the code that watches the verifier, repeated from `sandbox/base.py`."""
_VERIFIER_FOLDERS = ("/tests", "/logs", "/logs/verifier", WITNESS)
STANDARD_FOLDERS = ("/proc", "/dev", "/sys", "/etc", *_VERIFIER_FOLDERS, "/logs/agent", "/logs/artifacts")
"""The folders that every sandbox has. Those below /logs are open to all users."""
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
_LINKS_IN_DEV = {
    "fd": "/proc/self/fd",
    "ptmx": "pts/ptmx",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}
_MAX_DEV_MB = 1024
_HIDDEN_IN_SYS = ("/sys/firmware", "/sys/devices/virtual/powercap", "/sys/devices/virtual/dmi")
"""These folders tell of the host's hardware and its use of power."""
_SIOCADDRT = 0x890B  # This ioctl adds a route.
_SIOCSIFFLAGS = 0x8914  # This ioctl sets the flags of a network interface.
_IFF_UP = 0x1
_RTF_UP, _RTF_REJECT = 0x1, 0x200


class HostKernel:
    """The facts about the host that the mounts depend on. The zygote finds them once for all sandboxes."""

    def __init__(self) -> None:
        with open("/proc/self/uid_map") as file:
            ranges = [line.split() for line in file]
        self.is_real_root = ranges == [users.FULL_RANGE.split()]
        """Whether this process is root of the host, and not only of a user namespace."""
        self.read_only: list[str] = []
        """The paths in /proc through which root could change the kernel's settings."""
        self.masked: list[str] = []
        """The files in /proc that tell root more than they tell other users."""
        # If the sandbox's root is the host's, it owns the kernel's files, and needs no capability for them.
        if os.stat("/proc/version").st_uid == 0:
            for entry in os.scandir("/proc"):
                if entry.name.isdigit() or entry.is_symlink():  # It belongs to a process.
                    continue
                if entry.is_dir() or entry.stat().st_mode & stat.S_IWUSR:
                    self.read_only.append(entry.path)
                elif entry.name == "keys" or not entry.stat().st_mode & stat.S_IROTH:
                    self.masked.append(entry.path)


def build_root(plan: LaunchPlan, scratch: str, host: HostKernel) -> tuple[dict[str, int], bool]:
    """Mount a sandbox's files, and make them this process's root.

    Return a descriptor of each overlay's upper folder, by mount point, and whether those lie in memory.
    """
    in_memory = plan["in_memory"]
    try:
        uppers = _mount_overlays(plan, scratch, host, in_memory)
    except OSError:
        if in_memory:
            raise
        in_memory = True  # NFS, or another overlay, cannot hold an upper folder.
        uppers = _mount_overlays(plan, scratch, host, in_memory)
    targets = _make_mount_points(plan)
    for target, source in zip(targets, plan["read_only"].values(), strict=True):
        kernel.bind_read_only(source, f"root{target}")
    _mount_dev(plan)
    _mount_proc_and_sys(host)
    _mount_cgroups(plan, os.path.basename(scratch))
    if plan["guarded"]:
        # Each folder is mounted on itself. The agent cannot remove or rename a mount point, so the verifier
        # is sure to find these folders.
        for folder in _VERIFIER_FOLDERS:
            kernel.mount(f"root{folder}", f"root{folder}", flags=MS_BIND)
    kernel.pivot_root("root")
    return uppers, in_memory


def _mount_overlays(plan: LaunchPlan, scratch: str, host: HostKernel, in_memory: bool) -> dict[str, int]:
    """Change to the scratch folder, mount the image's layers below `root`, and open the upper folders."""
    if in_memory:
        kernel.mount("disk", scratch, "tmpfs", options=f"size={plan['storage_mb']}m")
    os.chdir(scratch)
    os.mkdir("root")
    uppers = {}
    for index, (target, layers) in enumerate(plan["layers"].items()):
        os.mkdir(f"upper{index}")
        os.mkdir(f"work{index}")  # An overlay needs this folder for its own use.
        # Descriptors stand for the layers, whose names may be long or hold commas and colons.
        layer_fds = [os.open(layer, os.O_PATH) for layer in layers]
        lower = ":".join(f"/proc/self/fd/{fd}" for fd in layer_fds)
        # `volatile` skips all syncing to disk, which is of no use for files that are thrown away.
        options = f"lowerdir={lower},upperdir=upper{index},workdir=work{index},volatile"
        if not host.is_real_root:
            options += ",userxattr"  # The overlay then keeps its notes in attributes that any user may write.
        if os.path.islink(f"root{target}"):
            raise OSError(f"the image's {target} is a link")
        kernel.mount("overlay", f"root{target}", "overlay", MS_NODEV, options)
        for fd in layer_fds:
            os.close(fd)
        uppers[target] = os.open(f"upper{index}", os.O_RDONLY)
    return uppers


def _make_mount_points(plan: LaunchPlan) -> list[str]:
    """Make the files and folders that a sandbox needs, and return the real paths of the read-only mounts.

    This happens inside a chroot, so that the image's links cannot lead to the host's files.
    """
    host_root_fd = os.open("/", os.O_PATH)
    scratch_fd = os.open(".", os.O_PATH)
    are_folders = [os.path.isdir(source) for source in plan["read_only"].values()]
    os.chroot("root")
    os.chdir("/")
    _make_standard_files(plan)
    targets = [os.path.realpath(target) for target in plan["read_only"]]
    for target, is_folder in zip(targets, are_folders, strict=True):
        os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
        if not os.path.exists(target):
            os.mknod(target)  # This makes an empty file, since a file can only be mounted on a file.
    # The two descriptors are the way back out of the chroot.
    os.fchdir(host_root_fd)
    os.chroot(".")
    os.fchdir(scratch_fd)
    os.close(host_root_fd)
    os.close(scratch_fd)
    return targets


def _make_standard_files(plan: LaunchPlan) -> None:
    """Inside the chroot, make the folders that every sandbox has, and write the plan's files."""
    for folder in STANDARD_FOLDERS:
        make_standard_folder(folder)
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


def make_standard_folder(folder: str, root: str = "") -> None:
    """Make one of `STANDARD_FOLDERS` below `root`, in place of any file or link of that name.

    A folder that is as it should be is left alone, since any change would copy it to the upper folder.
    """
    path = root + folder
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        mode = 0
    if not stat.S_ISDIR(mode):
        if mode:
            os.unlink(path)
        os.mkdir(path)
        os.chmod(path, 0o755)
    if folder.startswith("/logs/") and mode != stat.S_IFDIR | 0o777:
        os.chmod(path, 0o777)


def _mount_dev(plan: LaunchPlan) -> None:
    """Make a /dev with a few of the host's devices, and with pseudo-terminals of the sandbox's own."""
    size_mb = min(plan["storage_mb"], _MAX_DEV_MB)
    kernel.mount("dev", "root/dev", "tmpfs", MS_NOSUID, f"mode=755,size={size_mb}m")
    for device in (*_DEVICES, *plan["devices"]):
        os.mknod(f"root{device}")
        # A read-only device can still be written to, but its mode and owner on the host cannot be changed.
        kernel.bind_read_only(device, f"root{device}")
    for name, target in _LINKS_IN_DEV.items():
        os.symlink(target, f"root/dev/{name}")
    os.mkdir("root/dev/shm")
    os.chmod("root/dev/shm", 0o1777)
    os.mkdir("root/dev/pts")
    kernel.mount("devpts", "root/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=666,mode=620,max=256")


def _mount_proc_and_sys(host: HostKernel) -> None:
    """Mount the kernel's own file systems, without the parts that would change or reveal the host."""
    # /proc is not read-only as a whole, because debuggers write to /proc/PID/mem.
    kernel.mount("proc", "root/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    for path in host.read_only:
        kernel.bind_read_only(f"root{path}", f"root{path}")
    for path in host.masked:
        kernel.mount("root/dev/null", f"root{path}", flags=MS_BIND)
    with suppress(PermissionError):  # A host that masks parts of its own /sys allows no new one.
        kernel.mount("sysfs", "root/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)
    for folder in _HIDDEN_IN_SYS:
        if os.path.isdir(f"root{folder}"):
            kernel.mount("empty", f"root{folder}", "tmpfs", MS_RDONLY)


def _mount_cgroups(plan: LaunchPlan, name: str) -> None:
    """Show the sandbox's limits on memory and CPU in /sys/fs/cgroup, read-only.

    A JVM sizes itself by them, and would otherwise take the host's memory for its own.
    """
    top = "root/sys/fs/cgroup"
    for cgroup in plan["cgroups"]:
        controllers = {file.partition(".")[0] for file in cgroup["limits"]} - {"pids"}
        if not controllers or not os.path.isdir(top):
            continue
        target = top
        # A cgroup of version 1 is joined through the kernel's file `tasks`, and has a folder by controller.
        if cgroup["join"] == "tasks":
            if not os.listdir(top):
                kernel.mount("cgroups", top, "tmpfs", options="size=4k,mode=755")
            target = f"{top}/{min(controllers)}"
            os.mkdir(target)
        kernel.bind_read_only(f"{cgroup['parent']}/{name}", target)


def set_up_network(id_maps: users.IdMaps) -> None:
    """Set the host name, and bring up the loopback interface of a new network namespace.

    The sandbox will have no capability over its network, so low ports and ping are opened to all its users.
    """
    socket.sethostname("sandbox")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))  # This is a struct ifreq.
        # A sandbox with a network later gets a second interface, which leads out through the host. A packet
        # for 127.0.0.1 on that one would reach the host's loopback. This route, a struct rtentry, refuses it.
        destination, gateway, mask = _socket_address(127), _socket_address(0), _socket_address(255)
        route = struct.pack("L16s16s16sH62x", 0, destination, gateway, mask, _RTF_UP | _RTF_REJECT)
        fcntl.ioctl(handle, _SIOCADDRT, route)
    first_gid, _, count = id_maps["gid_map"].split()[-3:]  # This is the last range of the map.
    with suppress(OSError):
        kernel.write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
        last_gid = min(int(first_gid) + int(count), 1 << 31) - 1
        kernel.write_setting("/proc/sys/net/ipv4/ping_group_range", f"0 {last_gid}")


def _socket_address(first_byte: int) -> bytes:
    """Encode the IPv4 address `first_byte`.0.0.0 as a struct sockaddr_in."""
    return struct.pack("H2xB11x", socket.AF_INET, first_byte)

"""System calls that Python has no wrapper for.

The constants have the names that the kernel's headers give them, so the manual pages explain them.
"""

import ctypes
import errno
import os
import struct

# These flags of `unshare` name the kinds of namespace.
CLONE_NEWNS = 0x20000  # This one is for mounts.
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

# These are flags of `mount`.
MS_RDONLY = 1
MS_NOSUID = 2  # A program's set-user-id bit has no effect.
MS_NODEV = 4  # Device files cannot be opened.
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_BIND = 4096  # An existing file or folder is shown at a second place.
MS_REC = 16384  # The mounts below the given one are included.
MS_SLAVE = 1 << 19  # Mounts spread into this namespace, but not out of it.

_KEPT_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "NET_RAW": 13,
    "SYS_CHROOT": 18,
    "MKNOD": 27,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
"""The capabilities that a sandbox's root keeps, with their numbers. They are Docker's default set."""
_KEPT_MASK = sum(1 << number for number in _KEPT_CAPABILITIES.values())
_CAP_SYS_PTRACE = 19
_LINUX_CAPABILITY_VERSION_3 = 0x20080522

# These are operations of `prctl`, which changes a setting of the calling process, and their arguments.
_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2
_SECCOMP_MODE_FILTER = 2
_BPF_INSTRUCTION_BYTES = 8

# An older libc lacks these calls, so they are made by number. The numbers are the same on every architecture.
_SYS_MOVE_MOUNT = 429
_SYS_FSOPEN = 430
_SYS_FSCONFIG = 431
_SYS_FSMOUNT = 432
_SYS_CLOSE_RANGE = 436
_SYS_OPENAT2 = 437

_AT_FDCWD = -100
_FSOPEN_CLOEXEC = 1
_FSMOUNT_CLOEXEC = 1
_FSCONFIG_CMD_CREATE = 6
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MNT_DETACH = 2
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_IN_ROOT = 0x10
_OPEN_HOW = struct.pack("QQQ", os.O_DIRECTORY | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
_ARGUMENT_ADDRESSES = slice(45, 47)
"""Where arg_start and arg_end stand among the fields that follow the name in /proc/PID/stat."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p)
_libc.prctl.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
# These are looked up once here, and not anew in each fork.
_unshare, _setns, _capset, _syscall = _libc.unshare, _libc.setns, _libc.capset, _libc.syscall
_pivot_root, _umount = _libc.pivot_root, _libc.umount2


def _check(result: int, action: str) -> int:
    """Return a system call's result, or raise its error."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{action}: {os.strerror(code)}")
    return result


# Namespaces and mounts.


def unshare(kinds: int) -> None:
    """Move this process into new namespaces, whose kinds are given as `CLONE_` flags."""
    _check(_unshare(kinds), "unshare")


def enter_namespace(fd: int) -> None:
    """Move this process into an existing namespace, given as a descriptor of /proc/PID/ns/KIND."""
    _check(_setns(fd, 0), "setns")


def mount(source: str, target: str, file_system: str = "", flags: int = 0, options: str = "") -> None:
    """Mount `source` on `target`. For a file system without a device, such as tmpfs, `source` is a label."""
    result = _libc.mount(
        os.fsencode(source), os.fsencode(target), file_system.encode(), flags, options.encode()
    )
    _check(result, f"mount {file_system or source} on {target}")


def bind_read_only(source: str, target: str) -> None:
    """Show a file or a folder at `target`, read-only. The kernel needs a second call for the flag."""
    mount(source, target, flags=MS_BIND | MS_REC)
    # A user namespace may not clear the flags that the mount came with.
    locked_flags = os.statvfs(target).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mount("", target, flags=MS_BIND | MS_REMOUNT | MS_RDONLY | locked_flags)


def detached_tmpfs() -> int:
    """Make a file system in memory that has no path. Until `attach`, only its descriptor reaches it."""
    context = _check(_syscall(_SYS_FSOPEN, b"tmpfs", _FSOPEN_CLOEXEC), "fsopen")
    try:
        _check(_syscall(_SYS_FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0), "fsconfig")
        return _check(_syscall(_SYS_FSMOUNT, context, _FSMOUNT_CLOEXEC, 0), "fsmount")
    finally:
        os.close(context)


def attach(fd: int, target: str) -> None:
    """Mount a file system from `detached_tmpfs` on `target`."""
    result = _syscall(_SYS_MOVE_MOUNT, fd, b"", _AT_FDCWD, target.encode(), _MOVE_MOUNT_F_EMPTY_PATH)
    _check(result, f"mount on {target}")


def pivot_root(folder: str) -> None:
    """Make a mounted folder the root of this mount namespace, and drop all of the host's mounts.

    After a mere chroot those would still be there, and a known trick leads root back to them.
    """
    os.chdir(folder)
    _check(_pivot_root(b".", b"."), "pivot_root")  # The old root now lies on top of the new one.
    _check(_umount(b".", _MNT_DETACH), "umount")
    os.chdir("/")


# Files.


def open_folder(root_fd: int, path: str) -> int:
    """Open a folder as if `root_fd` were the root, so that no link and no `..` leads out of it.

    The "magic" links of /proc, such as /proc/self/fd/3, can lead anywhere, and are refused.
    """
    for _ in range(100):  # The kernel asks for a retry when a rename or a mount raced with the call.
        fd = _syscall(_SYS_OPENAT2, root_fd, os.fsencode(path), _OPEN_HOW, ctypes.c_size_t(len(_OPEN_HOW)))
        if fd >= 0 or ctypes.get_errno() != errno.EAGAIN:
            break
    return _check(fd, path)


def close_from(first_fd: int) -> None:
    """Close all descriptors from `first_fd` on. With an old libc, `os.closerange` would try every number."""
    _check(_syscall(_SYS_CLOSE_RANGE, first_fd, -1, 0), "close_range")


def write_setting(path: str, text: str) -> None:
    """Write to one of the kernel's files, such as those in /proc, which take a value in a single write."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


# The rights of a process.


def confine(seccomp: bytes, tracing: bool) -> None:
    """Install a seccomp filter, and give up for good all capabilities but Docker's default ones.

    With `tracing`, the process also keeps CAP_SYS_PTRACE, the right to inspect other processes.

    The filter comes first. A process that has given up its rights may install one only together with the flag
    `no_new_privs`, which would break `su` and `sudo`.
    """
    program = ctypes.create_string_buffer(seccomp)
    header = struct.pack(
        "HP", len(seccomp) // _BPF_INSTRUCTION_BYTES, ctypes.addressof(program)
    )  # sock_fprog
    _check(_libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0), "seccomp")
    kept = _KEPT_MASK
    if tracing:
        kept |= 1 << _CAP_SYS_PTRACE
    # The bounding set limits the capabilities that any later program can gain, as root would at each exec.
    for capability in range(64):
        if kept & (1 << capability):
            continue
        if _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) < 0:
            break  # This is past the last capability that the kernel knows.
    _set_capabilities(kept)
    # A change of user clears all capabilities unless this is set, and `keep_tracing` would find none.
    _libc.prctl(_PR_SET_KEEPCAPS, int(tracing), 0, 0, 0)


def keep_tracing() -> None:
    """Hand CAP_SYS_PTRACE, and no other capability, on to the programs of a user who is not root.

    Call this after `confine` with `tracing` and the change of user. It makes the capability "ambient", which
    is the only kind that such a user keeps across an exec.
    """
    _set_capabilities(1 << _CAP_SYS_PTRACE, inheritable=1 << _CAP_SYS_PTRACE)
    _check(_libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_SYS_PTRACE, 0, 0), "prctl")


def _set_capabilities(mask: int, inheritable: int = 0) -> None:
    """Make `mask` this process's effective and permitted capabilities. It covers the first 32."""
    header = struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0)
    _check(_capset(header, struct.pack("6I", mask, mask, inheritable, 0, 0, 0)), "capset")


def hide_process(name: str) -> None:
    """Keep others from inspecting this process, and show `name` as its name and its command line.

    A sandbox's processes cannot trace a process that is not "dumpable", or read its memory or descriptors.
    The new name keeps `pgrep python` in a sandbox from finding the launcher.
    """
    _check(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0), "prctl")
    _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
    # The kernel reads a command line from the process's own memory, so that is overwritten.
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARGUMENT_ADDRESSES])
    ctypes.memmove(start, name.encode().ljust(end - start, b"\0"), end - start)

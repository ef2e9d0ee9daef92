"""System calls that Python has no wrapper for."""

import ctypes
import errno
import os
import struct

NEWNS, NEWUTS, NEWIPC, NEWUSER = 0x20000, 0x4000000, 0x8000000, 0x10000000
NEWPID, NEWNET = 0x20000000, 0x40000000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND, REC, SLAVE = 1, 2, 4, 8, 32, 4096, 16384, 1 << 19

# Docker's default set: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
# NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
_KEPT = 0xA80425FB
_PTRACE = 19
_SET_DUMPABLE, _SET_KEEPCAPS, _SET_NAME, _SET_SECCOMP, _CAPBSET_DROP, _CAP_AMBIENT = 4, 8, 15, 22, 24, 47
# The same on every architecture.
_MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _CLOSE_RANGE, _OPENAT2 = 429, 430, 431, 432, 436, 437
_IN_ROOT = struct.pack("QQQ", os.O_DIRECTORY | os.O_CLOEXEC, 0, 0x12)  # RESOLVE_IN_ROOT and NO_MAGICLINKS

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p)
_libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_void_p] * 4)
_unshare, _setns, _capset, _syscall = _libc.unshare, _libc.setns, _libc.capset, _libc.syscall
_pivot_root, _umount = _libc.pivot_root, _libc.umount2


def _check(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result


def unshare(kinds: int) -> None:
    _check(_unshare(kinds), "unshare")


def enter_namespace(fd: int) -> None:
    _check(_setns(fd, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = os.fsencode(source), os.fsencode(target), kind.encode()
    _check(_libc.mount(*words, flags, options.encode()), f"mount {kind or source} on {target}")


def bind_read_only(source: str, target: str) -> None:
    mount(source, target, flags=BIND | REC)
    # A user namespace may not clear the flags that the mount came with.
    locked = os.statvfs(target).f_flag & (NOSUID | NODEV | NOEXEC)
    mount("", target, flags=BIND | REMOUNT | RDONLY | locked)


def detached_tmpfs() -> int:
    """A file system that only this descriptor reaches, until it is attached somewhere."""
    context = _check(_syscall(_FSOPEN, b"tmpfs", 1), "fsopen")
    try:
        _check(_syscall(_FSCONFIG, context, 6, None, None, 0), "fsconfig")
        return _check(_syscall(_FSMOUNT, context, 1, 0), "fsmount")
    finally:
        os.close(context)


def attach(fd: int, target: str) -> None:
    _check(_syscall(_MOVE_MOUNT, fd, b"", -100, target.encode(), 4), f"mount on {target}")


def open_folder(root: int, path: str) -> int:
    for _ in range(100):  # The kernel asks for a retry when a rename or a mount raced with it.
        fd = _syscall(_OPENAT2, root, os.fsencode(path), _IN_ROOT, ctypes.c_size_t(len(_IN_ROOT)))
        if fd >= 0 or ctypes.get_errno() != errno.EAGAIN:
            break
    return _check(fd, path)


def make_root(folder: str) -> None:
    """The host's mounts are dropped, so that no chroot trick leads back to them."""
    os.chdir(folder)
    _check(_pivot_root(b".", b"."), "pivot_root")
    _check(_umount(b".", 2), "umount")
    os.chdir("/")


def close_from(first: int) -> None:
    """A Python that was built for an old libc would try every number."""
    _check(_syscall(_CLOSE_RANGE, first, -1, 0), "close_range")


def _set_capabilities(mask: int, inheritable: int = 0) -> None:
    _check(
        _capset(struct.pack("Ii", 0x20080522, 0), struct.pack("6I", mask, mask, inheritable, 0, 0, 0)),
        "capset",
    )


def keep_tracing() -> None:
    """After `confine` with `tracing`, and a change of user: hand that one capability on to programs."""
    _set_capabilities(1 << _PTRACE, 1 << _PTRACE)
    _check(_libc.prctl(_CAP_AMBIENT, 2, _PTRACE, 0, 0), "prctl")


def confine(seccomp: bytes, tracing: bool) -> None:
    """The filter comes first: while privileged it needs no `no_new_privs`, which would break sudo."""
    program = ctypes.create_string_buffer(seccomp)
    header = struct.pack("HP", len(seccomp) // 8, ctypes.addressof(program))
    _check(_libc.prctl(_SET_SECCOMP, 2, header, 0, 0), "seccomp")
    mask = _KEPT | tracing << _PTRACE
    for number in range(64):
        if not mask >> number & 1 and _libc.prctl(_CAPBSET_DROP, number, 0, 0, 0) < 0:
            break  # Past the last one that this kernel knows.
    _set_capabilities(mask)
    _libc.prctl(_SET_KEEPCAPS, int(tracing), 0, 0, 0)


def hide(name: str) -> None:
    """Nothing may trace this process, and `pgrep python` in a sandbox must not find it."""
    _check(_libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0), "prctl")
    _libc.prctl(_SET_NAME, name.encode(), 0, 0, 0)
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
    ctypes.memmove(start, name.encode().ljust(end - start, b"\0"), end - start)


def write(path: str, text: str, folder: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)

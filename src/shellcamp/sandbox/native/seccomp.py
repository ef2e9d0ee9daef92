"""The system calls that no task needs, and that have been the usual ways out of a container."""

import errno
import functools
import tempfile
from contextlib import suppress

from shellcamp.core.errors import SandboxError

_DENIED = """
    unshare setns mount umount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree
    open_tree_attr mount_setattr bpf perf_event_open userfaultfd io_uring_setup io_uring_enter
    io_uring_register add_key keyctl request_key open_by_handle_at fanotify_init kexec_load kexec_file_load
    init_module finit_module delete_module syslog acct quotactl quotactl_fd reboot swapon swapoff iopl ioperm
    uselib vm86 vm86old
""".split()  # noqa: SIM905
_NEW_USER_NAMESPACE = 0x10000000  # Without one, no other kind can be made.
_SOCKET_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6 and netlink. VSOCK ignores network namespaces.
_TIOCSTI, _LOW = 0x5412, 0xFFFFFFFF


@functools.cache
def program() -> bytes:
    try:
        import pyseccomp as sc
    except (ImportError, RuntimeError, OSError) as error:
        raise SandboxError("libseccomp is not installed; install the package libseccomp2") from error
    rules = sc.SyscallFilter(sc.ALLOW)
    if sc.system_arch() == sc.Arch.X86_64:
        rules.add_arch(sc.Arch.X86)  # Tasks do run 32-bit programs.
    denied = sc.ERRNO(errno.EPERM)
    for name in _DENIED:
        with suppress(OSError):  # This libseccomp or processor has no such call.
            rules.add_rule(denied, name)
    rules.add_rule(denied, "clone", sc.Arg(0, sc.MASKED_EQ, _NEW_USER_NAMESPACE, _NEW_USER_NAMESPACE))
    # Its flags cannot be seen, and libc falls back to clone.
    rules.add_rule(sc.ERRNO(errno.ENOSYS), "clone3")
    rules.add_rule(denied, "ioctl", sc.Arg(1, sc.MASKED_EQ, _LOW, _TIOCSTI))
    rules.add_rule(denied, "prlimit64", sc.Arg(0, sc.MASKED_EQ, _LOW, 1))  # It could starve init.
    unknown = sc.ERRNO(errno.EAFNOSUPPORT)
    rules.add_rule(unknown, "socket", sc.Arg(0, sc.GT, max(_SOCKET_FAMILIES)))
    for family in set(range(max(_SOCKET_FAMILIES))) - set(_SOCKET_FAMILIES):
        rules.add_rule(unknown, "socket", sc.Arg(0, sc.EQ, family))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()

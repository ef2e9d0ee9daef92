"""Compile the seccomp filter of native sandboxes.

A seccomp filter is a small program that the kernel runs before each system call of a process. It sees the
call's number and its arguments, but not the memory that they point to. This one allows everything but the
calls that no task needs, and that have been the usual ways out of a container.
"""

import errno
import functools
import tempfile
from contextlib import suppress

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.processes import INIT_PID

_DENIED_CALLS = """
    unshare setns mount umount umount2 pivot_root fsopen fsconfig fsmount fspick move_mount open_tree
    open_tree_attr mount_setattr bpf perf_event_open userfaultfd io_uring_setup io_uring_enter
    io_uring_register add_key keyctl request_key open_by_handle_at fanotify_init kexec_load kexec_file_load
    init_module finit_module delete_module syslog acct quotactl quotactl_fd reboot swapon swapoff iopl ioperm
    uselib vm86 vm86old
""".split()  # noqa: SIM905
_BINARY_TREE = 2
_CLONE_NEWUSER = 0x10000000
_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK = 1, 2, 10, 16
_SOCKET_FAMILIES = (_AF_UNIX, _AF_INET, _AF_INET6, _AF_NETLINK)
"""The kinds of socket that a sandbox may open. Some others, such as VSOCK, ignore network namespaces."""
_TIOCSTI = 0x5412
"""The ioctl that fakes a key press on a terminal."""
_LOW_32_BITS = 0xFFFFFFFF
"""The kernel ignores the upper half of a 32-bit argument, so a rule must ignore it too."""


@functools.cache
def compiled_filter() -> bytes:
    """Return the filter as the BPF instructions that `launcher/kernel.py` installs."""
    try:
        import pyseccomp as seccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise SandboxError("libseccomp is not installed; install the package libseccomp2") from error
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    # The kernel tries the filter on every call's number as it installs it, which a tree of rules speeds up.
    with suppress(OSError):  # A libseccomp before 2.5 makes no tree.
        rules.set_attr(seccomp.Attr.CTL_OPTIMIZE, _BINARY_TREE)
    if seccomp.system_arch() == seccomp.Arch.X86_64:
        rules.add_arch(seccomp.Arch.X86)  # Tasks do run 32-bit programs.
    denied = seccomp.ERRNO(errno.EPERM)
    for name in _DENIED_CALLS:
        with suppress(OSError):  # This libseccomp or this processor has no such call.
            rules.add_rule(denied, name)
    # Without a new user namespace, a sandbox has no right to make a namespace of any other kind.
    rules.add_rule(denied, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER))
    # clone3 has its flags in memory, out of the filter's sight. Told that it is missing, libc uses clone.
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    rules.add_rule(denied, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, _LOW_32_BITS, _TIOCSTI))
    # A task could otherwise lower init's resource limits until init fails.
    rules.add_rule(denied, "prlimit64", seccomp.Arg(0, seccomp.MASKED_EQ, _LOW_32_BITS, INIT_PID))
    unsupported = seccomp.ERRNO(errno.EAFNOSUPPORT)
    rules.add_rule(unsupported, "socket", seccomp.Arg(0, seccomp.GT, max(_SOCKET_FAMILIES)))
    for family in range(max(_SOCKET_FAMILIES)):
        if family not in _SOCKET_FAMILIES:
            rules.add_rule(unsupported, "socket", seccomp.Arg(0, seccomp.EQ, family))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()

"""Install routing rules in the current network namespace, as `ip rule add` would.

The rules are sent over netlink, the kind of socket through which programs configure the kernel's network.
They belong to the namespace, so they outlast its interfaces, and a task has no right to change them.

Image builds and Docker's network containers run this file as a script, with the rules as its arguments. It
therefore imports nothing of ours.
"""

import os
import socket
import struct
import sys

_RTM_NEWRULE = 32
_NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_CREATE = 0x1, 0x4, 0x400
_HEADER = struct.Struct("IHHII")  # A message starts with its length, type, flags, number and sender.


def install(rules: list[str]) -> None:
    """Send the kernel each rule, which `sandbox/network.py` has encoded and written in hexadecimal."""
    flags = _NLM_F_REQUEST | _NLM_F_ACK | _NLM_F_CREATE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        for rule in map(bytes.fromhex, rules):
            kernel.send(_HEADER.pack(_HEADER.size + len(rule), _RTM_NEWRULE, flags, 0, 0) + rule)
            # After its header, the answer has 0 or a negative errno.
            code = -struct.unpack_from("i", kernel.recv(4096), _HEADER.size)[0]
            if code:
                raise OSError(code, f"the kernel refused a routing rule: {os.strerror(code)}")


if __name__ == "__main__":
    install(sys.argv[1:])

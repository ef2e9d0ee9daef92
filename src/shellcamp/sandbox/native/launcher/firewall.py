"""Install routing rules in the current network namespace, as `ip rule add` would.

The rules belong to the namespace, so they outlast its interfaces, and a task has no right to change them.
Image builds and Docker's network containers run this file as a script, with the rules as its arguments. It
therefore imports nothing of ours.
"""

import os
import socket
import struct
import sys

_NEW_RULE = 32
_REQUEST_FLAGS = 0x405  # NLM_F_REQUEST, NLM_F_ACK and NLM_F_CREATE


def install(rules: list[str]) -> None:
    """Send the kernel each rule, which `sandbox/network.py` has encoded and written in hexadecimal."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        for rule in map(bytes.fromhex, rules):
            kernel.send(struct.pack("IHHII", 16 + len(rule), _NEW_RULE, _REQUEST_FLAGS, 0, 0) + rule)
            if code := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
                raise OSError(code, f"the kernel refused a routing rule: {os.strerror(code)}")


if __name__ == "__main__":
    install(sys.argv[1:])

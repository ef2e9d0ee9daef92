"""Answer the host's requests until it closes stdin.

A request is a line of JSON with the name of a method of `ToolServer` and its arguments. The reply goes to
stderr in pages. Each page is a record, with a fence on stdout, as sandbox/pipes.py reads them.
"""

import json
import os
import sys

from .server import ToolServer, explain

PAGE_BYTES = 1 << 19


def main(fence: bytes) -> None:
    """Serve requests on private copies of the standard streams."""
    requests = open(os.dup(0), "rb")  # noqa: SIM115
    fences = os.dup(1)
    records = open(os.dup(2), "wb")  # noqa: SIM115
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):  # What a tool prints or reads must not mix with the requests and replies.
        os.dup2(nowhere, fd)
    server = ToolServer()
    while line := requests.readline():
        name, arguments = json.loads(line)
        try:
            reply = json.dumps({"value": getattr(server, name)(*arguments)}).encode()
        except BaseException as error:
            reply = json.dumps({"error": explain(error)}).encode()
        for start in range(0, len(reply), PAGE_BYTES):
            if start:
                requests.readline()  # The host keeps only so much, so it asks for each page.
            more = b"+" if start + PAGE_BYTES < len(reply) else b"."
            records.write(more + reply[start : start + PAGE_BYTES] + b"\0")
            records.flush()
            os.write(fences, fence)


main(bytes.fromhex(sys.argv[1]))

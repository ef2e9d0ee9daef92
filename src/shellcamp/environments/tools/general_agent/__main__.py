"""Answers the host: a line of JSON in, and a reply out as records, which sandbox/pipes.py reads."""

import json
import os
import sys

from .world import World, explain

PAGE = 1 << 19


def main(fence: bytes) -> None:
    requests, fences, records = open(os.dup(0), "rb"), os.dup(1), open(os.dup(2), "wb")  # noqa: SIM115
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):  # What a tool prints or reads is no part of this talk.
        os.dup2(nowhere, fd)
    world = World()
    while line := requests.readline():
        name, arguments = json.loads(line)
        try:
            reply = json.dumps({"value": getattr(world, name)(*arguments)}).encode()
        except BaseException as error:
            reply = json.dumps({"error": explain(error)}).encode()
        for start in range(0, len(reply), PAGE):
            if start:
                requests.readline()  # The host keeps only so much, so it asks for each page.
            more = b"+" if start + PAGE < len(reply) else b"."
            records.write(more + reply[start : start + PAGE] + b"\0")
            records.flush()
            os.write(fences, fence)


main(bytes.fromhex(sys.argv[1]))

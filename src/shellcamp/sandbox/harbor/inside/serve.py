"""Answer `[number, "PART.operation", arguments]` with `[number, kind, value]`, a line each, in any order."""

import asyncio
import importlib
import json
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from types import ModuleType
from typing import IO, Any

SECRETS: set[str] = set()
"""Kept out of error messages, which are stored with a run."""


class Refusal(Exception):
    """The input is at fault, so another try would not help."""


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, Refusal | SystemExit) else f"{type(error).__name__}: {error}"
    for secret in sorted(SECRETS, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = " ".join(text.split())
    return text if len(text) <= 1500 else f"{text[:500]} [...] {text[-1000:]}"


async def _answer(line: bytes, parts: dict[str, ModuleType], answers: IO[bytes]) -> None:
    number, operation, arguments = json.loads(line)
    part, _, name = operation.partition(".")
    value: Any
    try:
        if part not in parts:  # Each takes seconds to import, and most runs need one.
            parts[part] = importlib.import_module(f".{part}", __package__)
        kind, value = "ok", await getattr(parts[part], name)(**arguments)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        kind, value = "input" if isinstance(error, Refusal) else "fault", describe(error)
    with suppress(BrokenPipeError):
        answers.write(json.dumps([number, kind, value]).encode() + b"\n")
        answers.flush()


async def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def listen() -> None:
        for line in requests:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=listen, daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, lines.put_nowait, b"")
    parts: dict[str, ModuleType] = {}
    tasks = set()
    while (line := await lines.get()).endswith(b"\n"):
        tasks.add(task := asyncio.create_task(_answer(line, parts, answers)))
        task.add_done_callback(tasks.discard)
    await asyncio.sleep(0)  # A start that has been asked for is known after this.
    if "environments" in parts:
        await parts["environments"].stop_all()


def main(folder: str) -> None:
    # Whatever Harbor, an SDK or their children print or read must not touch the channel.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    asyncio.new_event_loop().run_until_complete(_serve(requests, answers))
    shutil.rmtree(folder, ignore_errors=True)
    sys.stderr.flush()
    os._exit(0)  # An SDK's threads must not keep it alive.

"""The worker's main loop, which answers the requests of `harbor/worker.py` on stdin and stdout.

A request is a line of JSON, `[number, "MODULE.function", arguments]`, and calls an async function of a module
beside this one. Its answer is the line `[number, outcome, value]`, and answers come in any order. The outcome
is `ok`, or else `input` or `fault` with the text of the error as the value.
"""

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
"""The texts to keep out of error messages, which are stored with a run."""
_ERROR_HEAD_CHARACTERS = 500
_ERROR_TAIL_CHARACTERS = 1000
_END_OF_REQUESTS = b""


class RefusedInput(Exception):
    """The input is at fault, so another try would not help."""


def describe(error: BaseException) -> str:
    """Write an error as one line of bounded length, without any of the `SECRETS`."""
    text = str(error) if isinstance(error, RefusedInput | SystemExit) else f"{type(error).__name__}: {error}"
    for secret in sorted(SECRETS, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = " ".join(text.split())
    if len(text) <= _ERROR_HEAD_CHARACTERS + _ERROR_TAIL_CHARACTERS:
        return text
    return f"{text[:_ERROR_HEAD_CHARACTERS]} [...] {text[-_ERROR_TAIL_CHARACTERS:]}"


async def _answer(request: bytes, modules: dict[str, ModuleType], answers: IO[bytes]) -> None:
    number, operation, arguments = json.loads(request)
    module, _, function = operation.partition(".")
    value: Any
    try:
        if module not in modules:  # Each takes seconds to import, and most runs need only one.
            modules[module] = importlib.import_module(f".{module}", __package__)
        value = await getattr(modules[module], function)(**arguments)
        outcome = "ok"
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        value = describe(error)
        outcome = "input" if isinstance(error, RefusedInput) else "fault"
    with suppress(BrokenPipeError):
        answers.write(json.dumps([number, outcome, value]).encode() + b"\n")
        answers.flush()


async def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """Answer requests until they end or a signal comes, and then delete all environments."""
    loop = asyncio.get_running_loop()
    lines = asyncio.Queue[bytes]()

    def read_requests() -> None:
        for line in requests:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, _END_OF_REQUESTS)

    threading.Thread(target=read_requests, daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, lines.put_nowait, _END_OF_REQUESTS)
    modules: dict[str, ModuleType] = {}
    tasks = set()
    while True:
        line = await lines.get()
        if not line.endswith(b"\n"):  # The requests have ended, perhaps in the middle of a line.
            break
        task = asyncio.create_task(_answer(line, modules, answers))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
    await asyncio.sleep(0)  # A start that has just been requested registers its environment meanwhile.
    if "environments" in modules:
        await modules["environments"].stop_all()


def main(folder: str) -> None:
    """Serve requests, then remove the `folder` that is shared with the other side, and exit."""
    # The channel moves to other descriptors, since Harbor, an SDK or their children may print or read.
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    asyncio.new_event_loop().run_until_complete(_serve(requests, answers))
    shutil.rmtree(folder, ignore_errors=True)
    sys.stderr.flush()
    os._exit(0)  # An SDK's threads must not keep the process alive.

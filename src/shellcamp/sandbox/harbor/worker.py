"""Harbor in a process of its own, because it needs another Python and pins its packages.

One serves all rollouts. It ends when its stdin closes, so also after `kill -9`, and first deletes its
sandboxes. That may take longer than `core.children` allows.
"""

import asyncio
import atexit
import functools
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.files import read_tail

VARIABLE = "SHELLCAMP_HARBOR_PYTHON"
_ADVICE = f"run `uv tool install harbor`, or set {VARIABLE} to a Python that has it"
QUIET = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1"}
_HAS_HARBOR = "import importlib.metadata as m; print(m.version('harbor'))"
# By its path, so that none of its neighbours can be imported in place of one of Harbor's packages.
_START = """import importlib.util as u, sys
spec = u.spec_from_file_location("shellcamp_inside", sys.argv[1])
sys.modules[spec.name] = u.module_from_spec(spec)
import shellcamp_inside.serve
shellcamp_inside.serve.main(sys.argv[2])"""


@functools.cache
def harbor_version(python: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            [python, "-c", _HAS_HARBOR], stderr=subprocess.DEVNULL, text=True, timeout=60
        ).strip()
    return None


def find_python() -> str:
    if given := os.environ.get(VARIABLE, "").strip():
        python = os.path.abspath(shutil.which(given) or os.path.expanduser(given))
        if not harbor_version(python):
            raise InputError(f"{VARIABLE}={given}: not a Python that has Harbor; correct it, or unset it")
        return python
    places = [Path(sys.executable)] if importlib.util.find_spec("harbor") else []
    if program := shutil.which("harbor"):
        places.append(Path(program).resolve().with_name("python"))
    places.append(Path(sys.prefix).with_name(".venv-harbor") / "bin/python")
    for place in map(str, places):
        if harbor_version(place):
            return place
    raise InputError(f"Harbor is not installed; {_ADVICE}")


class Worker:
    """Any thread and any event loop may call it."""

    def __init__(self, python: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="shellcamp-harbor-"))
        """For files that both sides use. The worker removes it."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, "-P", "-c", _START, Path(__file__).with_name("inside") / "__init__.py", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | QUIET,
            start_new_session=True,  # Ctrl-C must not cut its clean-up short.
        )
        self._numbers, self._lock, self._writing = itertools.count(), threading.Lock(), threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self.failure: str | None = None
        threading.Thread(target=self._listen, name="shellcamp-harbor", daemon=True).start()
        atexit.register(self.close)

    def submit(self, operation: str, **arguments: Any) -> Future[Any]:
        """Once submitted it is carried out, whether or not anything waits for it."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self.failure:
                future.set_exception(SandboxError(self.failure))
                return future
            self._waiting[number := next(self._numbers)] = future
        assert self._process.stdin
        line = json.dumps([number, operation, arguments], default=str).encode() + b"\n"
        with self._writing, suppress(BrokenPipeError, ValueError):  # The listener tells why.
            self._process.stdin.write(line)
            self._process.stdin.flush()
        return future

    async def call(self, operation: str, **arguments: Any) -> Any:
        return await asyncio.wrap_future(self.submit(operation, **arguments))

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines, suppress(ValueError):  # It may end in the middle of a line.
            for line in lines:
                number, kind, value = json.loads(line)
                future = self._waiting.pop(number)
                if kind == "ok":
                    future.set_result(value)
                else:
                    future.set_exception((InputError if kind == "input" else SandboxError)(value))
        code = self._process.wait()
        with self._log as log:
            last = read_tail(log, 1000).strip().rpartition("\n")[2]
        with self._lock:
            self.failure = f"Harbor's process ended with {code}: {last}".removesuffix(": ")
        for future in self._waiting.values():
            future.set_exception(SandboxError(self.failure))

    def close(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):  # It goes on alone.
            self._process.wait(60)


_workers: dict[str, Worker] = {}
_starting = threading.Lock()


def shared() -> Worker:
    """This process's worker. One that has died is replaced."""
    python = find_python()
    with _starting:
        if python not in _workers or _workers[python].failure:
            _workers[python] = Worker(python)
        return _workers[python]

"""Run Harbor in a process of its own, because it needs another Python and pins its packages.

Harbor is the benchmark framework through which we reach cloud providers of sandboxes. One such process, the
worker, serves all rollouts, and `inside/serve.py` describes its requests. It ends when its stdin closes, and
so also after this program gets `kill -9`. It first deletes its sandboxes, which can be slow. So it is not
started through `core/children.py`, which would kill it too soon.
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

NO_TELEMETRY = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
"""The variables that keep Harbor and its libraries from contacting their makers."""
_PYTHON_VARIABLE = "SHELLCAMP_HARBOR_PYTHON"
_PRINT_HARBOR_VERSION = "import importlib.metadata as m; print(m.version('harbor'))"
# This imports `inside/` by its path. On sys.path, one of its neighbours might hide one of Harbor's packages.
_START_SCRIPT = """import importlib.util as u, sys
spec = u.spec_from_file_location("shellcamp_inside", sys.argv[1])
sys.modules[spec.name] = u.module_from_spec(spec)
import shellcamp_inside.serve
shellcamp_inside.serve.main(sys.argv[2])"""
_CLOSE_SECONDS = 60


@functools.cache
def harbor_version(python: str) -> str | None:
    """Return the version of Harbor that an interpreter has, or None if it has none or does not run."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            [python, "-c", _PRINT_HARBOR_VERSION], stderr=subprocess.DEVNULL, text=True, timeout=60
        ).strip()
    return None


def find_python() -> str:
    """Return the path of a Python that has Harbor, or raise InputError.

    SHELLCAMP_HARBOR_PYTHON decides if it is set. Otherwise this tries our own Python, the one beside the
    command `harbor`, and the one in a `.venv-harbor` beside our own virtual environment.
    """
    if given := os.environ.get(_PYTHON_VARIABLE, "").strip():
        python = os.path.abspath(shutil.which(given) or os.path.expanduser(given))
        if not harbor_version(python):
            raise InputError(
                f"{_PYTHON_VARIABLE}={given}: not a Python that has Harbor; correct it, or unset it"
            )
        return python
    candidates = [Path(sys.executable)] if importlib.util.find_spec("harbor") else []
    if program := shutil.which("harbor"):
        candidates.append(Path(program).resolve().with_name("python"))
    candidates.append(Path(sys.prefix).with_name(".venv-harbor") / "bin/python")
    for python in map(str, candidates):
        if harbor_version(python):
            return python
    raise InputError(
        "Harbor is not installed; run `uv tool install harbor`, "
        f"or set {_PYTHON_VARIABLE} to a Python that has it"
    )


class Worker:
    """The process in which Harbor runs. Any thread and any event loop may send it requests."""

    def __init__(self, python: str) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="shellcamp-harbor-"))
        """A folder for the files that both sides use. The worker removes it when it ends."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        package = Path(__file__).with_name("inside") / "__init__.py"
        self._process = subprocess.Popen(
            [python, "-P", "-c", _START_SCRIPT, package, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | NO_TELEMETRY,
            start_new_session=True,  # Ctrl-C must not cut its clean-up short.
        )
        self._numbers = itertools.count()
        self._state_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self.failure: str | None = None
        """The message that says how the process ended, once it has."""
        threading.Thread(target=self._read_answers, name="shellcamp-harbor", daemon=True).start()
        atexit.register(self.close)

    def submit(self, operation: str, **arguments: Any) -> Future[Any]:
        """Send a request, and return the future of its answer. A request cannot be cancelled.

        `operation` names a module and a function in `inside/`, such as "environments.start".
        """
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._state_lock:
            if self.failure:
                future.set_exception(SandboxError(self.failure))
                return future
            number = next(self._numbers)
            self._waiting[number] = future
        assert self._process.stdin
        line = json.dumps([number, operation, arguments], default=str).encode() + b"\n"
        # If the process has ended, `_read_answers` fails the future with the reason.
        with self._write_lock, suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(line)
            self._process.stdin.flush()
        return future

    async def call(self, operation: str, **arguments: Any) -> Any:
        """Send a request, and wait for its answer. A refusal is an InputError, and a fault a SandboxError."""
        return await asyncio.wrap_future(self.submit(operation, **arguments))

    def _read_answers(self) -> None:
        """Complete the futures as their answers come. When the process has ended, fail the rest."""
        assert self._process.stdout
        with self._process.stdout as lines, suppress(ValueError):  # It may end in the middle of a line.
            for line in lines:
                number, outcome, value = json.loads(line)
                future = self._waiting.pop(number)
                if outcome == "ok":
                    future.set_result(value)
                elif outcome == "input":
                    future.set_exception(InputError(value))
                else:
                    future.set_exception(SandboxError(value))
        exit_code = self._process.wait()
        with self._log as log:
            last_line = read_tail(log, 1000).strip().rpartition("\n")[2]
        with self._state_lock:
            self.failure = f"Harbor's process ended with {exit_code}: {last_line}".removesuffix(": ")
        for future in self._waiting.values():
            future.set_exception(SandboxError(self.failure))

    def close(self) -> None:
        """Tell the process to end, and wait a while for that. If it needs longer, it goes on alone."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self._process.wait(_CLOSE_SECONDS)


_workers: dict[str, Worker] = {}
_workers_lock = threading.Lock()


def shared() -> Worker:
    """Return this process's worker, and start one if there is none or it has died."""
    python = find_python()
    with _workers_lock:
        if python not in _workers or _workers[python].failure:
            _workers[python] = Worker(python)
        return _workers[python]

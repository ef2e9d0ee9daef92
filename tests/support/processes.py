"""Start processes and servers, and wait for what they do."""

import multiprocessing
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import psutil

SHELLCAMP = [sys.executable, "-m", "shellcamp"]
_PRELOADED_ARCHITECTURES = ("llama", "qwen3", "qwen3_5", "qwen3_moe")


def cli(*arguments):
    """Run the `shellcamp` command to its end, and return the completed process."""
    return subprocess.run([*SHELLCAMP, *map(str, arguments)], capture_output=True, text=True, timeout=300)


def fork_server():
    """Return a multiprocessing context whose processes begin with torch and the training code imported."""
    context = multiprocessing.get_context("forkserver")
    architectures = [f"transformers.models.{name}.modeling_{name}" for name in _PRELOADED_ARCHITECTURES]
    context.set_forkserver_preload(["shellcamp.runs.stages", "pytest", *architectures])
    return context


def wait_until(condition, seconds=120):
    """Wait until a function returns something true, and fail if that takes too long."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if condition():
            return
        assert began < deadline, "waited in vain"
        # A costly condition, such as one that starts a program, must not starve what it waits for.
        cost = time.monotonic() - began
        time.sleep(min(0.25, max(0.005, 5 * cost)))


def running(marker):
    """Tell whether any process has a command line that matches a regular expression."""
    return subprocess.run(["pgrep", "-f", marker], capture_output=True).returncode == 0


def descendants(pid=None):
    """Return the arguments of each process below `pid`, or below this process, by its pid.

    A process that has ended is left out, even if it ends while the list is made.
    """
    found = {}
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # A zombie raises a subclass of this.
            found[process.pid] = process.cmdline()
    return found


@contextmanager
def background_process(argv, log, **options):
    """Run a program until the block ends, with its output in the file `log`. The `options` are Popen's."""
    with open(log, "w") as file, subprocess.Popen(argv, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def served_by_thread(server):
    """Have an HTTP server answer from a thread until the block ends, and close it then."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def unique_sleep():
    """Return a long `sleep` command that no other process has, so that `running` can look for it."""
    return f"sleep 600.{uuid.uuid4().int % 10**9}"

"""Start an agent's program, and pass the HTTP requests that it sends to loopback on to the host.

The host writes lines of JSON to stdin. The first says what to launch, and each later one answers a record.
An empty line tells the relay to stop. The relay writes its records to stderr, each with a NUL at its end, and
a fence to stdout, which tells the host that it has all the output up to that record.
"""

from __future__ import annotations

import base64
import json
import os
import queue
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

_PART_BYTES = 1 << 18
_MAX_VARIABLE_BYTES = 100_000
"""A longer instruction is given only as a file, because Linux limits the length of a variable."""
_FENCE = bytes.fromhex(sys.argv[1])
_launch = json.loads(sys.stdin.buffer.readline())
_answers: queue.Queue[dict[str, Any]] = queue.Queue()
_host_lock = threading.Lock()


def _exchange(record: dict[str, Any]) -> dict[str, Any]:
    """Send a record to the host, and wait for its answer."""
    sys.stderr.buffer.write(json.dumps(record).encode() + b"\0")
    sys.stderr.buffer.flush()
    os.write(1, _FENCE)
    return _answers.get()


class _RelayHandler(BaseHTTPRequestHandler):
    """Sends each request to the host in parts, and replies with the host's answer to the last part."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _read(self, count: int, body: bytearray) -> None:
        """Read `count` bytes, and let `body` grow to one byte more than the host accepts.

        The rest is read and dropped, because a client reads no answer until it has sent everything.
        """
        while count > 0:
            data = self.rfile.read(min(count, _PART_BYTES))
            if not data:
                raise ConnectionError
            count -= len(data)
            body += data[: _launch["max_request_bytes"] + 1 - len(body)]

    def _body(self) -> bytearray:
        body = bytearray()
        if "chunked" in self.headers.get("transfer-encoding", "").lower():
            while count := int(self.rfile.readline(200).partition(b";")[0], 16):
                self._read(count, body)
                self.rfile.readline(2)  # A line break ends each chunk.
            while self.rfile.readline(1 << 16).strip():  # Trailers are skipped.
                pass
        else:
            self._read(int(self.headers.get("content-length", 0)), body)
        return body

    def _relay(self) -> None:
        try:
            body = self._body()
        except ValueError:
            self.send_error(400, "The length of the body is not a number")
            return
        with _host_lock:
            for start in range(0, len(body) or 1, _PART_BYTES):
                record = {"data": base64.b64encode(body[start : start + _PART_BYTES]).decode()}
                if start + _PART_BYTES >= len(body):
                    record.update(method=self.command, path=self.path)
                answer = _exchange(record)
        data = answer["body"].encode()
        self.send_response(answer["status"])
        self.send_header("content-type", answer["kind"])
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _relay

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _RelayServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore a client that hung up. A traceback on stderr would land among the records."""


def _prepare_environment(port: int) -> dict[str, str]:
    """Write the program's files and its instruction, and return its environment variables."""
    folder = Path(tempfile.mkdtemp(dir="/logs/agent" if os.access("/logs/agent", os.W_OK) else None))
    (folder / "files").mkdir()
    for name, (mode, data) in _launch["files"].items():
        path = folder / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(data))
        path.chmod(mode)
    instruction = _launch["instruction"].encode()
    (folder / "instruction.md").write_bytes(instruction)
    env = {**os.environ, **_launch["env"], "SHELLCAMP_FILES": str(folder / "files")}
    env["SHELLCAMP_INSTRUCTION_FILE"] = str(folder / "instruction.md")
    if len(instruction) <= _MAX_VARIABLE_BYTES and b"\0" not in instruction:
        env["SHELLCAMP_INSTRUCTION"] = os.fsdecode(instruction)
    env["OPENAI_BASE_URL"] = env["OPENAI_API_BASE"] = f"http://127.0.0.1:{port}/v1"
    if any(name.lower() in ("http_proxy", "all_proxy") for name in env):
        direct = env.get("no_proxy") or env.get("NO_PROXY") or "localhost"
        env["no_proxy"] = env["NO_PROXY"] = f"{direct},127.0.0.1"
    return env


def _foreground_children(parents: set[int]) -> set[int]:
    """Return the children of these processes, in any session, without background jobs.

    bash starts a background job with SIGINT ignored, which is how one is recognised.
    """
    parent_of = {}
    ignoring_sigint = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2].split()
            parent, ignored_signals = int(fields[1]), int(fields[30])
            parent_of[int(pid)] = parent
            if ignored_signals & (1 << (signal.SIGINT - 1)):
                ignoring_sigint.add(int(pid))
    # A caller of system() ignores SIGINT too, but the child that it waits for does not.
    waiting = {parent for pid, parent in parent_of.items() if pid not in ignoring_sigint}
    background = ignoring_sigint - waiting
    return {pid for pid, parent in parent_of.items() if parent in parents and pid not in background}


def _kill_program(program: int) -> None:
    """Kill the program and the command that it is running. All are stopped first, so that none can fork."""
    stopped: set[int] = set()
    found = {program}
    while found:
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
        stopped |= found
        found = _foreground_children(stopped) - stopped
    for pid in [*(stopped - {program}), program]:  # The relay ends when the program does.
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _read_answers(program: int) -> None:
    """Queue the host's answers, and kill the program when the host says to stop."""
    while line := sys.stdin.buffer.readline().strip():
        _answers.put(json.loads(line))
    _kill_program(program)


def _main() -> None:
    server = _RelayServer(("127.0.0.1", 0), _RelayHandler)
    program = subprocess.Popen(
        [sys.argv[2], "-c", _launch["command"], "bash"],
        env=_prepare_environment(server.server_address[1]),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    threading.Thread(target=_read_answers, args=(program.pid,), daemon=True).start()
    code = program.wait()
    os._exit(code if code >= 0 else 128 - code)  # A signal is reported as a shell reports it.


if __name__ == "__main__":
    _main()

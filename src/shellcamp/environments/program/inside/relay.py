"""Starts an agent program, and passes the HTTP requests on the sandbox's loopback to the host.

The host writes a line of JSON for each record that it reads: first the order, then answers. An empty line
tells the relay to stop.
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
_FENCE = bytes.fromhex(sys.argv[1])
_order = json.loads(sys.stdin.buffer.readline())
_answers: queue.Queue[dict[str, Any]] = queue.Queue()
_turn = threading.Lock()


def _exchange(record: dict[str, Any]) -> dict[str, Any]:
    sys.stderr.buffer.write(json.dumps(record).encode() + b"\0")
    sys.stderr.buffer.flush()
    os.write(1, _FENCE)
    return _answers.get()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _read(self, count: int, body: bytearray) -> None:
        """Keeps one byte more than the host takes. The rest is read all the same, or no answer would be."""
        while count > 0:
            data = self.rfile.read(min(count, _PART_BYTES))
            if not data:
                raise ConnectionError
            count -= len(data)
            body += data[: _order["most"] + 1 - len(body)]

    def _body(self) -> bytearray:
        body = bytearray()
        if "chunked" in self.headers.get("transfer-encoding", "").lower():
            while count := int(self.rfile.readline(200).partition(b";")[0], 16):
                self._read(count, body)
                self.rfile.readline(2)
            while self.rfile.readline(1 << 16).strip():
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
        with _turn:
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


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hung up. A traceback would land among the records."""


def _variables(port: int) -> dict[str, str]:
    folder = Path(tempfile.mkdtemp(dir="/logs/agent" if os.access("/logs/agent", os.W_OK) else None))
    (folder / "files").mkdir()
    for name, (mode, data) in _order["files"].items():
        path = folder / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(data))
        path.chmod(mode)
    instruction = _order["instruction"].encode()
    (folder / "instruction.md").write_bytes(instruction)
    env = {**os.environ, **_order["env"], "SHELLCAMP_FILES": str(folder / "files")}
    env["SHELLCAMP_INSTRUCTION_FILE"] = str(folder / "instruction.md")
    if len(instruction) <= _MAX_VARIABLE_BYTES and b"\0" not in instruction:
        env["SHELLCAMP_INSTRUCTION"] = os.fsdecode(instruction)
    env["OPENAI_BASE_URL"] = env["OPENAI_API_BASE"] = f"http://127.0.0.1:{port}/v1"
    if any(name.lower() in ("http_proxy", "all_proxy") for name in env):
        direct = env.get("no_proxy") or env.get("NO_PROXY") or "localhost"
        env["no_proxy"] = env["NO_PROXY"] = f"{direct},127.0.0.1"
    return env


def _children(parents: set[int]) -> set[int]:
    """In any session, but without background jobs, which bash starts deaf to Ctrl-C."""
    table = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2].split()
            table[int(pid)] = int(fields[1]), int(fields[30]) >> (signal.SIGINT - 1) & 1
    calling = {parent for parent, deaf in table.values() if not deaf}  # A caller of system() is deaf too.
    return {
        pid for pid, (parent, deaf) in table.items() if parent in parents and (pid in calling or not deaf)
    }


def _end(program: int) -> None:
    """With the command that it is running. All are stopped first, so that none can fork or go on."""
    stopped: set[int] = set()
    found = {program}
    while found:
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)
        stopped |= found
        found = _children(stopped) - stopped
    for pid in [*(stopped - {program}), program]:  # The relay ends when the program does.
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _listen(program: int) -> None:
    while line := sys.stdin.buffer.readline().strip():
        _answers.put(json.loads(line))
    _end(program)


def _main() -> None:
    server = _Server(("127.0.0.1", 0), _Handler)
    program = subprocess.Popen(
        [sys.argv[2], "-c", _order["command"], "bash"],
        env=_variables(server.server_address[1]),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    threading.Thread(target=_listen, args=(program.pid,), daemon=True).start()
    code = program.wait()
    os._exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    _main()

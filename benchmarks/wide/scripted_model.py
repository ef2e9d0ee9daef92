"""A chat server on loopback whose replies cost next to nothing. The path of a request says what it replies.

- `/answer` answers a question with 42.
- `/turns/N` runs a command in each turn, and submits in the Nth.
- `/draft` writes a terminal task for `tasks synth`.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

DRAFT = {
    "title": "Add up loads",
    "instruction": "Write the sum of the numbers in /app/loads.txt to /app/total.txt.",
    "files": [{"path": "environment/loads.txt", "content": "52110\n907\n"}],
    "solution": "awk '{ total += $1 } END { print total }' loads.txt > total.txt",
    "check": "assert open('/app/total.txt').read().split() == ['53017']",
}


def command_of_turn(turn: int) -> str:
    """Return the command of one turn in a long episode. It prints about 200 characters."""
    return f"printf 'line %s of turn {turn}\\n' {{1..10}}"


def _reply(path: str, request: bytes) -> dict[str, Any]:
    _, script, argument, *_ = path.split("/")
    if script == "answer":
        return {"content": "42"}
    if script == "draft":
        return {"content": json.dumps(DRAFT)}
    turn = request.count(b'"tool_call_id"') + 1  # Parsing the request would take longer than sending it.
    command = "submit" if turn >= int(argument) else command_of_turn(turn)
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return {"content": None, "tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}]}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"]))
        choice = {"message": {"role": "assistant"} | _reply(self.path, request), "finish_reason": "stop"}
        usage = {"prompt_tokens": len(request) // 3, "completion_tokens": 20}
        body = json.dumps({"choices": [choice], "usage": usage}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def scripted_model() -> Iterator[str]:
    """Serve during the block, and yield the server's address."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

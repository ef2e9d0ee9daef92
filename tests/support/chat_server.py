"""A scripted server of the OpenAI chat API. The `server` fixture runs one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def tool_call(name, /, **arguments):
    """Return a reply that calls one tool."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}


def call(command):
    """Return a reply that runs a command with the `bash` tool."""
    return tool_call("bash", command=command)


class FakeServer(ThreadingHTTPServer):
    """A chat server that answers from `script`, and keeps each request in `requests`.

    An entry of the script is a message, or a status with a body. The last entry repeats.
    """

    request_queue_size = 1024
    """Beyond the usual 5 waiting connections, Linux drops one, and its client tries again a second later."""

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.script, self.requests, self.headers = [], [], []
        self.url = f"http://{address}:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")

    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        server.headers.append(dict(self.headers))
        entry = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        if isinstance(entry, dict):
            choice = {"message": {"role": "assistant"} | entry, "finish_reason": "stop"}
            entry = 200, json.dumps({"choices": [choice], "usage": {"completion_tokens": 10}})
        self.send_response(entry[0])
        self.send_header("content-length", str(len(entry[1].encode())))
        self.end_headers()
        self.wfile.write(entry[1].encode())

    def log_message(self, *_):
        pass

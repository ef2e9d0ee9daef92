"""`shellcamp serve` in a process of its own, and a plain client for it."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from websockets.sync.client import connect

from tests.support.processes import SHELLCAMP


class Served:
    """A running server, with its URL and its log."""

    def __init__(self, process, log):
        self.process, self._log = process, Path(log)
        line = process.stdout.readline()
        assert line, self.log
        self.url = json.loads(line)["url"]

    @property
    def log(self):
        return self._log.read_text()

    @contextmanager
    def client(self, path="/ws", **options):
        with connect(self.url.replace("http", "ws") + path, proxy=None, max_size=None, **options) as socket:
            yield Client(socket)


@contextmanager
def serving(tasks, *options, token="", image="host"):
    """Run `shellcamp serve` until the block ends."""
    command = [*SHELLCAMP, "serve", str(tasks), "--port=0", "--json", f"--image=base:1={image}", *options]
    env = os.environ | {"SHELLCAMP_SERVE_TOKEN": token}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield Served(process, log.name)
        finally:
            process.terminate()


class Client:
    """A client of the server's WebSocket. `heard` holds all the text that it has received."""

    def __init__(self, socket):
        self.socket, self.heard = socket, ""

    def hear(self):
        self.heard += (text := self.socket.recv(60))
        return json.loads(text)

    def tell(self, kind, **data):
        self.socket.send(json.dumps({"type": kind, "data": data}))

    def ask(self, kind, /, **data):
        """Send a message, and return the reply's data with its observation's fields beside the reward."""
        self.tell(kind, **data)
        reply = self.hear()["data"]
        return reply | reply.get("observation", {})

    def reset(self, task_id=None, **data):
        return self.ask("reset", task_id=task_id, **data)

    def act(self, action_type, command="", **fields):
        return self.ask("step", action_type=action_type, command=command, **fields)

    def call(self, tool, **arguments):
        return self.ask("step", type="call_tool", tool_name=tool, arguments=arguments)

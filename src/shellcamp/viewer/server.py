"""Serve the pages over HTTP, on loopback only, to the user who started it or to whoever has the token."""

import errno
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Any

from shellcamp.core.access import has_token, is_from_owner, names_loopback, read_token
from shellcamp.core.errors import InputError
from shellcamp.core.task import Record
from shellcamp.viewer.routes import POLICY, document, render
from shellcamp.viewer.site import Site

PORT = 8765
"""The port that is tried first if the user names none."""
TOKEN = "SHELLCAMP_VIEW_TOKEN"
"""The environment variable that holds the token with which other users may see the pages."""


class ViewerAddress(Record):
    """Where the viewer listens, and which folder it shows."""

    url: str
    path: Path


class Viewer(ThreadingHTTPServer):
    """The server of `shellcamp view`. It takes its port when it is made; then call `serve_forever`."""

    def __init__(self, root: Path, port: int | None = None) -> None:
        """Without a `port`, take the usual one, or any free port if that is in use."""
        self.site = Site(root)
        self._port_was_given = port is not None
        self.token = read_token(TOKEN)
        try:
            super().__init__(("127.0.0.1", PORT if port is None else port), _PageHandler)
        except OSError as error:
            raise InputError(f"--port {port}: {error.strerror}; pick another, or leave it out") from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self.address = ViewerAddress(url=self.url, path=self.site.root)

    def server_bind(self) -> None:
        """Bind the socket, and fall back to a free port if the usual one is in use."""
        try:
            TCPServer.server_bind(self)  # HTTPServer's own method would wait for a name server.
        except OSError as error:
            if self._port_was_given or error.errno != errno.EADDRINUSE:
                raise
            self.server_address = ("127.0.0.1", 0)
            TCPServer.server_bind(self)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print the error of a request, unless it only means that a browser's tab was closed."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _PageHandler(BaseHTTPRequestHandler):
    """Answers GET and HEAD. No other method is served, since the viewer changes nothing."""

    server: Viewer
    timeout = 60

    def _page(self) -> tuple[int, str]:
        """Return the status and the text of the answer, which is a refusal if the client has no access."""
        # Only the name in Host is checked, and not its port, since `ssh -L` may forward from another one.
        if not names_loopback(self.headers.get("Host", "")):
            return 403, "The viewer answers only as 127.0.0.1 or localhost."
        if not is_from_owner(self.client_address, self.connection.getsockname()):
            if not self.server.token:
                return 403, f"The viewer answers only the user who started it. To share it, set ${TOKEN}."
            if not has_token(self.headers.get("Authorization", "").encode(), self.server.token):
                return 401, "Give the viewer's token as the password, with any user name."
        status, title, content = render(self.server.site, self.path)
        return status, document(title, content, live=True)

    def do_GET(self) -> None:
        status, text = self._page()
        data = text.encode()
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Basic realm="shellcamp"')
        for name, value in {
            "Content-Type": "text/html; charset=utf-8",
            "Content-Length": str(len(data)),
            "Content-Security-Policy": POLICY,
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since every open page asks again every few seconds."""

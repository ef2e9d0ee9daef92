"""The pages over HTTP, on loopback only, for their owner or for whoever has the token."""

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
TOKEN = "SHELLCAMP_VIEW_TOKEN"


class ViewerAddress(Record):
    """Where the viewer listens, and which folder it shows."""

    url: str
    path: Path


class Viewer(ThreadingHTTPServer):
    def __init__(self, root: Path, port: int | None = None) -> None:
        """Without a port it takes the usual one, or any if that is in use."""
        self.site, self._fixed = Site(root), port is not None
        self.token = read_token(TOKEN)
        try:
            super().__init__(("127.0.0.1", PORT if port is None else port), _Handler)
        except OSError as error:
            raise InputError(f"--port {port}: {error.strerror}; pick another, or leave it out") from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self.address = ViewerAddress(url=self.url, path=self.site.root)

    def server_bind(self) -> None:
        try:
            TCPServer.server_bind(self)  # HTTPServer's own would wait for a name server.
        except OSError as error:
            if self._fixed or error.errno != errno.EADDRINUSE:
                raise
            self.server_address = ("127.0.0.1", 0)
            TCPServer.server_bind(self)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A tab was closed.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    timeout = 60

    def _page(self) -> tuple[int, str]:
        if not names_loopback(self.headers.get("Host", "")):  # Any port will do, for the sake of `ssh -L`.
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
        """Open pages ask again every few seconds, which is no news."""

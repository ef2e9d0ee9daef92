"""An HTTP proxy that reaches only the hosts listed in a file. It runs alone, in a container of its own."""

import ipaddress
import select
import socket
import socketserver
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

PORT = 3128
LIST = "/tmp/allowed"


def allows(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry)
    return host == entry or entry == "*" or (entry.startswith("*.") and host.endswith(entry[1:]))


def _allowed(host: str) -> bool:
    with suppress(OSError):
        return any(allows(entry, host) for entry in Path(LIST).read_text().split())
    return False


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0  # What follows the head must stay in the socket.

    def handle(self) -> None:
        with suppress(OSError, ValueError):
            method, target, version = self.rfile.readline(65536).decode("latin-1").split()
            headers: list[bytes] = []
            while (line := self.rfile.readline(65536)).strip() and len(headers) < 200:
                if not line.lower().startswith((b"proxy-", b"connection:")):
                    headers.append(line)
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            host = (url.hostname or "").rstrip(".")
            if not _allowed(host):
                self.wfile.write(b"HTTP/1.1 403 Not on the task's allowlist\r\nContent-Length: 0\r\n\r\n")
                return
            with socket.create_connection((host, url.port or 80), 30) as remote:
                if method == "CONNECT":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
                    head = f"{method} {path} {version}\r\nConnection: close\r\n".encode("latin-1")
                    remote.sendall(head + b"".join(headers) + b"\r\n")
                self._relay(remote, host)

    def _relay(self, remote: socket.socket, host: str) -> None:
        other = {remote: self.connection, self.connection: remote}
        while True:
            for source in select.select(list(other), [], [])[0]:
                # The list changes with the task's phase.
                if not (data := source.recv(1 << 18)) or not _allowed(host):
                    return
                other[source].sendall(data)


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer(("", PORT), _Handler).serve_forever()

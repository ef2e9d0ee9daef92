"""An HTTP proxy that reaches only the hosts on a task's allowlist.

It runs as a script in a container of its own, so it imports nothing of ours. The sandbox rewrites the list
when the task's network changes, as it may between the agent's work and the verifier's. For HTTPS a client
asks for a tunnel with CONNECT, and the proxy only passes bytes on.
"""

import ipaddress
import select
import socket
import socketserver
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

PORT = 3128
ALLOWLIST_FILE = "/tmp/allowed"
_MAX_LINE_BYTES = 65536
_MAX_HEADERS = 200
_CONNECT_SECONDS = 30
_CHUNK_BYTES = 1 << 18


def allows(entry: str, host: str) -> bool:
    """Tell whether an entry of the list covers a host. An entry is a name, `*.domain`, `*` or an IP range."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry)
    return host == entry or entry == "*" or (entry.startswith("*.") and host.endswith(entry[1:]))


def _is_allowed(host: str) -> bool:
    """Tell whether the list, as it is now, covers a host. Without a list, no host is allowed."""
    with suppress(OSError):
        return any(allows(entry, host) for entry in Path(ALLOWLIST_FILE).read_text().split())
    return False


class _ProxyHandler(socketserver.StreamRequestHandler):
    """The handler of one client's connection, which carries one request or one tunnel."""

    rbufsize = 0  # What follows the headers must stay in the socket, where `_relay` reads it.

    def handle(self) -> None:
        with suppress(OSError, ValueError):
            method, target, version = self.rfile.readline(_MAX_LINE_BYTES).decode("latin-1").split()
            headers = self._read_headers()
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            host = (url.hostname or "").rstrip(".")
            if not _is_allowed(host):
                self.wfile.write(b"HTTP/1.1 403 Not on the task's allowlist\r\nContent-Length: 0\r\n\r\n")
                return
            with socket.create_connection((host, url.port or 80), _CONNECT_SECONDS) as remote:
                if method == "CONNECT":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    path = url.path or "/"
                    if url.query:
                        path += f"?{url.query}"
                    head = f"{method} {path} {version}\r\nConnection: close\r\n".encode("latin-1")
                    remote.sendall(head + headers + b"\r\n")
                self._relay(remote, host)

    def _read_headers(self) -> bytes:
        """Read a request's headers, and return those that are meant for the server and not for the proxy."""
        headers: list[bytes] = []
        while True:
            line = self.rfile.readline(_MAX_LINE_BYTES)
            if not line.strip() or len(headers) >= _MAX_HEADERS:
                return b"".join(headers)
            if not line.lower().startswith((b"proxy-", b"connection:")):
                headers.append(line)

    def _relay(self, remote: socket.socket, host: str) -> None:
        """Copy bytes both ways, until one side closes or the host is taken off the list."""
        other_side = {remote: self.connection, self.connection: remote}
        while True:
            readable, _, _ = select.select(list(other_side), [], [])
            for source in readable:
                data = source.recv(_CHUNK_BYTES)
                if not data or not _is_allowed(host):
                    return
                other_side[source].sendall(data)


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer(("", PORT), _ProxyHandler).serve_forever()

"""Stand for every other machine: answer HTTP and DNS at all addresses of this network namespace."""

import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAMESERVER = "10.9.0.53"
NAMES = {
    "pip.test": "10.9.0.10",
    "apt.test": "10.9.0.11",
    "nas.test": "10.9.0.12",
    "web.test": "198.51.100.1",
}
PORTS = (80, 8080)


class Hello(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def answer(query):
    """Return the reply to a DNS query, which has an address only for a question of type A."""
    end = query.index(b"\0", 12) + 5
    name = "".join(chr(byte) if byte > 32 else "." for byte in query[13 : end - 5])
    if name not in NAMES:
        return query[:2] + b"\x81\x83\0\1" + bytes(6) + query[12:end]
    if query[end - 3] != 1:
        return query[:2] + b"\x81\x80\0\1" + bytes(6) + query[12:end]
    record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(NAMES[name])
    return query[:2] + b"\x81\x80\0\1\0\1" + bytes(4) + query[12:end] + record


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    ThreadingHTTPServer.server_bind = lambda server: server.socket.bind(server.server_address)  # No look-up.
    for port in PORTS:
        threading.Thread(target=ThreadingHTTPServer(("", port), Hello).serve_forever, daemon=True).start()
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.setsockopt(socket.SOL_IP, 15, 1)  # IP_FREEBIND, since the address is given later.
        resolver.bind((NAMESERVER, 53))
        print("ready", flush=True)
        while True:
            query, client = resolver.recvfrom(512)
            resolver.sendto(answer(query), client)

"""`serve` and `view` answer their owner, and other users of the machine only with a token."""

import os
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from shellcamp.core import access
from tests.support.served import serving
from tests.support.services import lacking, need
from tests.support.tasks import write_task
from tests.support.viewer import viewing

STRANGER = 61234
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@contextmanager
def as_user(user):
    if os.getuid() != 0:
        lacking("only root can act as another user")
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def connect(address, user):
    """A socket belongs to the user who made it."""
    with as_user(user):
        client = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    client.connect(address)
    return client


def status(url, path, user, headers=None):
    parts = urlsplit(url)
    lines = [f"{name}: {value}\r\n" for name, value in ({"Host": parts.netloc} | (headers or {})).items()]
    with connect((parts.hostname, parts.port), user) as client, client.makefile("rb") as reply:
        client.sendall(f"GET {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode())
        return int(reply.readline().split()[1])


@pytest.mark.heavy
def test_serve_refuses_another_user():
    with serving(write_task("t")) as served:
        assert [status(served.url, "/metadata", user) for user in (0, STRANGER)] == [200, 403]
        assert [status(served.url, "/ws", user, UPGRADE) for user in (0, STRANGER)] == [101, 403]
        with connect(("127.0.0.1", urlsplit(served.url).port), 0) as owners:
            borrowed = {"X-Forwarded-For": "{}:{}".format(*owners.getsockname())}
            assert status(served.url, "/metadata", STRANGER, borrowed) == 403
        assert status(served.url, "/metadata", 0, {"X-Forwarded-For": "198.51.100.1"}) == 200


@pytest.mark.parametrize(("token", "expected"), [("", [403, 403, 403]), ("s3cret", [401, 401, 200])])
def test_view_refuses_another_user_without_the_token(monkeypatch, token, expected):
    monkeypatch.setenv("SHELLCAMP_VIEW_TOKEN", token)
    tries = [{}, {"Authorization": "Bearer "}, {"Authorization": "Basic bWU6czNjcmV0"}]
    with viewing(".") as url:
        assert status(url, "/", 0) == 200
        assert [status(url, "/", STRANGER, headers) for headers in tries] == expected


@pytest.mark.heavy
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_the_owner_of_a_connection(monkeypatch, host, platform):
    if platform != "linux":
        need("lsof")
    monkeypatch.setattr(access.sys, "platform", platform)
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        address = server.getsockname()[:2]
        server.settimeout(30)
        with connect(address, 0), server.accept()[0] as ours:
            assert access.is_from_owner(ours.getpeername()[:2], address)
        argv = ["bash", "-c", f"read </dev/tcp/{host}/{address[1]}"]
        with subprocess.Popen(argv, user=STRANGER, cwd="/") as stranger, server.accept()[0] as theirs:
            client = theirs.getpeername()[:2]
            assert not access.is_from_owner(client, address)
            if platform == "linux":
                with as_user(STRANGER):
                    assert access.is_from_owner(client, address)
            theirs.send(b"\n")
            stranger.wait()
            assert not access.is_from_owner(client, address)  # Linux shows a closed socket as root's.

"""Who may use the server: whoever has the token, or without one, programs on this machine."""

import base64
import secrets
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from shellcamp.core.addresses import is_loopback


def obstacle(headers: Mapping[bytes, bytes], token: str) -> tuple[int, str] | None:
    """An HTTP status and its reason, for a request that may not pass."""
    if token:
        if secrets.compare_digest(_given(headers.get(b"authorization", b"")), token.encode()):
            return None
        return 401, "Send Authorization: Bearer TOKEN, or use the address http://token:TOKEN@HOST:PORT."
    # A web page can reach loopback. It then names its origin, or else has pointed a name of its own here.
    host, origin = (headers.get(name, b"").decode("latin-1").lower() for name in (b"host", b"origin"))
    from_page = origin not in ("", f"http://{host}") or headers.get(b"sec-fetch-site", b"none") != b"none"
    with suppress(ValueError):
        if not from_page and is_loopback(urlsplit(f"//{host}").hostname or ""):
            return None
    return 403, "Without a token, this server takes no requests from web pages, nor for other host names."


def _given(header: bytes) -> bytes:
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    with suppress(ValueError):
        if scheme.lower() == b"basic":  # Clients that take no headers make this from the address.
            return base64.b64decode(value).partition(b":")[2]
    return b""

"""Decide who may use the server of `shellcamp serve`.

If the server has a token, anyone who sends it may. Otherwise only programs on this machine may, and only
those of the user who started the server.
"""

from collections.abc import Mapping
from typing import Any

from shellcamp.core.access import has_token, is_from_owner, names_loopback, read_token
from shellcamp.core.addresses import is_loopback
from shellcamp.core.errors import InputError

TOKEN = "SHELLCAMP_SERVE_TOKEN"
"""The environment variable that holds the server's token."""


def token_for(host: str) -> str:
    """Return the token for a server that listens on `host`. Only on loopback may it be empty."""
    token = read_token(TOKEN)
    if not token and not is_loopback(host):
        raise InputError(
            f"--host {host!r}: other machines could run commands here, so a token is needed; "
            f"set {TOKEN}, for example to the output of `openssl rand -hex 16`"
        )
    return token


def obstacle(scope: Mapping[str, Any], token: str) -> tuple[int, str] | None:
    """Return an HTTP status and its reason if an ASGI request may not pass, and None if it may.

    `scope` is ASGI's description of the request. `token` is the server's own, or "" if it has none.
    """
    headers = dict(scope["headers"])
    if token:
        if has_token(headers.get(b"authorization", b""), token):
            return None
        return 401, "Send Authorization: Bearer TOKEN, or use the address http://token:TOKEN@HOST:PORT."
    # A page in the user's browser can reach loopback too. Its requests show in the headers Origin and
    # Sec-Fetch-Site. If it has pointed its own host name at loopback (DNS rebinding), they show in Host.
    host = headers.get(b"host", b"").decode("latin-1").lower()
    origin = headers.get(b"origin", b"").decode("latin-1").lower()
    from_page = origin not in ("", f"http://{host}") or headers.get(b"sec-fetch-site", b"none") != b"none"
    if from_page or not names_loopback(host):
        return 403, "Without a token, this server takes no requests from web pages, nor for other host names."
    if not (scope["client"] and is_from_owner(scope["client"], scope["server"])):
        return 403, f"This server answers only the user who started it. To share it, start it with ${TOKEN}."
    return None

"""Who may use the server: whoever has the token, or without one, its owner's programs on this machine."""

from collections.abc import Mapping
from typing import Any

from shellcamp.core.access import has_token, is_from_owner, names_loopback

TOKEN = "SHELLCAMP_SERVE_TOKEN"


def obstacle(scope: Mapping[str, Any], token: str) -> tuple[int, str] | None:
    """Return an HTTP status and its reason, for an ASGI request that may not pass."""
    headers = dict(scope["headers"])
    if token:
        if has_token(headers.get(b"authorization", b""), token):
            return None
        return 401, "Send Authorization: Bearer TOKEN, or use the address http://token:TOKEN@HOST:PORT."
    # A web page can reach loopback. It then names its origin, or else has pointed a name of its own here.
    host, origin = (headers.get(name, b"").decode("latin-1").lower() for name in (b"host", b"origin"))
    from_page = origin not in ("", f"http://{host}") or headers.get(b"sec-fetch-site", b"none") != b"none"
    if from_page or not names_loopback(host):
        return 403, "Without a token, this server takes no requests from web pages, nor for other host names."
    if not (scope["client"] and is_from_owner(scope["client"], scope["server"])):
        return 403, f"This server answers only the user who started it. To share it, start it with ${TOKEN}."
    return None

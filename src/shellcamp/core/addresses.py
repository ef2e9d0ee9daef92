"""Hosts and URLs."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def host_and_port(entry: str) -> tuple[str, int]:
    """Split a URL, `HOST`, `HOST:PORT` or an IPv4 range. The port is 0 if none is named."""
    entry = entry.strip()
    if re.fullmatch(r"[\d.]+(/\d+)?", entry):
        return str(ipaddress.IPv4Network(entry, strict=False)), 0
    parts = urlsplit(entry if "://" in entry else f"//{entry}")
    if not re.fullmatch(r"[\w.-]+", parts.hostname or "") or ("://" not in entry and parts.path.strip("/")):
        raise ValueError("write a host's name, an IPv4 address or a range such as 10.0.0.0/8")
    if parts.port in (0, 65535):  # Linux has no routing rule for either.
        raise ValueError("write a port from 1 to 65534")
    return parts.hostname or "", parts.port or 0


def without_credentials(text: str) -> str:
    """For each URL in it. A password may hold an `@` of its own."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def public_url(url: str) -> str:
    """Return the URL without a user name or password, for messages and stored settings."""
    return re.sub(r"//[^/]*@", "//", url)

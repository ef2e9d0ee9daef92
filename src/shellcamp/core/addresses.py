"""Read the names of hosts, and keep passwords out of the URLs that are shown or stored."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit

_IPV4_RANGE = re.compile(r"[\d.]+(/\d+)?")
_HOST_NAME = re.compile(r"[\w.-]+")


def is_loopback(host: str) -> bool:
    """Tell whether a name or an address stands for this machine, without asking DNS."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def host_and_port(entry: str) -> tuple[str, int]:
    """Split a URL, `HOST`, `HOST:PORT` or an IPv4 range. The port is 0 if none is named."""
    entry = entry.strip()
    if _IPV4_RANGE.fullmatch(entry):
        return str(ipaddress.IPv4Network(entry, strict=False)), 0
    parts = urlsplit(entry if "://" in entry else f"//{entry}")
    has_stray_path = "://" not in entry and parts.path.strip("/")
    if not _HOST_NAME.fullmatch(parts.hostname or "") or has_stray_path:
        raise ValueError("write a host's name, an IPv4 address or a range such as 10.0.0.0/8")
    if parts.port in (0, 65535):  # Linux has no routing rule for either.
        raise ValueError("write a port from 1 to 65534")
    return parts.hostname or "", parts.port or 0


def without_credentials(text: str) -> str:
    """Remove the user name and password from each URL in a text. A password may hold an `@` of its own."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def public_url(url: str) -> str:
    """Return one URL without its user name and password, for messages and stored settings.

    Use this for a string that is a single URL. Unlike `without_credentials`, it also removes a password that
    holds white space.
    """
    return re.sub(r"//[^/]*@", "//", url)

"""Hosts and URLs."""

import ipaddress
import re
from contextlib import suppress


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def without_credentials(text: str) -> str:
    """For each URL in it. A password may hold an `@` of its own."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)

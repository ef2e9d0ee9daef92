"""Find the HTTP or SOCKS proxy, if any, that variables such as $HTTPS_PROXY name for a URL.

httpx can read the variables itself, but it fails on any value that it cannot use, even one that the request
would never go through.
"""

import ipaddress
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from shellcamp.core.addresses import is_loopback, without_credentials
from shellcamp.core.errors import InputError

_SCHEMES = ("http", "https", "socks5", "socks5h")


def proxy_for(url: str) -> str | None:
    """Return the proxy's URL, or None for a direct connection. Loopback is always reached directly."""
    target = urlsplit(url)
    variables = urllib.request.getproxies()  # The key for $HTTP_PROXY is "http", and for $NO_PROXY "no".
    host = target.hostname or ""
    name = target.scheme if target.scheme in variables else "all"
    if name not in variables or is_loopback(host) or _is_exempt(host, target.port, variables.get("no", "")):
        return None
    scheme, _, address = variables[name].strip().rpartition("://")
    scheme = {"": "http", "socks": "socks5"}.get(scheme.lower(), scheme.lower())
    proxy = f"{scheme}://{address}"
    with suppress(ValueError):  # The port is no number.
        if scheme in _SCHEMES and urlsplit(proxy).hostname and urlsplit(proxy).port != 0:
            return proxy
    raise InputError(
        f"${name.upper()}_PROXY = {without_credentials(proxy)!r} cannot be used; write it as "
        f"http://HOST:PORT or socks5://HOST:PORT, or add {host} to $NO_PROXY"
    )


def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    """Tell whether `no_proxy` covers a host.

    It lists domains, addresses and networks. A domain or an address may have a port.
    """
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.rpartition("://")[2].removesuffix(f":{port}").strip("[]")
        domain = name.lstrip("*.")
        if name == "*" or host == domain or host.endswith(f".{domain}"):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False):
                return True
    return False

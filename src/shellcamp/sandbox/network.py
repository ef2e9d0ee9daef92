"""What a task's `public` network may reach: the internet, and of the private ranges only what is allowed.

This module decides on the rules. Each back end installs them in its sandboxes' network namespaces with
`native/launcher/firewall.py`.
"""

import functools
import glob
import importlib.metadata
import ipaddress
import os
import re
import socket
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from shellcamp.core.addresses import host_and_port
from shellcamp.core.errors import InputError
from shellcamp.recipe import SandboxSettings

DNS_PORT = 53
_PRIVATE_RANGES = (
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "169.254.0.0/16",  # Link-local, with most clouds' metadata service.
    "100.64.0.0/10",  # Carrier-grade NAT, which VPNs and some clouds use too.
    "192.0.0.0/24",  # Protocol assignments, with Oracle's older metadata service.
    "168.63.129.16/32",  # Azure's platform services.
    "224.0.0.0/3",  # Multicast and the reserved range.
)
_INDEX_VARIABLES = re.compile(
    r"(pip|uv)_\w*(index(_url)?|find_links)|npm_config_registry|goproxy|conda_channel_alias|hf_endpoint", re.I
)
_PROXY_VARIABLES = re.compile(r"(http|https|all|pip)_proxy", re.I)
_CONFIG_FILES = (
    "/etc/apt/sources.list",
    "/etc/apt/sources.list.d/*.list",
    "/etc/apt/sources.list.d/*.sources",
    "/etc/apt/mirrors/*",
    "/etc/apt/apt.conf",
    "/etc/apt/apt.conf.d/*",
    "/etc/pip.conf",
    "/etc/xdg/pip/pip.conf",
    "~/.pip/pip.conf",
    "~/.config/pip/pip.conf",
    "$XDG_CONFIG_HOME/pip/pip.conf",
    "$PIP_CONFIG_FILE",
    f"{glob.escape(sys.prefix)}/pip.conf",
    "/etc/uv/uv.toml",
    "~/.config/uv/uv.toml",
    "~/.npmrc",
    "~/.condarc",
)
_URL = re.compile(r"(?:https?|socks\w+)://[^\s\"',;|]+")
_LOOKUPS_AT_ONCE = 16
_TO_TABLE, _PROHIBIT, _MAIN_TABLE = 1, 8, 254
_DESTINATION, _PRIORITY, _SUPPRESS_PREFIX_LENGTH, _PROTOCOL, _PORT_RANGE = 1, 6, 14, 22, 24


@dataclass(frozen=True)
class Rule:
    """What happens to the packets for some addresses. The first rule that matches a packet decides."""

    action: Literal["allow", "allow-on-link", "deny"]
    """`allow-on-link` matches only addresses on a subnet that the sandbox itself is attached to."""
    network: str = "0.0.0.0/0"
    protocol: int = 0
    """An IP protocol's number, or 0 for all."""
    ports: tuple[int, int] | None = None
    """The first and the last destination port, or None for all."""

    def encode(self, priority: int) -> bytes:
        """Return the body of the netlink message that adds this rule, as <linux/fib_rules.h> defines it."""
        network = ipaddress.IPv4Network(self.network)
        attributes = {_PRIORITY: struct.pack("I", priority), _DESTINATION: network.network_address.packed}
        if self.action == "allow-on-link":  # The default route is then no match.
            attributes[_SUPPRESS_PREFIX_LENGTH] = struct.pack("I", 0)
        if self.protocol:
            attributes[_PROTOCOL] = struct.pack("B", self.protocol)
        if self.ports:
            attributes[_PORT_RANGE] = struct.pack("HH", *self.ports)
        action, table = (_PROHIBIT, 0) if self.action == "deny" else (_TO_TABLE, _MAIN_TABLE)
        message = struct.pack("BB2xB2xB4x", socket.AF_INET, network.prefixlen, table, action)
        for kind, value in attributes.items():
            message += struct.pack("HH4s", 4 + len(value), kind, value)  # Each value is padded to four bytes.
        return message


def allow(network: str, port: int) -> Rule:
    """Return the rule that opens one port of a network, or all of them if `port` is 0."""
    return Rule("allow", network, ports=(port, port) if port else None)


def firewall_rules(first: Sequence[Rule]) -> list[str]:
    """Encode the rules of a sandbox: those in `first`, then the ones that close the private ranges."""
    rules = [*first, Rule("allow-on-link"), *(Rule("deny", private) for private in _PRIVATE_RANGES)]
    return [rule.encode(priority).hex() for priority, rule in enumerate(rules, 1)]


def allowed_by(settings: SandboxSettings) -> tuple[Rule, ...]:
    """Return a rule for each private address that a run's sandboxes may reach. This looks up names."""
    rules = []
    for entry in settings.allow_hosts:
        host, port = host_and_port(entry)
        if not (networks := _look_up(host)):
            raise InputError(f"sandbox.allow_hosts: {host!r} has no IPv4 address; correct it, or remove it")
        rules += [allow(network, port) for network in networks]
    rules += _allow_urls(filter(None, (settings.pip_index, settings.proxy, settings.python_mirror)))
    if settings.allow_indexes:
        rules += _allow_urls(_urls_of_host())
    return tuple(rules)


def _allow_urls(urls: Iterator[str]) -> list[Rule]:
    """Open only a server's own port, since the same machine may offer more than packages."""
    servers = set()
    for url in urls:
        with suppress(ValueError):  # The host's files are not ours to refuse.
            servers.add(host_and_port(url))
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as threads:
        addresses = threads.map(_look_up, [host for host, _ in servers])
    opened = {
        (network, open_port)
        for (_, port), networks in zip(servers, addresses, strict=True)
        for network in filter(_is_private, networks)
        for open_port in ([port] if port else [80, 443])
    }
    return [allow(network, port) for network, port in sorted(opened)]


def _urls_of_host() -> Iterator[str]:
    """Yield the package indexes and proxies that this host's variables and package managers name."""
    for name, value in os.environ.items():
        if _PROXY_VARIABLES.fullmatch(name):
            yield value  # It may lack a scheme.
        elif _INDEX_VARIABLES.fullmatch(name):
            yield from _URL.findall(value)
    patterns = [os.path.expandvars(os.path.expanduser(pattern)) for pattern in _CONFIG_FILES]
    files = [path for pattern in patterns for path in glob.glob(pattern)]
    with suppress(importlib.metadata.PackageNotFoundError):
        # This module names pip's default index, which a site's name server may point at a mirror.
        files.append(str(importlib.metadata.distribution("pip").locate_file("pip/_internal/models/index.py")))
    for file in files:
        with suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                if not line.lstrip().startswith(("#", ";", "//")):
                    yield from _URL.findall(line)


def _is_private(network: str) -> bool:
    return any(
        ipaddress.IPv4Network(network).overlaps(ipaddress.IPv4Network(private)) for private in _PRIVATE_RANGES
    )


@functools.cache
def _look_up(host: str) -> tuple[str, ...]:
    """Return the IPv4 networks that a name, an address or a range stands for, which may be none."""
    with suppress(ValueError):
        return (str(ipaddress.IPv4Network(host, strict=False)),)
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, None, socket.AF_INET, socket.SOCK_STREAM)
        return tuple(f"{address[0]}/32" for *_, address in found)
    return ()


def index_variables(settings: SandboxSettings) -> dict[str, str]:
    """Return what points pip and uv at `sandbox.pip_index`, and uv at `sandbox.python_mirror`."""
    variables = {}
    if settings.pip_index:
        variables = {"PIP_INDEX_URL": settings.pip_index, "UV_INDEX_URL": settings.pip_index}
        if (url := urlsplit(settings.pip_index)).scheme == "http":  # pip would ignore it otherwise.
            variables["PIP_TRUSTED_HOST"] = url.netloc.rpartition("@")[2]
    if settings.python_mirror:
        variables["UV_PYTHON_INSTALL_MIRROR"] = settings.python_mirror
    return variables


def proxy_variables(settings: SandboxSettings, neighbours: Iterable[str] = ()) -> dict[str, str]:
    """Return what sends HTTP through `sandbox.proxy`, except to the sandbox itself and its `neighbours`."""
    if not settings.proxy:
        return {}
    direct = ",".join(["localhost", "127.0.0.1", "0.0.0.0", "::1", "sandbox", *neighbours])
    variables = {"http_proxy": settings.proxy, "https_proxy": settings.proxy, "no_proxy": direct}
    return variables | {name.upper(): value for name, value in variables.items()}

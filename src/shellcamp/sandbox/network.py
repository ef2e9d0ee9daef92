"""Decide what a task's `public` network may reach, and which package index and HTTP proxy it uses.

A sandbox reaches the internet, and of the private address ranges only what the run allows. The firewall is
a list of routing rules, of the kind that `ip rule` shows, in the sandbox's own network namespace. The kernel
tries them in order for each outgoing packet. A rule either hands the packet to the usual routing table, or
refuses it with "Permission denied".

This module chooses and encodes the rules. Each back end installs them with `native/launcher/firewall.py`.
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
    "169.254.0.0/16",  # These are link-local addresses, such as most clouds' metadata service.
    "100.64.0.0/10",  # This is for carrier-grade NAT, and VPNs and some clouds use it too.
    "192.0.0.0/24",  # This is reserved for protocols, and holds Oracle's older metadata service.
    "168.63.129.16/32",  # Azure has its platform services here.
    "224.0.0.0/3",  # These are the multicast range and the reserved range after it.
)
_INDEX_VARIABLES = re.compile(
    r"(pip|uv)_\w*(index(_url)?|find_links)|npm_config_registry|goproxy|conda_channel_alias|hf_endpoint", re.I
)
"""The names of the variables that give a package manager its index."""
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
"""The files in which the host's package managers may name an index or a proxy."""
_URL = re.compile(r"(?:https?|socks\w+)://[^\s\"',;|]+")
_LOOKUPS_AT_ONCE = 16

# These numbers are from <linux/fib_rules.h> and <linux/rtnetlink.h>.
_FR_ACT_TO_TBL = 1
_FR_ACT_PROHIBIT = 8
_RT_TABLE_MAIN = 254
_FRA_DST = 1
_FRA_PRIORITY = 6
_FRA_SUPPRESS_PREFIXLEN = 14
_FRA_IP_PROTO = 22
_FRA_DPORT_RANGE = 24


@dataclass(frozen=True)
class Rule:
    """A rule of the firewall, for the packets to some addresses. The first rule that matches decides."""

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
        attributes = {_FRA_PRIORITY: struct.pack("I", priority), _FRA_DST: network.network_address.packed}
        # This makes the rule skip packets that only the default route would carry.
        if self.action == "allow-on-link":
            attributes[_FRA_SUPPRESS_PREFIXLEN] = struct.pack("I", 0)
        if self.protocol:
            attributes[_FRA_IP_PROTO] = struct.pack("B", self.protocol)
        if self.ports:
            attributes[_FRA_DPORT_RANGE] = struct.pack("HH", *self.ports)
        if self.action == "deny":
            action, table = _FR_ACT_PROHIBIT, 0
        else:
            action, table = _FR_ACT_TO_TBL, _RT_TABLE_MAIN
        message = struct.pack("BB2xB2xB4x", socket.AF_INET, network.prefixlen, table, action)  # fib_rule_hdr
        for kind, value in attributes.items():
            # An attribute is its length, its kind, and its value padded to four bytes.
            message += struct.pack("HH4s", 4 + len(value), kind, value)
        return message


def allow(network: str, port: int) -> Rule:
    """Return the rule that opens one port of a network, or all of them if `port` is 0."""
    return Rule("allow", network, ports=(port, port) if port else None)


def firewall_rules(first: Sequence[Rule]) -> list[str]:
    """Encode the rules of a sandbox: those in `first`, then the ones that close the private ranges.

    Each rule comes as the body of a netlink message in hexadecimal, which can be passed as an argument.
    """
    rules = [*first, Rule("allow-on-link"), *(Rule("deny", private) for private in _PRIVATE_RANGES)]
    return list(_encode(tuple(rules)))


@functools.cache
def _encode(rules: tuple[Rule, ...]) -> tuple[str, ...]:
    return tuple(rule.encode(priority).hex() for priority, rule in enumerate(rules, 1))


def allowed_by(settings: SandboxSettings) -> tuple[Rule, ...]:
    """Return a rule for each private address that a run's sandboxes may reach. This looks up names."""
    rules = []
    for entry in settings.allow_hosts:
        host, port = host_and_port(entry)
        networks = _look_up(host)
        if not networks:
            raise InputError(f"sandbox.allow_hosts: {host!r} has no IPv4 address; correct it, or remove it")
        rules += [allow(network, port) for network in networks]
    urls = (settings.pip_index, settings.proxy, settings.python_mirror)
    rules += _allow_urls(url for url in urls if url)
    if settings.allow_indexes:
        rules += _allow_urls(_urls_of_host())
    return tuple(rules)


def _allow_urls(urls: Iterable[str]) -> list[Rule]:
    """Return the rules that open those of these servers that have private addresses.

    Only a server's own port is opened, since the same machine may offer more than packages.
    """
    servers = set()
    for url in urls:
        with suppress(ValueError):  # A malformed URL in the host's files is no reason to stop a run.
            servers.add(host_and_port(url))
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as threads:
        addresses = threads.map(_look_up, [host for host, _ in servers])
    opened: set[tuple[str, int]] = set()
    for (_, url_port), networks in zip(servers, addresses, strict=True):
        ports = [url_port] if url_port else [80, 443]
        for network in networks:
            if _is_private(network):
                opened.update((network, port) for port in ports)
    return [allow(network, port) for network, port in sorted(opened)]


def _urls_of_host() -> Iterator[str]:
    """Yield the package indexes and proxies that this host's variables and package managers name."""
    for name, value in os.environ.items():
        if _PROXY_VARIABLES.fullmatch(name):
            yield value  # It may lack a scheme.
        elif _INDEX_VARIABLES.fullmatch(name):
            yield from _URL.findall(value)
    files = []
    for pattern in _CONFIG_FILES:
        files += glob.glob(os.path.expandvars(os.path.expanduser(pattern)))
    with suppress(importlib.metadata.PackageNotFoundError):
        # This module of pip names its default index, which a site's name server may point at a mirror.
        files.append(str(importlib.metadata.distribution("pip").locate_file("pip/_internal/models/index.py")))
    for file in files:
        with suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                if not line.lstrip().startswith(("#", ";", "//")):
                    yield from _URL.findall(line)


def _is_private(network: str) -> bool:
    addresses = ipaddress.IPv4Network(network)
    return any(addresses.overlaps(ipaddress.IPv4Network(private)) for private in _PRIVATE_RANGES)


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
    """Return the variables that point pip and uv at `sandbox.pip_index` and `sandbox.python_mirror`."""
    variables = {}
    if settings.pip_index:
        variables = {"PIP_INDEX_URL": settings.pip_index, "UV_INDEX_URL": settings.pip_index}
        url = urlsplit(settings.pip_index)
        if url.scheme == "http":  # pip ignores an index without TLS unless its host is trusted.
            variables["PIP_TRUSTED_HOST"] = url.netloc.rpartition("@")[2]
    if settings.python_mirror:
        variables["UV_PYTHON_INSTALL_MIRROR"] = settings.python_mirror
    return variables


def proxy_variables(settings: SandboxSettings, services: Iterable[str] = ()) -> dict[str, str]:
    """Return the variables that send HTTP through `sandbox.proxy`, except within the sandbox."""
    if not settings.proxy:
        return {}
    return variables_for_proxy(
        settings.proxy, ["localhost", "127.0.0.1", "0.0.0.0", "::1", "sandbox", *services]
    )


def variables_for_proxy(url: str, direct_hosts: Iterable[str]) -> dict[str, str]:
    """Return the variables that name a proxy, in lower and in upper case, since programs read either."""
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(direct_hosts)}
    return variables | {name.upper(): value for name, value in variables.items()}

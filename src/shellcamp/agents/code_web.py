"""The code agent's `fetch_page` and `web_search`.

They run on the host, so that the sandbox needs no network and no key. A model chooses the URLs, so a page is
fetched only from a public address or from `agent.fetch_hosts`, and each redirect is checked again.

The model is shown the docstrings of those two methods, and the messages of the ValueErrors that they raise.
"""

import asyncio
import functools
import ipaddress
import json
import os
import re
import socket
import ssl
import zlib
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import httpx

from shellcamp.core import clock
from shellcamp.core.errors import InputError, ServiceError
from shellcamp.core.files import decode
from shellcamp.models.wire import encodable
from shellcamp.recipe import AgentSettings

MAX_BYTES = 2 << 20
MAX_ATTRIBUTES = 1000
MAX_REDIRECTS = 5
MAX_QUERY = 1000
MAX_RESULTS = 10
SECONDS = 30.0
"""The time for one page, with its redirects, or for one request to the search service."""
_CONTROL_QUERY = "weather"
"""A query that any search service which works can answer."""
_GLOBAL_V6 = ipaddress.ip_network("2000::/3")
"""The global IPv6 addresses. Outside this range lie the forms that wrap an IPv4 address."""
_SPECIAL = [ipaddress.ip_network(network) for network in ("192.0.0.0/24", "2001::/23", "2002::/16")]
"""The ranges of tunnels and of protocols' own addresses, some of which Python takes for global."""
_GZIP_WBITS = zlib.MAX_WBITS | 16
_META_CHARSET = re.compile(rb"<meta[^>]{0,200}charset=[\"']?([\w-]+)", re.I)
_FAULTS = (httpx.HTTPError, httpx.InvalidURL, OSError, zlib.error)
_HIDDEN_TAGS = ("script", "style", "template", "svg")
_TAGS_WITHIN_WORDS = ("b", "i", "u", "em", "strong", "mark", "sub", "sup", "wbr")
"""The tags that may stand inside a word. html-text puts a space at every other tag."""


def is_public(address: str) -> bool:
    """Tell whether an IP address is on the public internet, and not this machine's or a private network's."""
    ip = ipaddress.ip_address(address)
    if (ip.version == 6 and ip not in _GLOBAL_V6) or any(ip in network for network in _SPECIAL):
        return False
    return ip.is_global and not ip.is_multicast


async def _addresses(url: httpx.URL, allowed: Collection[str]) -> list[str]:
    """Resolve a URL's host. Raise ValueError unless the host is `allowed` or all its addresses are public."""
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("only http:// and https:// addresses can be fetched")
    port = url.port or (443 if url.scheme == "https" else 80)
    if port > 65535:
        raise ValueError(f"there is no port {port}")
    found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if url.host not in allowed and f"{url.host}:{port}" not in allowed and not all(map(is_public, addresses)):
        raise ValueError(f"{url.host} is not a public host, so it cannot be fetched")
    return addresses


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Load the trusted certificates once, since that is slow."""
    return httpx.create_ssl_context()


async def _get(url: httpx.URL, headers: dict[str, str], pinned: str = "") -> tuple[httpx.Response, bytes]:
    """Send one GET request. Return the response and its body, which is cut after MAX_BYTES + 1.

    `pinned` is the address to connect to, whatever DNS says by now.
    """
    headers = {"Host": url.netloc.decode(), "Accept-Encoding": "gzip", "User-Agent": "shellcamp"} | headers
    target = url.copy_with(host=pinned) if pinned else url
    async with (
        httpx.AsyncClient(verify=_certificates(), trust_env=False, timeout=None) as client,
        client.stream(
            "GET", target, headers=headers, extensions={"sni_hostname": url.raw_host.decode()}
        ) as got,
    ):
        body = bytearray()
        # The raw bytes are read, since httpx would decompress a body without any limit on its size.
        async for chunk in got.aiter_raw():
            body += chunk
            if len(body) > MAX_BYTES:
                break
    if got.headers.get("content-encoding", "").lower() == "gzip":
        return got, zlib.decompressobj(_GZIP_WBITS).decompress(body, MAX_BYTES + 1)
    return got, bytes(body[: MAX_BYTES + 1])


async def _get_checked(url: httpx.URL, allowed: Collection[str]) -> tuple[httpx.Response, bytes]:
    """Get a URL from the first of its checked addresses that takes a connection."""
    *others, last = await _addresses(url, allowed)
    for address in others:
        with suppress(httpx.ConnectError):
            return await _get(url, {}, address)
    return await _get(url, {}, last)


class _AttributeLimit:
    """A parser's target that refuses a tag with so many attributes that its tree would take minutes."""

    def start(self, tag: str, attributes: Collection[str]) -> None:
        if len(attributes) > MAX_ATTRIBUTES:
            raise ValueError(f"the page has a tag with more than {MAX_ATTRIBUTES:,} attributes")

    def close(self) -> None:
        """lxml requires this method of every target."""


def _html_to_text(html: str, url: httpx.URL) -> str:
    """Return a page's text, with each link's address after it and a bar after each cell of a table."""
    import html_text  # Few rollouts fetch a page, so the others do not wait for these imports.
    from lxml import etree

    data = html.encode() or b" "
    limit: Any = _AttributeLimit()
    etree.fromstring(data, etree.HTMLParser(encoding="utf-8", huge_tree=True, target=limit))
    # Without `huge_tree`, a page that leaves 256 tags open would lose the rest of its text.
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    page: Any = etree.fromstring(data, parser)
    if page is None:
        return ""
    for hidden in list(page.iter(*_HIDDEN_TAGS)):
        hidden.clear(keep_tail=True)
    for link in list(page.iter("a")):
        target = link.get("href")
        if target and not target.startswith("#"):
            with suppress(httpx.InvalidURL, ValueError):
                address = str(url.join(target))[:500]
                etree.SubElement(link, "address").text = f"<{address}>"
    for cell in list(page.iter("td", "th")):
        etree.SubElement(cell, "bar").text = "|"
    etree.strip_tags(page, *_TAGS_WITHIN_WORDS)
    return html_text.etree_to_text(page, newline_tags=html_text.NEWLINE_TAGS | {"section"})


def _page_text(url: httpx.URL, response: httpx.Response, body: bytes) -> str:
    """Decode a response as text, without the markup if it is HTML. Raise ValueError if it is no text."""
    kind = response.headers.get("content-type", "text/plain").partition(";")[0].strip().lower()
    if not (kind.startswith("text/") or kind.endswith(("json", "xml", "javascript"))):
        raise ValueError(f"{url} is {kind}, and only text can be fetched")
    named = _META_CHARSET.search(body[:2048])
    encoding = response.charset_encoding or (named[1].decode() if named else "utf-8")
    try:
        text = body[:MAX_BYTES].decode(encoding, errors="replace")
    except LookupError:
        text = body[:MAX_BYTES].decode(errors="replace")
    text = decode(encodable(text).encode())
    if "html" in kind:
        text = _html_to_text(text, url)
    if len(body) > MAX_BYTES:
        text += f"\n[cut after {MAX_BYTES >> 20} MiB]"
    return text


class Fetcher:
    """Holds `fetch_page`, with the private hosts that it may reach."""

    def __init__(self, settings: AgentSettings) -> None:
        self._allowed = [host.strip().lower() for host in settings.fetch_hosts]
        if wrong := [host for host in self._allowed if re.search(r"[/*\s]", host)]:
            raise InputError(f"agent.fetch_hosts: {wrong[0]!r} is no host; write it as NAME or NAME:PORT")

    async def fetch_page(self, url: str) -> str:
        """Get the text of a web page, with its links."""
        try:
            async with asyncio.timeout(SECONDS):
                place = httpx.URL(url.strip())
                for _ in range(MAX_REDIRECTS + 1):
                    response, body = await _get_checked(place, self._allowed)
                    if response.is_success:
                        return await asyncio.to_thread(_page_text, place, response, body)
                    if not response.has_redirect_location:
                        raise ValueError(f"{place} answered with status {response.status_code}")
                    place = place.join(response.headers["location"])
        except TimeoutError:
            raise ValueError(f"{url[:200]} took more than {SECONDS:g} s") from None
        except _FAULTS as error:
            raise ValueError(
                f"{url[:200]} cannot be fetched ({str(error) or type(error).__name__})"
            ) from None
        raise ValueError(f"{url[:200]} redirects more than {MAX_REDIRECTS} times")


class _SearchFailed(Exception):
    """The search service gave no results. The message holds nothing of the request, which has the key."""


class Searcher:
    """Holds `web_search`, which asks a service that answers in SearXNG's JSON."""

    def __init__(self, settings: AgentSettings) -> None:
        url = httpx.URL()
        with suppress(httpx.InvalidURL):
            url = httpx.URL(settings.search_url.strip())
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError(
                f"agent.search_url = {settings.search_url!r}: web_search needs a service's address, "
                "such as http://localhost:8888/search"
            )
        self._url = url.copy_with(path="/search") if url.path == "/" else url
        variable = settings.search_key_env
        key = os.environ.get(variable, "").strip()
        if variable and not re.fullmatch(r"[ -~]+", key):
            raise InputError(f"agent.search_key_env = {variable!r}: that variable holds no key; export it")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def web_search(self, query: str) -> list[dict[str, str]]:
        """Search the web. Gives a list of dicts with title, url and snippet."""
        if not 0 < len(query.strip()) <= MAX_QUERY:
            raise ValueError(f"a query has 1 to {MAX_QUERY} characters")
        with clock.stopped():  # A service that hangs must not use up the agent's time.
            with suppress(_SearchFailed):
                return await self._ask(query)
            # Only a service that also fails a harmless query is down. Otherwise a query that upsets the
            # service would be a way to dodge a bad reward.
            try:
                await self._ask(_CONTROL_QUERY)
            except _SearchFailed as fault:
                raise ServiceError(
                    f"the search service at {self._url.netloc.decode()} {fault}; check agent.search_url"
                ) from None
            try:
                return await self._ask(query)
            except _SearchFailed:
                raise ValueError("the search service cannot answer this query; try another") from None

    async def _ask(self, query: str) -> list[dict[str, str]]:
        """Send one query, and return its results."""
        url = self._url.copy_merge_params({"q": query, "format": "json"})
        try:
            async with asyncio.timeout(SECONDS):
                response, body = await _get(url, self._headers)
        except _FAULTS as error:
            raise _SearchFailed(f"did not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise _SearchFailed(f"answered with status {response.status_code}")
        try:
            answer = json.loads(body)
            found = [_read_result(entry) for entry in answer["results"][:MAX_RESULTS]]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _SearchFailed("gave no JSON with a list of `results`") from None
        if not found and answer.get("unresponsive_engines"):
            raise _SearchFailed("got no answer from its engines")
        return found


def _read_result(entry: dict[str, Any]) -> dict[str, str]:
    """Return the title, the URL and the snippet of one of the service's results."""
    names = {"title": "title", "url": "url", "snippet": "content"}
    return {ours: encodable(str(entry.get(theirs) or "")) for ours, theirs in names.items()}

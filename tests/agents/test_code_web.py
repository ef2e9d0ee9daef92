"""`fetch_page` and `web_search`, against a server that the test starts. Nothing else is connected to."""

import gzip
import json
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from shellcamp import AgentSettings
from shellcamp.agents import code_web
from shellcamp.agents.code_web import Fetcher, Searcher, is_public
from shellcamp.core.errors import ServiceError
from tests.support.evaluation import evaluate, stored
from tests.support.processes import served_by_thread

HTML = {"content-type": "text/html"}
FOUND = json.dumps({"results": [{"title": "T", "url": "u", "content": "c", "engine": "e"}]}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers))
        status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
        time.sleep(0.3 if self.path == "/slow" else 0)
        with suppress(OSError):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with served_by_thread(ThreadingHTTPServer(("127.0.0.1", 0), _Handler)) as server:
        server.pages, server.asked, server.host = {}, [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        yield server


def test_which_addresses_are_public():
    private = "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 192.0.0.192"
    wrapped = ":: ::1 fe80::1%1 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"
    assert not any(map(is_public, f"{private} {wrapped}".split()))
    assert is_public("93.0.0.1") and is_public("2a00::1")


async def test_pages(site, monkeypatch):
    page = "<meta charset=latin-1><style>p{}</style><h1>Café</h1><p>A\n<a href=b>link</a> &amp; <b>more</b>"
    site.pages = {
        "/a": (200, HTML, page.encode("latin-1")),
        "/moved": (302, {"location": "/a"}, b""),
        "/unclosed": (200, HTML, b"ok" + b"<a " * 50_000),
        "/bomb": (200, {"content-encoding": "gzip"}, gzip.compress(b"x" * (20 << 20), 1)),
        "/long": (200, {}, b"x" * (3 << 20)),
        "/crowded": (200, HTML, b"<p%s>" % b"".join(b" a%d" % n for n in range(200_000))),
        "/loop": (302, {"location": "/loop"}, b""),
        "/image": (200, {"content-type": "image/png"}, b""),
    }
    fetch = Fetcher(AgentSettings(fetch_hosts=[site.host])).fetch_page
    assert await fetch(f"{site.url}/moved") == f"Café\n\nA link <{site.url}/b> & more"
    assert await fetch(f"{site.url}/unclosed") == "ok"
    for path in ("bomb", "long"):
        assert await fetch(f"{site.url}/{path}") == "x" * (2 << 20) + "\n[cut after 2 MiB]"
    refused = {"loop": "redirects more", "image": "only text", "gone": "status 404", "crowded": "attributes"}
    for path, why in refused.items():
        with pytest.raises(ValueError, match=why):
            await fetch(f"{site.url}/{path}")
    monkeypatch.setattr(code_web, "SECONDS", 0.1)
    with pytest.raises(ValueError, match="took more than"):
        await fetch(f"{site.url}/slow")


async def test_the_host_is_out_of_reach(site):
    (file := Path("private.txt").resolve()).write_text("private")
    port, closed = site.server_port, Fetcher(AgentSettings()).fetch_page
    for host in ("127.0.0.1", "localhost", "2130706433", "user@127.0.0.1"):
        with pytest.raises(ValueError, match="not a public host"):
            await closed(f"http://{host}:{port}/")
    for url in (file.as_uri(), str(file), f"ftp://{site.host}/"):
        with pytest.raises(ValueError, match="only http"):
            await closed(url)
    assert not site.asked

    site.pages = {
        "/in": (302, {"location": f"{site.url}/private"}, b""),
        "/file": (302, {"location": file.as_uri()}, b""),
    }
    fetch = Fetcher(AgentSettings(fetch_hosts=[f"LocalHost:{port}"])).fetch_page
    for path, why in {"in": "not a public host", "file": "only http"}.items():
        with pytest.raises(ValueError, match=why):
            await fetch(f"http://localhost:{port}/{path}")
    assert [(path, headers["host"]) for path, headers in site.asked] == [
        (path, f"localhost:{port}") for path in site.pages
    ]


async def test_an_outage_is_told_from_a_bad_query(site):
    search, control = Searcher(AgentSettings(search_url=site.url)).web_search, "/search?q=weather&format=json"
    site.pages = {control: (200, {}, FOUND), "/search?q=rare&format=json": (200, {}, b'{"results": []}')}
    assert await search("rare") == []
    for query in ("upsetting", " ", "x" * 1001):
        with pytest.raises(ValueError, match="query"):
            await search(query)
    down = b'{"results": [], "unresponsive_engines": [["e", "timeout"]]}'
    for answer in [(429, {}, b""), (200, HTML, b"<p>"), (200, {}, b'{"results": [1]}'), (200, {}, down)]:
        site.pages[control] = answer
        with pytest.raises(ServiceError, match="the search service at"):
            await search("any")


@pytest.mark.heavy
def test_from_a_session_the_key_stays_out_and_an_outage_is_no_zero(site, server, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "k-123")
    site.pages = {"/search?q=a+%26+b&format=json": (200, {}, FOUND), "/a": (200, {}, b"text")}
    looks = f"import os; web_search('a & b'), fetch_page('{site.url}/a'), 'k-' + '123' in str(os.environ)"
    server.script = [{"content": f"```py\n{code}\n```"} for code in (looks, "web_search('down')")]
    Path("q.jsonl").write_text('{"question": "?", "answer": "1"}')
    web = {
        "agent__functions": ["web_search", "fetch_page"],
        "agent__search_url": site.url,
        "agent__search_key_env": "SEARCH_KEY",
        "agent__fetch_hosts": [site.host],
    }
    evaluate("q.jsonl", "code", model__name="m", model__base_url=server.url, rollout__retries=0, **web)
    (rollout,) = stored("out")
    assert (
        rollout.turns[1].messages[0].content
        == "([{'title': 'T', 'url': 'u', 'snippet': 'c'}], 'text', False)"
    )
    assert (rollout.reward, rollout.error_kind) == (None, "service")
    assert [headers["authorization"] for _, headers in site.asked[:2]] == ["Bearer k-123", None]
    assert not any(b"k-123" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("", ""),
        ("<!-- only this -->", ""),
        ("<?xml version='1.0' encoding='latin-1'?><title>é</title>a<script>b</script>", "é\n\na"),
        ("<svg><text>no</text></svg>H<sub>2</sub>O<template><p>no</template>", "H2O"),
        ("<table><tr><th>a<th>b<tr><td><td>2</table>", "a | b |\n| 2 |"),
        ("<a href=#top>up</a> <a href='http://h:x'>bad</a> <a href=/c></a>\x01", "up bad <http://h/c> \x01"),
        ("<font>" * 1000 + "deep", "deep"),
    ],
    ids=range(7),
)
def test_html_becomes_text(html, text):
    assert code_web._html_to_text(html, httpx.URL("http://h/a")) == text

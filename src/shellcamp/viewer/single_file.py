"""`report --html`: the viewer's pages in one file, as far as they fit."""

import re
from collections import Counter, deque
from html import unescape
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic
from shellcamp.store.runs import MANIFEST
from shellcamp.viewer.markup import Html, h, join
from shellcamp.viewer.pages import Request
from shellcamp.viewer.routes import document, render
from shellcamp.viewer.site import Site

MAX_BYTES = 20 << 20
MAX_PAGES = {"folder": 200, "": 60, "rollouts": 40, "compare": 100, "group": 200, "rollout": 500}
"""By view. "folder" stands for a folder's first page, and "" for its further ones."""
_FOOTER = "Written by shellcamp report. What did not fit has no link here, and `shellcamp view` shows it."
# Text is escaped, so these match only what the views made.
_LINK = re.compile(r'<a href="(/[^"]*)">')
_FORM = re.compile(r"<form .*?</form>", re.DOTALL)


def _pages(site: Site) -> tuple[str, dict[str, str]]:
    """The first one's title, and each by its address. The nearest come first, and overviews before all."""
    titles, pages, room = [], dict[str, str](), MAX_BYTES
    queue, seen, counts = deque(["/"]), {"/"}, Counter[str]()
    while queue and room > 0:
        _, title, content = render(site, url := queue.popleft())
        titles.append(title)
        if pages and len(content.encode()) > room:
            continue
        pages[url] = _FORM.sub("", content)
        room -= len(content.encode())
        for link in map(unescape, _LINK.findall(content)):
            request = Request.of(site, link)
            view = "folder" if not request.view and request.query.keys() <= {"at", "job"} else request.view
            if link not in seen and counts[view] < MAX_PAGES[view]:
                seen.add(link)
                counts[view] += 1
                (queue.appendleft if view == "folder" else queue.append)(link)
    return titles[0], pages


def write_report(folder: Path, file: Path) -> None:
    folder, file = folder.expanduser(), file.expanduser()
    if file.exists() and not (file.is_file() and _FOOTER.encode() in file.read_bytes()):
        raise InputError(f"--html {file}: exists, and is not a report of shellcamp; give another name")
    stands_for_folder = folder.name in (MANIFEST, "result.json") and folder.is_file()
    site = Site(folder.parent if stands_for_folder else folder, live=False)
    if site.kind(site.root) == "folder" and not site.found(site.root):
        raise InputError(f"{folder}: holds no run, campaign, Harbor job or audit; give a folder with some")
    title, pages = _pages(site)
    names = {url: f"page-{place}" for place, url in enumerate(pages)}

    def relink(hit: re.Match[str]) -> str:
        return f'<a href="#{name}">' if (name := names.get(unescape(hit[1]))) else "<a>"

    body = [h("div.page", Html(_LINK.sub(relink, page)), id=names[url]) for url, page in pages.items()]
    try:
        write_atomic(file, document(title, join(body, h("footer", _FOOTER)), live=False))
    except OSError as error:
        raise InputError(f"--html {file}: cannot be written ({error.strerror}); give another name") from error

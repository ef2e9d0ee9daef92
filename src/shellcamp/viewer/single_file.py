"""`report --html` writes the viewer's pages into one file, as many of them as fit.

The pages are found by following links from the first. Each becomes an element of the file, and each link
becomes a link to that element. The style sheet shows only the element that the address points to.
"""

import re
from collections import Counter, deque
from html import unescape
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic
from shellcamp.store.runs import MANIFEST
from shellcamp.viewer.markup import Html, h, join
from shellcamp.viewer.pages import PageRequest
from shellcamp.viewer.routes import document, render
from shellcamp.viewer.site import Site

MAX_BYTES = 20 << 20
MAX_PAGES = {"folder": 200, "": 60, "rollouts": 40, "compare": 100, "group": 200, "rollout": 500}
"""The most pages of each view, by the path of the view's address.

Folders have the path "". A folder's first page counts under "folder", and its other pages and tabs under "".
"""
_FOOTER = "Written by shellcamp report. What did not fit has no link here, and `shellcamp view` shows it."
# All text is escaped, so these patterns match only markup that the views made.
_LINK = re.compile(r'<a href="(/[^"]*)">')
_FORM = re.compile(r"<form .*?</form>", re.DOTALL)


def _crawl(site: Site) -> tuple[str, dict[str, str]]:
    """Render pages until the limits are reached. Return the first page's title, and the pages by address.

    The search is breadth first, except that the first page of a folder goes before all other pages.
    """
    titles = []
    pages: dict[str, str] = {}
    bytes_left = MAX_BYTES
    queue = deque(["/"])
    seen = {"/"}
    queued_by_view: Counter[str] = Counter()
    while queue and bytes_left > 0:
        url = queue.popleft()
        _, title, content = render(site, url)
        titles.append(title)
        size = len(content.encode())
        if pages and size > bytes_left:
            continue
        pages[url] = _FORM.sub("", content)
        bytes_left -= size
        for link in map(unescape, _LINK.findall(content)):
            view = _view_of(PageRequest.parse(site, link))
            if link in seen or queued_by_view[view] >= MAX_PAGES[view]:
                continue
            seen.add(link)
            queued_by_view[view] += 1
            if view == "folder":
                queue.appendleft(link)
            else:
                queue.append(link)
    return titles[0], pages


def _view_of(request: PageRequest) -> str:
    """Return the key in `MAX_PAGES` under which a page counts."""
    is_first_page = not request.view and request.query.keys() <= {"at", "job"}
    return "folder" if is_first_page else request.view


def write_report(folder: Path, file: Path) -> None:
    """Write the pages of a folder into `file`, which may replace only an earlier report."""
    folder, file = folder.expanduser(), file.expanduser()
    if file.exists() and not (file.is_file() and _FOOTER.encode() in file.read_bytes()):
        raise InputError(f"--html {file}: exists, and is not a report of shellcamp; give another name")
    stands_for_folder = folder.name in (MANIFEST, "result.json") and folder.is_file()
    site = Site(folder.parent if stands_for_folder else folder, live=False)
    if site.kind(site.root) == "folder" and not site.discover(site.root):
        raise InputError(f"{folder}: holds no run, campaign, Harbor job or audit; give a folder with some")
    title, pages = _crawl(site)
    ids = {url: f"page-{index}" for index, url in enumerate(pages)}

    def relink(link: re.Match[str]) -> str:
        url = unescape(link[1])
        return f'<a href="#{ids[url]}">' if url in ids else "<a>"

    body = [h("div.page", Html(_LINK.sub(relink, page)), id=ids[url]) for url, page in pages.items()]
    try:
        write_atomic(file, document(title, join(body, h("footer", _FOOTER)), live=False))
    except OSError as error:
        raise InputError(f"--html {file}: cannot be written ({error.strerror}); give another name") from error

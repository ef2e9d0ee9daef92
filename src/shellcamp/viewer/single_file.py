"""`report --html` writes the viewer's pages into one file, as many of them as fit.

The pages are found by following links from the first, and the failures of a final evaluation go before other
rollouts. Each becomes an element of the file, and each link
becomes a link to that element. The style sheet shows only the element that the address points to.
"""

import heapq
import re
from collections import Counter
from contextlib import suppress
from functools import cache
from html import unescape
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic
from shellcamp.evals.results import STAGES
from shellcamp.store.runs import MANIFEST
from shellcamp.viewer.markup import Html, h, join
from shellcamp.viewer.pages import PageRequest, has_passed
from shellcamp.viewer.reading import name_of
from shellcamp.viewer.routes import document, render
from shellcamp.viewer.runs import evaluations_in
from shellcamp.viewer.site import Site

MAX_BYTES = 20 << 20
MAX_PAGES = {"folder": 200, "step": 30, "": 60, "rollouts": 60, "compare": 100, "group": 200, "rollout": 500}
"""The most pages of each view, by the path of the view's address.

Folders have the path "". A folder's first page counts under "folder", the groups of one step of RL
under "step", and its other pages and tabs under "".
"""
_FOOTER = "Written by shellcamp report. What did not fit has no link here, and `shellcamp view` shows it."
# All text is escaped, so these patterns match only markup that the views made.
_LINK = re.compile(r'<a href="(/[^"]*)">')
_SECTION = re.compile(r'<section id="')
_NAVIGATION = re.compile(r'<nav class="(?:tabs|pager|actions)">.*?</nav>', re.DOTALL)
_DEAD_LINK = re.compile(r"<a>.*?</a>", re.DOTALL)
_FORM = re.compile(r"<form .*?</form>", re.DOTALL)


class _Frontier:
    """The addresses that links lead to and that have not been rendered, in the order of their importance.

    The first pages of folders come first. Next are the final evaluations' lists of rollouts, and the
    transcripts of those that did not pass. All else comes last. Within each of these classes the folders take
    turns, so that a large one does not crowd the others out.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._seen: set[str] = set()
        self._added: Counter[tuple[int, str, str]] = Counter()
        self._taken: Counter[str] = Counter()
        self._heap: list[tuple[int, int, int, str, str]] = []
        self._failures_in = cache(self._read_failures)

    def add(self, url: str) -> None:
        """Queue an address, unless it has been queued before."""
        if url in self._seen:
            return
        self._seen.add(url)
        request = PageRequest.parse(self._site, url)
        view = _view_of(request)
        importance = self._importance(request, view)
        self._added[importance, view, request["at"]] += 1
        turn = self._added[importance, view, request["at"]]
        heapq.heappush(self._heap, (importance, turn, len(self._seen), view, url))

    def take(self) -> str | None:
        """Return the next address whose view is still below its limit, or None if there is none."""
        while self._heap:
            *_, view, url = heapq.heappop(self._heap)
            if self._taken[view] < MAX_PAGES[view]:
                self._taken[view] += 1
                return url
        return None

    def _importance(self, request: PageRequest, view: str) -> int:
        if view == "folder":
            return 0
        if view in ("rollouts", "rollout"):
            failures = self._failures_in(request["at"], request["job"])
            if failures and (view == "rollouts" or request["name"] in failures):
                return 1
        return 2

    def _read_failures(self, address: str, job: str) -> set[str]:
        """Return the names of the rollouts that did not pass, if the folder is a final evaluation."""
        with suppress(InputError, OSError):  # The folder's page says what is wrong.
            folder = self._site.folder(address)
            if _is_final_evaluation(self._site, folder):
                return {name_of(row, folder) for row in self._site.rows(folder, job) if not has_passed(row)}
        return set()


def _is_final_evaluation(site: Site, folder: Path) -> bool:
    """Tell whether a folder is an evaluation or a Harbor job, and not that of a run's earlier checkpoint."""
    if site.kind(folder) not in ("eval", "harbor") or folder.name.startswith("step-"):
        return False
    stages = [path for path in evaluations_in(site, folder.parent) if path.name in STAGES]
    return folder not in stages[:-1]


def _view_of(request: PageRequest) -> str:
    """Return the key in `MAX_PAGES` under which a page counts."""
    if request.view:
        return request.view
    if request.query.keys() <= {"at", "job"}:
        return "folder"
    return "step" if request["step"] else ""


def _crawl(site: Site) -> tuple[str, dict[str, str]]:
    """Render pages until the limits are reached. Return the first page's title, and the pages by address."""
    titles = []
    pages: dict[str, str] = {}
    bytes_left = MAX_BYTES
    frontier = _Frontier(site)
    frontier.add("/")
    while bytes_left > 0 and (url := frontier.take()):
        _, title, content = render(site, url)
        titles.append(title)
        size = len(content.encode())
        if pages and size > bytes_left:
            continue
        pages[url] = _FORM.sub("", content)
        bytes_left -= size
        for link in map(unescape, _LINK.findall(content)):
            frontier.add(link.partition("#")[0])
    return titles[0], pages


def _embedded(page: str, own_id: str, ids: dict[str, str]) -> Html:
    """Make a page into an element of the file. `ids` has the id of each page's element, by its address."""

    def relink(link: re.Match[str]) -> str:
        url, _, section = unescape(link[1]).partition("#")
        if url not in ids:
            return "<a>"
        return f'<a href="#{ids[url]}-{section}">' if section else f'<a href="#{ids[url]}">'

    page = _SECTION.sub(f'<section id="{own_id}-', _LINK.sub(relink, page))
    return h("div.page", Html(_NAVIGATION.sub(_without_dead_links, page)), id=own_id)


def _without_dead_links(navigation: re.Match[str]) -> str:
    """Drop the tabs and the like whose pages did not fit. If no tab is left to choose, drop their row."""
    kept = _DEAD_LINK.sub("", navigation[0])
    return "" if kept.startswith('<nav class="tabs">') and "<a " not in kept else kept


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
    body = [_embedded(page, ids[url], ids) for url, page in pages.items()]
    try:
        write_atomic(file, document(title, join(body, h("footer", _FOOTER)), live=False))
    except OSError as error:
        raise InputError(f"--html {file}: cannot be written ({error.strerror}); give another name") from error

"""From an address to its view, and the document around it."""

import base64
import hashlib
from collections.abc import Callable
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.viewer import campaigns, comparisons, evaluations, folders, lists, runs, transcripts
from shellcamp.viewer.markup import Html, Node, h, join, notice, quiet
from shellcamp.viewer.pages import Page, Request, explain
from shellcamp.viewer.site import NotFound, Site

_STYLE, _SCRIPT = (Path(__file__).with_name(name).read_text("utf-8") for name in ("style.css", "live.js"))


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


FILE_POLICY = f"default-src 'none'; style-src {_allowed(_STYLE)}; img-src data:; base-uri 'none'"
POLICY = (
    f"{FILE_POLICY}; script-src {_allowed(_SCRIPT)}; connect-src 'self'; form-action 'self'; "
    "frame-ancestors 'none'"
)


def _folder(request: Request) -> Page:
    kind = request.site.kind(request.folder)
    if kind in ("audit", "audits"):
        from shellcamp.viewer import audits  # It brings the sandboxes with it, which would slow every start.

        return audits.audit(request) if kind == "audit" else audits.audits(request)
    views = {"campaign": campaigns.campaign, "run": runs.run, "stage": runs.stage, "folder": folders.listing}
    return views.get(kind, evaluations.evaluation)(request)


VIEWS: dict[str, Callable[[Request], Page]] = {
    "": _folder,
    "rollouts": lists.rollouts,
    "rollout": transcripts.rollout,
    "group": lists.group,
    "compare": comparisons.compare,
}


def _trail(request: Request) -> Node:
    root = request.site.root
    places = [
        path for path in (*reversed(request.folder.parents), request.folder) if path.is_relative_to(root)
    ]
    return [request.link(path.name or "/", "", path) for path in places]


def render(site: Site, target: str) -> tuple[int, str, Html]:
    """The HTTP status, the title and the content. It never raises."""
    trail: Node = h("a", site.root.name, href="/")
    try:
        request = Request.of(site, target)
        if request.view not in VIEWS:
            raise NotFound("There is no such page.")
        trail = _trail(request)
        status, page = 200, VIEWS[request.view](request)
        body = join(page.body)
    except Exception as error:
        status = 404 if isinstance(error, NotFound) else 400 if type(error) is InputError else 500
        page = Page("Not found" if status == 404 else "This cannot be shown", None)
        body = notice(explain(error), tone="bad")
    live = page.live and site.live
    top = h(
        "header.top", h("b", "shellcamp"), h("nav.trail", trail), h("span.live", "live") if live else None
    )
    heading = h("h1", page.title, page.kind and quiet(page.kind))
    return status, page.title, join(top, h("main", heading, body, data_live="" if live else None))


def document(title: str, content: Html, *, live: bool) -> str:
    """A live one gets its policy in a header. A file carries its own, and has no script."""
    head = (
        h("meta", charset="utf-8"),
        None if live else h("meta", http_equiv="Content-Security-Policy", content=FILE_POLICY),
        h("meta", name="viewport", content="width=device-width, initial-scale=1"),
        h("title", f"{title} - shellcamp"),
        h("link", rel="icon", href="data:,"),
        h("style", Html(_STYLE)),
        h("script", Html(_SCRIPT), type="module") if live else None,
    )
    return "<!doctype html>" + h("html", h("head", head), h("body", content), lang="en")

"""Lead from an address to its view, and put the header and the HTML document around the view's page.

A view is a function that takes a `PageRequest` and returns a `Page`. `VIEWS` lists them by their path.
"""

import base64
import hashlib
from collections.abc import Callable
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.viewer import campaigns, comparisons, evaluations, folders, lists, runs, transcripts
from shellcamp.viewer.markup import Html, Node, h, join, quiet
from shellcamp.viewer.pages import Page, PageRequest, error_notice
from shellcamp.viewer.site import NotFound, Site

_STYLE = Path(__file__).with_name("style.css").read_text("utf-8")
_SCRIPT = Path(__file__).with_name("live.js").read_text("utf-8")


def _policy_hash(source: str) -> str:
    """Return the term by which a Content-Security-Policy allows exactly this inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


FILE_POLICY = f"default-src 'none'; style-src {_policy_hash(_STYLE)}; img-src data:; base-uri 'none'"
"""The Content-Security-Policy of a report in one file, which may run no script and load nothing."""
POLICY = (
    f"{FILE_POLICY}; script-src {_policy_hash(_SCRIPT)}; connect-src 'self'; form-action 'self'; "
    "frame-ancestors 'none'"
)
"""The Content-Security-Policy of a served page, which may also refresh itself and submit its filter."""


def _folder_page(request: PageRequest) -> Page:
    """Show a folder with the page that suits what it holds, such as a run or an evaluation."""
    kind = request.site.kind(request.folder)
    if kind in ("audit", "audits"):
        from shellcamp.viewer import audits  # It imports the sandboxes, which would slow every start.

        return audits.audit_page(request) if kind == "audit" else audits.audit_list_page(request)
    views = {
        "campaign": campaigns.campaign_page,
        "run": runs.run_page,
        "stage": runs.stage_page,
        "eval": evaluations.evaluation_page,
        "harbor": evaluations.evaluation_page,
        "folder": folders.listing_page,
    }
    return views[kind](request)


VIEWS: dict[str, Callable[[PageRequest], Page]] = {
    "": _folder_page,
    "rollouts": lists.rollouts_page,
    "rollout": transcripts.rollout_page,
    "group": lists.group_page,
    "compare": comparisons.comparison_page,
}
"""The function that makes the page, by the path of its address."""


def render(site: Site, target: str) -> tuple[int, str, Html]:
    """Return the HTTP status, the title and the content for an address. Any error becomes a page too.

    `target` is the address's path and query, such as `/rollouts?at=run/rl`.
    """
    breadcrumbs: Node = h("a", site.root.name, href="/")
    try:
        request = PageRequest.parse(site, target)
        if request.view not in VIEWS:
            raise NotFound("There is no such page.")
        breadcrumbs = _breadcrumbs(request)
        page = VIEWS[request.view](request)
        body = join(page.body)  # The body may hold generators, which can raise only now.
        status = 200
    except Exception as error:
        status = _error_status(error)
        page = Page("Not found" if status == 404 else "This cannot be shown", None)
        body = error_notice(error)
    live = page.live and site.live
    live_light = h("span.live", "live") if live else None
    top = h("header.top", h("b", "shellcamp"), h("nav.trail", breadcrumbs), live_light)
    heading = h("h1", page.title, quiet(page.kind) if page.kind else None)
    return status, page.title, join(top, h("main", heading, body, data_live="" if live else None))


def _breadcrumbs(request: PageRequest) -> Node:
    """Link to each folder from the root down to the page's own."""
    folders_down = (*reversed(request.folder.parents), request.folder)
    inside = [path for path in folders_down if path.is_relative_to(request.site.root)]
    return [request.link(path.name or "/", "", path) for path in inside]


def _error_status(error: Exception) -> int:
    if isinstance(error, NotFound):
        return 404
    # Only InputError itself means a bad request. Its subclasses, such as that for a damaged file, get 500.
    return 400 if type(error) is InputError else 500


def document(title: str, content: Html, *, live: bool) -> str:
    """Wrap content in a whole HTML document.

    A `live` document is served, and gets its security policy in a header. Any other is written to a file,
    so it carries its own policy, and has no script.
    """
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

"""The evidence of `tasks audit`: what was found, and the runs that show it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import Audit, Finding, Review
from shellcamp.factory.probes import Attempt
from shellcamp.store.documents import read_document
from shellcamp.viewer.markup import Node, badge, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, Request, guarded, guarded_row, reward_badge, status_badge
from shellcamp.viewer.reading import Transcript
from shellcamp.viewer.site import AUDIT, Site
from shellcamp.viewer.transcripts import block, conversation

_ORDER = ("needs_repair", "damaged", "blocked", "unproven", "sound")


def _read(site: Site, folder: Path) -> Audit:
    return Audit.model_validate(read_document(site.file(folder / AUDIT))["audit"])


def _outdated(site: Site, folder: Path) -> Node:
    """Only a task with a folder of its own, below the root, can be checked."""
    task = folder.parent.parent / folder.name
    if folder.parent.name != ".audit" or not (task.is_dir() and site.holds(task)):
        return h("p", quiet("The task is not at hand, so it may have changed since."))
    try:
        evidence.check(task)
    except InputError as error:
        return notice(f"This audit no longer holds: {str(error).removeprefix(f'{site.root}/')}")
    return None


def _statuses(site: Site, folder: Path) -> Iterator[tuple[str, Path]]:
    for child in site.children(folder):
        if not (child / AUDIT).exists() and folder.name == ".audit":  # The questions of one file.
            yield from _statuses(site, child)
            continue
        try:
            yield _read(site, child).status, child
        except (InputError, OSError, ValueError, KeyError):
            yield "damaged", child


def audits(request: Request) -> Page:
    site = request.site
    found = sorted(_statuses(site, request.folder), key=lambda each: _ORDER.index(each[0]))
    counts = Counter(status for status, _ in found)
    chosen = request["status"] if request["status"] in counts else "all"
    shown, pager = request.paged([folder for status, folder in found if chosen in ("all", status)])

    def cells(folder: Path) -> Sequence[Node]:
        one = _read(site, folder)
        warnings = [f"warning, {each.kind}: {each.reason}" for each in one.findings if not each.fault]
        reasons = [*(h("div", each) for each in one.reasons), *(h("div", quiet(each)) for each in warnings)]
        return status_badge(one.status), join(reasons, _outdated(site, folder))

    rows = [guarded_row(request.link(folder.name, "", folder), cells, folder) for folder in shown]
    body = (
        tiles({status.replace("_", " ").capitalize(): count for status, count in counts.items()}),
        request.tabs("status", ["all", *counts], chosen, page=None),
        table(("Task", "Status", "Findings"), rows),
        pager,
    )
    return Page(f"Audits of {request.folder.parent.name}", body, live=False)


def _finding(request: Request, finding: Finding) -> Node:
    kind = badge("fault", "bad") if finding.fault else badge("warning", "warn")
    return h(
        "article.card",
        h("header", h("b", finding.kind), kind),
        h("p", finding.reason),
        h("p", quiet("Shown by ", finding.probe.title)),
        block(request, finding.probe.script, "log"),
    )


def _runs(request: Request, files: Sequence[Path]) -> Iterator[Node]:
    """The controls are run many times, so those that ended alike share a line."""
    alike = defaultdict(list)
    for file in files:
        try:
            attempt = Attempt.model_validate(read_document(file))
        except (InputError, OSError, ValueError):
            yield notice(f"{file.name} is damaged", tone="bad")
            continue
        alike[attempt.probe.title, attempt.probe.kind, attempt.reward].append(attempt)
    for (what, kind, reward), runs in alike.items():
        parts = [_attempt(request, run) for run in runs]
        if len(runs) > 1:
            parts = [fold(f"Run {place}", part) for place, part in enumerate(parts, 1)]
        times = f", {len(runs)} times" * (len(runs) > 1)
        yield fold((reward_badge(reward), " ", what, quiet(f" ({kind}){times}")), parts)


def _attempt(request: Request, attempt: Attempt) -> Node:
    texts = {"Script": attempt.probe.script, "Output": attempt.output, "Verifier log": attempt.log}
    texts |= {"Error": attempt.error or "", "Tampering": "\n".join(attempt.tampering)}
    parts = [(h("p", quiet(name)), block(request, text, "log")) for name, text in texts.items() if text]
    return parts or h("p", quiet("It printed nothing."))


def _review(request: Request) -> Node:
    if not request.site.has(file := request.folder / evidence.REVIEW):
        return None
    review = Review.model_validate(read_document(file))
    verdict = h("p", badge(review.verdict), " ", review.explanation, quiet(f" (labelled by {review.model})"))
    return verdict, conversation(request, Transcript(review.rollout))


def audit(request: Request) -> Page:
    site, folder = request.site, request.folder
    one = _read(site, folder)
    files = sorted(filter(site.has, folder.glob("attempts/*.json")))
    facts: dict[str, Node] = {"Status": status_badge(one.status), "Faults": len(one.faults)}
    body = (
        tiles(facts | {"Warnings": len(one.findings) - len(one.faults), "Runs": len(files)}),
        guarded(_outdated, site, folder),
        (notice(reason) for reason in (() if one.faults else one.reasons)),
        (notice(note, tone="") for note in one.notes),
        section("Findings", (_finding(request, finding) for finding in one.findings)),
        section("A model's try", guarded(_review, request)),
        section("Runs", _runs(request, files)),
    )
    return Page(one.task, body, "audit", live=False)

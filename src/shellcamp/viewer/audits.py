"""The pages for the evidence of `tasks audit`: what was found, and the runs that show it.

An audit checks that a task grades fairly. It runs probes, which are scripted attempts such as doing nothing
or running the solution. A finding is a problem that a probe has shown: either a fault, or only a warning. A
fold is a part of a page that opens on a click.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import Audit, Finding, Review
from shellcamp.factory.probes import Attempt
from shellcamp.store.documents import read_document
from shellcamp.viewer.markup import Node, badge, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, PageRequest, guarded, guarded_row, reward_badge, status_badge
from shellcamp.viewer.reading import Transcript
from shellcamp.viewer.site import AUDIT, Site
from shellcamp.viewer.transcripts import conversation, text_block

_WORST_FIRST = ("needs_repair", "damaged", "blocked", "unproven", "sound")


def _read_audit(site: Site, folder: Path) -> Audit:
    return Audit.model_validate(read_document(site.file(folder / AUDIT))["audit"])


def _outdated_notice(site: Site, folder: Path) -> Node:
    """Warn if the task has changed since its audit.

    That can be checked only if the task's own folder lies within the folder that is viewed.
    """
    task = folder.parent.parent / folder.name
    if folder.parent.name != ".audit" or not (task.is_dir() and site.contains(task)):
        return h("p", quiet("The task is not at hand, so it may have changed since."))
    try:
        evidence.check(task)
    except InputError as error:
        return notice(f"This audit no longer holds: {str(error).removeprefix(f'{site.root}/')}")
    return None


def _statuses(site: Site, folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the status and the folder of each audit in a folder."""
    for child in site.children(folder):
        # The audits of a question file lie one level deeper, in a folder for that file.
        if not (child / AUDIT).exists() and folder.name == ".audit":
            yield from _statuses(site, child)
            continue
        try:
            yield _read_audit(site, child).status, child
        except (InputError, OSError, ValueError, KeyError):
            yield "damaged", child


def audit_list_page(request: PageRequest) -> Page:
    """List the audits of a set of tasks, the worst first."""
    site = request.site
    found = sorted(_statuses(site, request.folder), key=lambda pair: _WORST_FIRST.index(pair[0]))
    counts = Counter(status for status, _ in found)
    chosen = request["status"] if request["status"] in counts else "all"
    shown, pager = request.paged([folder for status, folder in found if chosen in ("all", status)])

    def cells(folder: Path) -> Sequence[Node]:
        audit = _read_audit(site, folder)
        lines = [h("div", reason) for reason in audit.reasons]
        for finding in audit.findings:
            if not finding.fault:
                lines.append(h("div", quiet(f"warning, {finding.kind}: {finding.reason}")))
        return status_badge(audit.status), join(lines, _outdated_notice(site, folder))

    rows = [guarded_row(request.link(folder.name, "", folder), cells, folder) for folder in shown]
    body = (
        tiles({status.replace("_", " ").capitalize(): count for status, count in counts.items()}),
        request.tabs("status", ["all", *counts], chosen, page=None),
        table(("Task", "Status", "Findings"), rows),
        pager,
    )
    return Page(f"Audits of {request.folder.parent.name}", body, live=False)


def _finding_card(request: PageRequest, finding: Finding) -> Node:
    kind = badge("fault", "bad") if finding.fault else badge("warning", "warn")
    return h(
        "article.card",
        h("header", h("b", finding.kind), kind),
        h("p", finding.reason),
        h("p", quiet("Shown by ", finding.probe.title)),
        text_block(request, finding.probe.script, "log"),
    )


def _probe_runs(request: PageRequest, files: Sequence[Path]) -> Iterator[Node]:
    """Yield a fold for each probe that was run. Repeats of a probe with the same reward share one fold."""
    alike = defaultdict(list)
    for file in files:
        try:
            attempt = Attempt.model_validate(read_document(file))
        except (InputError, OSError, ValueError):
            yield notice(f"{file.name} is damaged", tone="bad")
            continue
        alike[attempt.probe.title, attempt.probe.kind, attempt.reward].append(attempt)
    for (title, kind, reward), runs in alike.items():
        parts = [_attempt_logs(request, run) for run in runs]
        times = ""
        if len(runs) > 1:
            parts = [fold(f"Run {number}", part) for number, part in enumerate(parts, 1)]
            times = f", {len(runs)} times"
        yield fold((reward_badge(reward), " ", title, quiet(f" ({kind}){times}")), parts)


def _attempt_logs(request: PageRequest, attempt: Attempt) -> Node:
    texts = {
        "Script": attempt.probe.script,
        "Output": attempt.output,
        "Verifier log": attempt.log,
        "Error": attempt.error or "",
        "Tampering": "\n".join(attempt.tampering),
    }
    parts = [(h("p", quiet(name)), text_block(request, text, "log")) for name, text in texts.items() if text]
    return parts or h("p", quiet("It printed nothing."))


def _review(request: PageRequest) -> Node:
    """Show a model's attempt at the task and the verdict on that attempt, if the audit has one."""
    file = request.folder / evidence.REVIEW
    if not request.site.has_file(file):
        return None
    review = Review.model_validate(read_document(file))
    verdict = h("p", badge(review.verdict), " ", review.explanation, quiet(f" (labelled by {review.model})"))
    return verdict, conversation(request, Transcript(review.rollout))


def audit_page(request: PageRequest) -> Page:
    """Show one task's audit, with its findings and every run that it made."""
    site, folder = request.site, request.folder
    audit = _read_audit(site, folder)
    files = sorted(file for file in folder.glob("attempts/*.json") if site.has_file(file))
    facts: dict[str, Node] = {
        "Status": status_badge(audit.status),
        "Faults": len(audit.faults),
        "Warnings": len(audit.findings) - len(audit.faults),
        "Runs": len(files),
    }
    # Where there are faults, the findings give the reasons.
    reasons = [] if audit.faults else [notice(reason) for reason in audit.reasons]
    body = (
        tiles(facts),
        guarded(_outdated_notice, site, folder),
        reasons,
        (notice(note, tone="") for note in audit.notes),
        section("Findings", (_finding_card(request, finding) for finding in audit.findings)),
        section("A model's try", guarded(_review, request)),
        section("Runs", _probe_runs(request, files)),
    )
    return Page(audit.task, body, "audit", live=False)

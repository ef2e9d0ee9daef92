"""The runs, campaigns, evaluations, Harbor jobs and audits below a folder."""

from collections.abc import Sequence
from pathlib import Path

from shellcamp.evals.report import label_for
from shellcamp.viewer.campaigns import read_memory
from shellcamp.viewer.markup import Node, join, notice, quiet, section, table
from shellcamp.viewer.pages import SCORE_HEADERS, Page, Request, guarded_row, label_badge, result_cells
from shellcamp.viewer.runs import evaluations_in
from shellcamp.viewer.site import MAX_DEPTH

_BLANK = (None,) * len(SCORE_HEADERS)


def _evaluation(request: Request, folder: Path) -> Sequence[Node]:
    results = request.site.results(folder)
    if results.jobs:
        return quiet(len(results.jobs), " agents"), *_BLANK, None
    left = quiet(results.unfinished, " still to run") if results.unfinished else None
    label = label_badge(label_for(results.label_reasons))
    return label, *result_cells(results), left


def _run(request: Request, folder: Path) -> Sequence[Node]:
    request.site.manifest(folder)
    if not (stages := evaluations_in(request.site, folder / "eval")):
        return None, None, *_BLANK, quiet("not evaluated yet")
    return stages[-1].name, *_evaluation(request, stages[-1])


def _campaign(request: Request, folder: Path) -> Sequence[Node]:
    standing = read_memory(Request(request.site, "", {"at": request.site.address(folder)})).standing()
    claim = join(standing.label and label_badge(standing.label), " ", quiet(standing.claim))
    return standing.goal, sum(1 for trial in standing.trials if trial.number), claim


def _nothing(request: Request, folder: Path) -> Sequence[Node]:
    return ()


_SECTIONS = (
    ("campaign", "Campaigns", ("Campaign", "Goal", "#Trials", "Shown so far"), _campaign),
    ("run", "Runs", ("Run", "Stage", "Label", *SCORE_HEADERS, ""), _run),
    ("eval", "Evaluations", ("Evaluation", "Label", *SCORE_HEADERS, ""), _evaluation),
    ("harbor", "Harbor jobs", ("Job", "Label", *SCORE_HEADERS, ""), _evaluation),
    ("stage", "Training stages", ("Stage",), _nothing),
    ("audits", "Audits", ("Evidence",), _nothing),
    ("audit", "Single audits", ("Evidence",), _nothing),
)


def listing(request: Request) -> Page:
    folder, parts = request.folder, []
    found = request.site.found(folder)
    for wanted, title, headers, cells in _SECTIONS:
        paths, pager = request.paged([path for path, kind in found if kind == wanted], wanted, 25)
        links = {path: request.link(str(path.relative_to(folder)), "", path) for path in paths}
        rows = [guarded_row(link, cells, request, path) for path, link in links.items()]
        parts.append(section(title, table(headers, rows), pager))
    empty = f"No run, campaign, Harbor job or audit lies within {MAX_DEPTH} levels of this folder yet."
    return Page(folder.name, join(parts) or notice(empty, tone=""))

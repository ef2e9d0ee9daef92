"""The page of a plain folder, which lists the runs, campaigns, evaluations and audits below it.

A campaign is a series of training trials, and an audit is a check that tasks grade fairly. The jobs of
Harbor, another framework for evaluating agents, are listed too. Each `_cells` function makes the cells of a
table's row that follow the folder's name.
"""

from collections.abc import Sequence
from pathlib import Path

from shellcamp.evals.report import label_for
from shellcamp.viewer.campaigns import read_memory
from shellcamp.viewer.markup import Node, join, notice, quiet, section, table
from shellcamp.viewer.pages import (
    SCORE_HEADERS,
    Page,
    PageRequest,
    guarded_row,
    label_badge,
    result_cells,
    unfinished_note,
)
from shellcamp.viewer.runs import evaluations_in
from shellcamp.viewer.site import MAX_DEPTH

_NO_SCORE = (None,) * len(SCORE_HEADERS)
_ROWS_PER_SECTION = 25


def _evaluation_cells(request: PageRequest, folder: Path) -> Sequence[Node]:
    results = request.site.results(folder)
    if results.jobs:
        return quiet(len(results.jobs), " agents"), *_NO_SCORE, None
    label = label_badge(label_for(results.label_reasons))
    return label, *result_cells(results), unfinished_note(results)


def _run_cells(request: PageRequest, folder: Path) -> Sequence[Node]:
    """Show the score of a run's last evaluated stage."""
    request.site.manifest(folder)  # This raises an error if the manifest is damaged, and the row shows it.
    stages = evaluations_in(request.site, folder / "eval")
    if not stages:
        return None, None, *_NO_SCORE, quiet("not evaluated yet")
    return stages[-1].name, *_evaluation_cells(request, stages[-1])


def _campaign_cells(request: PageRequest, folder: Path) -> Sequence[Node]:
    standing = read_memory(request.site, folder).standing()
    claim = join(label_badge(standing.label) if standing.label else None, " ", quiet(standing.claim))
    return standing.goal, sum(1 for trial in standing.trials if trial.number), claim


def _no_cells(request: PageRequest, folder: Path) -> Sequence[Node]:
    return ()


_SECTIONS = (
    ("campaign", "Campaigns", ("Campaign", "Goal", "#Trials", "Shown so far"), _campaign_cells),
    ("run", "Runs", ("Run", "Stage", "Label", *SCORE_HEADERS, ""), _run_cells),
    ("eval", "Evaluations", ("Evaluation", "Label", *SCORE_HEADERS, ""), _evaluation_cells),
    ("harbor", "Harbor jobs", ("Job", "Label", *SCORE_HEADERS, ""), _evaluation_cells),
    ("stage", "Training stages", ("Stage",), _no_cells),
    ("audits", "Audits", ("Evidence",), _no_cells),
    ("audit", "Single audits", ("Evidence",), _no_cells),
)
"""Each section's kind of folder, title and headers, and the function that makes a row's further cells."""


def listing_page(request: PageRequest) -> Page:
    """List all that has a page below a folder, with a section for each kind."""
    folder = request.folder
    parts = []
    found = request.site.discover(folder)
    for wanted, title, headers, cells in _SECTIONS:
        of_kind = [path for path, kind in found if kind == wanted]
        paths, pager = request.within(title).paged(of_kind, key=wanted, size=_ROWS_PER_SECTION)
        links = {path: request.link(str(path.relative_to(folder)), "", path) for path in paths}
        rows = [guarded_row(link, cells, request, path) for path, link in links.items()]
        parts.append(section(title, table(headers, rows), pager))
    empty = f"No run, campaign, Harbor job or audit lies within {MAX_DEPTH} levels of this folder yet."
    return Page(folder.name, join(parts) or notice(empty, tone=""))

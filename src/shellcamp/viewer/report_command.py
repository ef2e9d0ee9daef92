"""`shellcamp report`: read a folder's scores, and add the pages, failures or costs that are asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.evals.comparison import RunTable, find_runs, run_table
from shellcamp.evals.failures import FailureGroup, count_loops, failures_in
from shellcamp.evals.paper_rule import PaperScore, paper_score
from shellcamp.evals.report import Report, report_on
from shellcamp.evals.results import (
    Results,
    evaluated_stages,
    is_training_stage,
    read_results,
    training_results,
)
from shellcamp.evals.tokens import Prices, cost_of, require_priced_models
from shellcamp.runs.outcome import Outcome, read_outcome
from shellcamp.store.runs import MANIFEST, read_manifest


@dataclass
class FolderReport:
    """All that `report` says about a folder. A part that does not apply or was not asked for is None."""

    report: Report | None = None
    """The report on a folder that has a single score."""
    runs: RunTable | None = None
    """The table for a folder of runs."""
    html: Path | None = None
    """The file of pages, for a folder without a single score."""
    paper_rule: PaperScore | None = None
    cost: float | None = None
    failures: tuple[FailureGroup, ...] | None = None
    loops: int | None = None
    """How many rollouts repeated a command, whatever their outcome."""

    def as_json(self) -> dict[str, object]:
        """Return the keys of the report or of the table, followed by the other parts that there are."""
        parts = {name: part for name, part in vars(self).items() if part is not None}
        main = self.report or self.runs
        others = {name: part for name, part in parts.items() if part is not main}
        return (main.model_dump() if main else {}) | others


def report_folder(
    folder: Path,
    *,
    html: Path | None,
    paper_rule: bool,
    failures: bool,
    prices: Prices,
    tell: Callable[[str], None],
) -> FolderReport:
    """Report on an evaluation, a run, a stage of training, a folder of runs, or the jobs of Harbor.

    `html` is a file to write the pages into, and `tell` is then called with a line that says so. With `html`,
    any folder that `view` shows will do. `paper_rule` adds the score by the rule of InterCode-ALFA's paper,
    `failures` the causes of failure, and `prices` the cost.
    """
    found = FolderReport()
    try:
        read = _add_scores(found, folder.expanduser(), prices)
    except InputError:
        if not html or failures or prices or _should_have_scores(folder):
            raise
        read = []
    if paper_rule:
        if not found.report:
            raise InputError(f"{folder}: has no single score for --paper-rule; give one evaluation's folder")
        found.paper_rule = paper_score(found.report.path)
    if failures:
        found.failures = failures_in(read)
        found.loops = count_loops(read, found.failures)
    if html:
        from shellcamp.viewer.single_file import write_report  # The pages are slow to import.

        write_report(folder, html)
        tell(f"The report is in {html}")
        found.html = None if found.report else html
    return found


def _add_scores(found: FolderReport, folder: Path, prices: Prices) -> list[Results]:
    """Give `found` a folder's report or its table of runs, and return the results behind that."""
    if is_training_stage(folder):
        results = training_results(folder)
    elif runs := find_runs(folder):
        found.runs, read = run_table(folder, runs, prices)
        return read
    else:
        results = read_results(folder)
    require_priced_models(prices, [results])
    found.report = report_on(results)
    found.cost = cost_of(results, prices)
    return [results]


def outcome_if_run(folder: Path) -> Outcome | None:
    """Return each stage's scores and its comparison with the stage before, if `run` wrote the folder."""
    return read_outcome(folder) if _written_by(folder, "run") else None


def _should_have_scores(folder: Path) -> bool:
    return bool(evaluated_stages(folder / "eval")) or _written_by(folder, "eval")


def _written_by(folder: Path, command: str) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder).kind == command

"""`shellcamp report`: read a folder's scores, and write its pages into one HTML file if that is asked for."""

from collections.abc import Callable
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record
from shellcamp.evals.paper_rule import PaperScore, paper_score
from shellcamp.evals.report import Report, report
from shellcamp.evals.results import evaluated_stages
from shellcamp.runs.outcome import Outcome, read_outcome
from shellcamp.store.runs import MANIFEST, read_manifest


class ReportWithPaperRule(Report):
    """A report on the shell benchmark InterCode-ALFA, with a second score by the rule of its own paper."""

    paper_rule: PaperScore


class PagesOnly(Record):
    """The result for a folder that has pages but no single score, such as a campaign or several runs."""

    html: Path


def report_folder(
    folder: Path, *, html: Path | None, paper_rule: bool, tell: Callable[[str], None]
) -> Report | PagesOnly:
    """Report on an evaluation, a run, or the jobs of the evaluation framework Harbor.

    `html` is a file to write the pages into, and `tell` is then called with a line that says so. With `html`,
    any folder that `view` shows will do, and one without a single score gives `PagesOnly`. `paper_rule` adds
    the score by the rule of InterCode-ALFA's paper.
    """
    result: Report | PagesOnly
    try:
        result = report(folder)
    except InputError:
        if not html or _should_have_scores(folder):
            raise
        result = PagesOnly(html=html)
    if html:
        from shellcamp.viewer.single_file import write_report  # The pages are slow to import.

        write_report(folder, html)
        tell(f"The report is in {html}")
    if paper_rule and isinstance(result, Report):
        return ReportWithPaperRule(**dict(result), paper_rule=paper_score(result.path))
    return result


def outcome_if_run(folder: Path) -> Outcome | None:
    """Return each stage's scores and its comparison with the stage before, if `run` wrote the folder."""
    return read_outcome(folder) if _written_by(folder, "run") else None


def _should_have_scores(folder: Path) -> bool:
    return bool(evaluated_stages(folder / "eval")) or _written_by(folder, "eval")


def _written_by(folder: Path, command: str) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder).kind == command

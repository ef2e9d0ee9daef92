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
    """A report on InterCode-ALFA, with the score that the rule of its paper gives."""

    paper_rule: PaperScore


class PagesOnly(Record):
    """The result for a folder that has pages but no single score, such as a campaign or several runs."""

    html: Path


def report_folder(
    folder: Path, *, html: Path | None, paper_rule: bool, tell: Callable[[str], None]
) -> Report | PagesOnly:
    """Report on an evaluation, a run or Harbor's jobs. With `html`, any folder that `view` shows will do."""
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
    """Return the scores and gates of every stage if `run` wrote the folder, and None for any other folder."""
    return read_outcome(folder) if _written_by(folder, "run") else None


def _should_have_scores(folder: Path) -> bool:
    return bool(evaluated_stages(folder / "eval")) or _written_by(folder, "eval")


def _written_by(folder: Path, command: str) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder).kind == command

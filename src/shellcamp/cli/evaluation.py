"""The commands that score an agent and show the scores: `eval`, `report`, `compare` and `view`."""

import gc
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import (
    EvaluationOptions,
    Json,
    ResultsFolder,
    TaskSetOptions,
    TaskSource,
    TokenBudget,
)
from shellcamp.cli.printing import note, print_json, print_result, say
from shellcamp.cli.progress import show_progress
from shellcamp.cli.scores import print_outcome, print_paper_score, print_report, print_verdict

if TYPE_CHECKING:
    from shellcamp.evals.report import Report
    from shellcamp.viewer.report_command import PagesOnly

_RESULTS_HELP = "A folder that eval, run or Harbor wrote."


def evaluate(
    tasks: TaskSource,
    *,
    evaluation: EvaluationOptions,
    budget: TokenBudget = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Only the families of tasks.held_out_share.")
    ] = False,
    out: ResultsFolder = None,
    options: TaskSetOptions,
    as_json: Json = False,
) -> None:
    """Run an agent on tasks and report its score. It resumes."""
    from shellcamp.evals import command

    recipe = evaluation.load(options.recipe, options.overrides(held_out=held_out), out, tasks)
    with show_progress() as progress:
        result = command.evaluate(tasks, recipe, out, held_out=held_out, budget=budget, progress=progress)
    print_result(result, print_report, as_json)
    command.require_finished(result, budget)


def report(
    run: Annotated[Path, Argument(metavar="RUN", help=_RESULTS_HELP)],
    *,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the pages of `view` into this one file.")
    ] = None,
    paper_rule: Annotated[
        bool, Option("--paper-rule", help="For InterCode-ALFA: also score by its paper's lax rule.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Report on an evaluation, a run's last stage, or Harbor jobs."""
    from shellcamp.viewer.report_command import report_folder

    result = report_folder(run, html=html, paper_rule=paper_rule, tell=note)
    print_result(result, partial(_print_full_report, run), as_json)


def _print_full_report(folder: Path, result: "Report | PagesOnly") -> None:
    from shellcamp.viewer.report_command import PagesOnly, ReportWithPaperRule, outcome_if_run

    if isinstance(result, PagesOnly):
        return
    print_report(result, full=True)
    if isinstance(result, ReportWithPaperRule):
        print_paper_score(result.paper_rule)
    if outcome := outcome_if_run(folder):
        say("")
        print_outcome(outcome)


def compare(
    before: Annotated[Path, Argument(metavar="BEFORE", help=_RESULTS_HELP)],
    after: Annotated[Path, Argument(metavar="AFTER", help=_RESULTS_HELP)],
    *,
    as_json: Json = False,
) -> None:
    """Gate AFTER against BEFORE, paired by task."""
    from shellcamp.evals import gate

    print_result(gate.compare(before, after), print_verdict, as_json)


def view(
    runs: Annotated[
        Path,
        Argument(metavar="RUNS", help="A run, campaign, evaluation or Harbor job, or any folder above some."),
    ] = Path("runs"),
    *,
    port: Annotated[
        int | None,
        Option(
            "--port", metavar="PORT", min=0, max=65535, help="0: any free one. Default: 8765, if it is free."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Browse runs, campaigns and audits on a local web page."""
    # The viewer's rows form no cycles, and collecting garbage at the usual rate takes a third of its time.
    gc.set_threshold(200_000)
    from shellcamp.viewer.server import Viewer

    with Viewer(runs, port) as viewer, suppress(KeyboardInterrupt):
        note(f"Showing {runs} at {viewer.url} until Ctrl-C.")
        if as_json:
            print_json(viewer.address)
        viewer.serve_forever()

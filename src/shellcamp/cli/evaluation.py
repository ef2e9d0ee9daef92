"""The commands that score an agent and show the scores: `eval`, `report`, `compare`, `regrade` and `view`."""

import gc
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import (
    EvaluationOptions,
    Json,
    ResultsFolder,
    SandboxOptions,
    Sets,
    TaskChoice,
    TaskSetOptions,
    TaskSource,
    TokenBudget,
    parse_sets,
)
from shellcamp.cli.printing import note, print_json, print_result, say
from shellcamp.cli.progress import show_progress
from shellcamp.cli.scores import (
    print_comparison,
    print_failures,
    print_outcome,
    print_paper_score,
    print_regraded,
    print_report,
    print_runs,
)

if TYPE_CHECKING:
    from shellcamp.viewer.report_command import FolderReport

_RESULTS_HELP = "A folder that eval, run or Harbor wrote."
_Prices = Annotated[
    list[str] | None,
    Option(
        "--price",
        metavar="[MODEL=]IN,OUT",
        help="The price of a million tokens of prompts and of replies, to show the cost. Repeatable.",
    ),
]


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
    failures: Annotated[bool, Option("--failures", help="Also group the failed rollouts by cause.")] = False,
    prices: _Prices = None,
    as_json: Json = False,
) -> None:
    """Report on evaluations, runs or Harbor jobs."""
    from shellcamp.evals.tokens import read_prices
    from shellcamp.viewer.report_command import report_folder

    result = report_folder(
        run, html=html, paper_rule=paper_rule, failures=failures, prices=read_prices(prices or ()), tell=note
    )
    if as_json:
        print_json(result.as_json())
    else:
        _print_full_report(run, result)


def _print_full_report(folder: Path, result: "FolderReport") -> None:
    from shellcamp.viewer.report_command import outcome_if_run

    if result.runs:
        print_runs(result.runs)
    if result.report:
        print_report(result.report, full=True, cost=result.cost)
        if result.paper_rule:
            print_paper_score(result.paper_rule)
        if outcome := outcome_if_run(folder):
            say("")
            print_outcome(outcome)
    if result.failures is not None:
        say("")
        print_failures(result.failures, result.loops)


def compare(
    before: Annotated[Path, Argument(metavar="BEFORE", help=_RESULTS_HELP)],
    after: Annotated[Path, Argument(metavar="AFTER", help=_RESULTS_HELP)],
    more: Annotated[
        list[Path] | None, Argument(metavar="[MORE]...", help="Further folders, each gated against BEFORE.")
    ] = None,
    *,
    prices: _Prices = None,
    as_json: Json = False,
) -> None:
    """Gate AFTER against BEFORE, paired by task."""
    from shellcamp.evals.comparison import compare_folders
    from shellcamp.evals.tokens import read_prices

    result = compare_folders([before, after, *(more or ())], read_prices(prices or ()))
    print_result(result, print_comparison, as_json)


def regrade(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that eval or run wrote.")],
    *,
    out: Annotated[Path, Option("--out", metavar="DIR", help="The folder for the new results.")],
    tasks: Annotated[
        str | None, Option("--tasks", metavar="TASKS", help="Where the tasks are now, if they have moved.")
    ] = None,
    choice: TaskChoice,
    sandbox: SandboxOptions,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Replay stored rollouts, and grade them again."""
    from shellcamp.evals import command
    from shellcamp.evals.regrade import regrade_folder

    with show_progress() as progress:
        result = regrade_folder(
            run, out, tasks, parse_sets(sets) | sandbox.overrides(), progress, choice.load()
        )
    print_result(result, print_regraded, as_json)
    command.require_finished(result)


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

"""`shellcamp report`, `compare` and `export`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from shellcamp.cli import printing
from shellcamp.cli.options import Json
from shellcamp.core.errors import InputError

_RESULTS = "A folder that eval, run or Harbor wrote."
Run = Annotated[Path, typer.Argument(metavar="RUN", help=_RESULTS)]
Before = Annotated[Path, typer.Argument(metavar="BEFORE", help=_RESULTS)]
After = Annotated[Path, typer.Argument(metavar="AFTER", help=_RESULTS)]
_ROWS = {"sft": "conversations", "dpo": "pairs", "atropos": "groups"}


def report(
    run: Run,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the pages of `view` into this one file.")
    ] = None,
    paper_rule: Annotated[
        bool, typer.Option("--paper-rule", help="For InterCode-ALFA: also score by its paper's lax rule.")
    ] = False,
    json: Json = False,
) -> None:
    """Report on an evaluation, a run's last stage, or Harbor jobs."""
    from shellcamp.evals import report as reports
    from shellcamp.evals.paper_rule import paper_score
    from shellcamp.evals.results import evaluated_stages
    from shellcamp.runs.outcome import read_outcome
    from shellcamp.store.runs import MANIFEST, read_manifest

    try:
        result = reports.report(run)
    except InputError:
        if not html or evaluated_stages(run / "eval"):
            raise
        if (run / MANIFEST).exists() and read_manifest(run).kind == "eval":
            raise
        result = None  # A campaign, audits, several runs or a new one have pages, but no one score.
    if html:
        from shellcamp.viewer.single_file import write_report

        write_report(run, html)
        printing.note(f"The report is in {html}")
    paper = paper_score(result.path) if result and paper_rule else None
    if json and result and paper:
        printing.print_json(result.model_dump(mode="json") | {"paper_rule": paper.model_dump()})
    elif json:
        printing.print_json(result or {"html": html})
    if json or not result:
        return
    printing.print_report(result, full=True)
    if paper:
        printing.print_paper_score(paper)
    if (run / MANIFEST).exists() and read_manifest(run).kind == "run":
        printing.say("")
        printing.print_outcome(read_outcome(run))


def compare(before: Before, after: After, json: Json = False) -> None:
    """Gate AFTER against BEFORE, paired by task."""
    from shellcamp.evals import gate

    (printing.print_json if json else printing.print_verdict)(gate.compare(before, after))


def export(
    run: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A folder that eval or run wrote, or a run's sft, distill or rl."),
    ],
    format: Annotated[str, typer.Option(metavar="NAME", help="sft, dpo, atropos, model or atif.")],
    out: Annotated[
        str,
        typer.Option(
            metavar="PATH",
            help="sft, dpo: a .jsonl or .parquet file. atropos: a .jsonl file, or a trajectory API's URL. "
            "model, atif: a folder.",
        ),
    ],
    per_task: Annotated[
        int | None,
        typer.Option(metavar="N", help="sft, dpo: only the best N attempts or pairs of each task."),
    ] = None,
    min_reward: Annotated[
        float | None,
        typer.Option(metavar="X", help="sft: the least reward (default 1). dpo: that of a chosen attempt."),
    ] = None,
    margin: Annotated[
        float | None,
        typer.Option(metavar="X", help="dpo: the least gap between a pair's rewards (default: any)."),
    ] = None,
    group_size: Annotated[
        int | None,
        typer.Option(metavar="N", help="atropos: cut or split every group to this many sequences."),
    ] = None,
    keep_flat: Annotated[
        bool, typer.Option("--keep-flat", help="atropos: keep groups whose scores are all the same.")
    ] = False,
    json: Json = False,
) -> None:
    """Write training data, trajectories or weights for other tools."""
    from shellcamp.export import export as exports
    from shellcamp.export.model import ModelExport
    from shellcamp.export.source import DataExport

    for number in (signal.SIGTERM, signal.SIGHUP):  # As after Ctrl-C, the draft is then removed.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    options = {"per_task": per_task, "min_reward": min_reward, "margin": margin, "group_size": group_size}
    result = exports.export(run, format, out, **options, keep_flat=keep_flat or None)
    if json:
        printing.print_json(result)
    elif isinstance(result, DataExport):
        printing.say(
            f"{result.rows} {_ROWS[result.format]} are in {result.path}, from {result.exported} of the "
            f"{result.rollouts} rollouts of {result.source} ({result.errors} were errors)"
        )
    elif isinstance(result, ModelExport):
        printing.say(f"the weights of {result.source}, their tokenizer and a card are in {result.path}")
    else:
        printing.say(f"{result.trajectories} trajectories of {result.source} are in {result.path}")

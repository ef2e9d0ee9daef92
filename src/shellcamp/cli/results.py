"""`shellcamp report`, `compare` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from shellcamp.cli import printing
from shellcamp.cli.options import Json
from shellcamp.evals import export as exports
from shellcamp.evals import gate
from shellcamp.evals import report as reports
from shellcamp.pipeline.outcome import read_outcome
from shellcamp.store.runs import MANIFEST, read_manifest

Results = Annotated[Path, typer.Argument(help="A folder that eval, run or Harbor wrote.")]


def report(run: Results, json: Json = False) -> None:
    """Report on an evaluation, a run's last stage, or Harbor jobs."""
    result = reports.report(run)
    if json:
        printing.print_json(result)
        return
    printing.print_report(result, full=True)
    if (run / MANIFEST).exists() and read_manifest(run).kind == "run":
        printing.say("")
        printing.print_outcome(read_outcome(run))


def compare(before: Results, after: Results, json: Json = False) -> None:
    """Gate AFTER against BEFORE, paired by task."""
    (printing.print_json if json else printing.print_verdict)(gate.compare(before, after))


def export(
    run: Annotated[
        Path, typer.Argument(help="A folder that eval or run wrote, or a run's sft, distill or rl.")
    ],
    format: Annotated[str, typer.Option(help="atif.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    json: Json = False,
) -> None:
    """Write each rollout as a trajectory for other tools."""
    result = exports.export(run, format, out)
    if json:
        printing.print_json(result)
    else:
        printing.say(f"{result.trajectories} trajectories of {result.source} are in {result.path}")

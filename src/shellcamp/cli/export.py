"""`shellcamp export`, which writes training data, trajectories or weights for other tools."""

import signal
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import Json
from shellcamp.cli.printing import print_result, say

if TYPE_CHECKING:
    from shellcamp.export.model import ModelExport
    from shellcamp.export.source import DataExport
    from shellcamp.export.trajectories import TrajectoryExport

_ROW_NAMES = {"sft": "conversations", "dpo": "pairs", "atropos": "groups"}


@dataclass(kw_only=True)
class FormatOptions:
    """The options that only some formats take."""

    per_task: Annotated[
        int | None, Option(metavar="N", help="sft, dpo: only the best N attempts or pairs of each task.")
    ] = None
    min_reward: Annotated[
        float | None,
        Option(metavar="X", help="sft: the least reward (default 1). dpo: that of a chosen attempt."),
    ] = None
    margin: Annotated[
        float | None, Option(metavar="X", help="dpo: the least gap between a pair's rewards (default: any).")
    ] = None
    group_size: Annotated[
        int | None, Option(metavar="N", help="atropos: cut or split every group to this many sequences.")
    ] = None
    keep_flat: Annotated[
        bool, Option("--keep-flat", help="atropos: keep groups whose scores are all the same.")
    ] = False
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="model: run the Python code that comes with the model.")
    ] = False

    def by_name(self) -> dict[str, object]:
        """Return each option's value by its name, with None for one that was not given."""
        return {name: None if value is False else value for name, value in asdict(self).items()}


def export(
    run: Annotated[
        Path,
        Argument(metavar="RUN", help="A folder that eval or run wrote, or a run's sft, distill or rl."),
    ],
    *,
    format: Annotated[str, Option(metavar="NAME", help="sft, dpo, atropos, model or atif.")],
    out: Annotated[
        str,
        Option(
            metavar="PATH",
            help="sft, dpo: a .jsonl or .parquet file. atropos: a .jsonl file, or a trajectory API's URL. "
            "model, atif: a folder.",
        ),
    ],
    options: FormatOptions,
    as_json: Json = False,
) -> None:
    """Write training data, trajectories or weights for other tools."""
    from shellcamp.export import export as command

    end_as_on_ctrl_c()
    print_result(command.export(run, format, out, **options.by_name()), _print_export, as_json)


def end_as_on_ctrl_c() -> None:
    """Let SIGTERM and SIGHUP raise KeyboardInterrupt, so that unfinished work removes its draft."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _print_export(result: "DataExport | ModelExport | TrajectoryExport") -> None:
    from shellcamp.export.model import ModelExport
    from shellcamp.export.source import DataExport

    if isinstance(result, DataExport):
        say(
            f"{result.rows} {_ROW_NAMES[result.format]} are in {result.path}, from {result.exported} of the "
            f"{result.rollouts} rollouts of {result.source} ({result.errors} were errors)"
        )
    elif isinstance(result, ModelExport):
        say(f"the weights of {result.source}, their tokenizer, their prompt and a card are in {result.path}")
    else:
        say(f"{result.trajectories} trajectories of {result.source} are in {result.path}")

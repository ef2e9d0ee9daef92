"""`shellcamp tasks synth`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from shellcamp.cli.model_options import BaseUrl, ModelName, Tokens, model_overrides, uses_model
from shellcamp.cli.options import (
    AllowEnv,
    AtOnce,
    Backend,
    Images,
    Json,
    NewTasks,
    NewTasksOut,
    NoPull,
    RecipeName,
    Sets,
    new_tasks_folder,
    overrides,
    parse_band,
)
from shellcamp.cli.printing import print_json, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError, ShellcampError

if TYPE_CHECKING:
    from shellcamp.factory.synth.command import Synthesis
    from shellcamp.factory.synth.tool_command import ToolSynthesis

app = typer.Typer()


@app.command()
def synth(
    folder: NewTasks = None,
    out: NewTasksOut = None,
    kind: Annotated[
        str, typer.Option(metavar="NAME", help="terminal, or tools for families of tool tasks.")
    ] = "terminal",
    model: ModelName = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    count: Annotated[
        int, typer.Option(metavar="N", help="Tasks, or families, to ask for. Fewer are kept.")
    ] = 10,
    repairs: Annotated[int, typer.Option(metavar="N", min=0, help="Most repairs of one task.")] = 3,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="For the draws. Default: the recipe's, or 0.")
    ] = None,
    axis: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=VALUE,...", help="Draw only these values. Repeatable.")
    ] = None,
    base_image: Annotated[
        str | None,
        typer.Option(
            metavar="IMAGE", help="The image to build on, with python3. Default: python:3.13-bookworm."
        ),
    ] = None,
    no_review: Annotated[
        bool, typer.Option("--no-review", help="Audit without the model's probes and blind rollout.")
    ] = False,
    repeats: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs of the solution in each audit. Default: 5 to 20."),
    ] = None,
    tiers: Annotated[
        int | None, typer.Option(metavar="N", help="Tools: the tiers of a family. Default: 5.")
    ] = None,
    band: Annotated[
        list[str] | None,
        typer.Option(metavar="TIER=LOW-HIGH", help="Tools: a tier's pass rates. Repeatable."),
    ] = None,
    attempts: Annotated[
        int | None,
        typer.Option(
            "--attempts", "-k", metavar="N", min=1, help="Tools: the solver's attempts. Default: 20."
        ),
    ] = None,
    solver: Annotated[
        str | None, typer.Option(metavar="NAME", help="Tools: the model that solves. Default: --model.")
    ] = None,
    solver_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Tools: its server. Default: --base-url.")
    ] = None,
    concurrency: AtOnce = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Have a model write tasks, and repair them until sound. It resumes."""
    from shellcamp.factory.audit.records import AuditSettings
    from shellcamp.factory.synth.axes import choose
    from shellcamp.factory.synth.command import Order, synthesize
    from shellcamp.factory.synth.tool_command import synthesize_tools
    from shellcamp.factory.synth.tool_family import ToolOrder
    from shellcamp.factory.synth.writing import IMAGE
    from shellcamp.runs.recipes import load_recipe

    target = new_tasks_folder("synth", folder, out)
    flags = overrides(sets, image, sandbox, no_pull, allow_env) | model_overrides(model, base_url)
    given = load_recipe(recipe, flags | ({} if seed is None else {"seed": seed}))
    if not uses_model(given, model, base_url, None):
        raise InputError("synth needs a model; give --model NAME and --base-url http://HOST:PORT/v1")
    tiered = {"tiers": tiers, "attempts": attempts, "solver": solver, "solver_url": solver_url}
    tiered = {key: value for key, value in tiered.items() if value is not None}
    terminal = {"axis": axis, "base_image": base_image, "no_review": no_review, "repeats": repeats}
    _refuse_others(kind := kind.strip().lower(), {"terminal": terminal, "tools": tiered | {"band": band}})
    common = {"count": count, "repairs": repairs, "budget": budget}
    result: Synthesis | ToolSynthesis
    with show_progress() as progress:
        if kind == "tools":
            grown = ToolOrder.model_validate(common | tiered | {"bands": _bands(band or [])})
            result = synthesize_tools(target, given, grown, concurrency=concurrency, progress=progress)
        else:
            own = {"axes": choose(axis or ()), "base_image": base_image or IMAGE, "review": not no_review}
            order, settings = Order.model_validate(common | own), AuditSettings(repeats=repeats)
            result = synthesize(target, given, order, settings, concurrency=concurrency, progress=progress)
    (print_json if json else _print)(result)
    if result.stopped:
        raise ShellcampError(result.stopped)


def _refuse_others(kind: str, options: Mapping[str, Mapping[str, object]]) -> None:
    if kind not in options:
        raise InputError(f"--kind {kind}: a model writes {' or '.join(options)} tasks; choose one")
    for other, given in options.items():
        if other != kind and (name := next((name for name in given if given[name]), None)):
            raise InputError(f"--{name.replace('_', '-')} is for --kind {other}; drop it, or give that kind")


def _bands(texts: list[str]) -> list[tuple[float, float]]:
    from shellcamp.factory.synth.methods import BANDS

    bands = list(BANDS)
    for text in texts:
        tier, _, rates = (part.strip() for part in text.partition("="))
        if tier not in map(str, range(len(bands))) or not (band := parse_band(rates)):
            raise InputError(
                f"--band {text!r}: give a tier from 0 to {len(bands) - 1} and two rates, as in 2=0.3-0.7"
            )
        bands[int(tier)] = band
    return bands


def _print(result: Synthesis | ToolSynthesis) -> None:
    from shellcamp.factory.audit.showing import one_line

    for made in (each for each in result.tasks if each.result != "unfinished"):
        say(f"{made.task}: {made.result}" + f" (repairs: {made.repairs})" * bool(made.repairs))
        for line in (*made.reasons, *made.notes):
            say(f"  {one_line(line, 600)}")
    counts = ", ".join(f"{count} {name}" for name, count in result.counts.items())
    say(f"{counts}; {result.tokens} tokens. The tasks that were kept are in {result.path}.")

"""`shellcamp tasks synth`, which has a model write terminal tasks or families of tool tasks."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from shellcamp.cli.options import (
    AuditRepeats,
    Json,
    ModelOptions,
    NewTasksFolder,
    RecipeOptions,
    TasksAtOnce,
)
from shellcamp.cli.printing import format_counts, print_result, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import ShellcampError

if TYPE_CHECKING:
    from shellcamp.factory.synth.terminal import TerminalSynthesis
    from shellcamp.factory.synth.tool_family import ToolSynthesis


def synth(
    *,
    target: NewTasksFolder,
    kind: Annotated[
        str, Option(metavar="NAME", help="terminal, or tools for families of tool tasks.")
    ] = "terminal",
    model: ModelOptions,
    count: Annotated[int, Option(metavar="N", help="Tasks, or families, to ask for. Fewer are kept.")] = 10,
    repairs: Annotated[int, Option(metavar="N", min=0, help="Most repairs of one task.")] = 3,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, help="For the draws. Default: the recipe's, or 0.")
    ] = None,
    axis: Annotated[
        list[str] | None, Option(metavar="AXIS=VALUE,...", help="Draw only these values. Repeatable.")
    ] = None,
    repeats: AuditRepeats = None,
    base_image: Annotated[
        str | None,
        Option(metavar="IMAGE", help="The image to build on, with python3. Default: python:3.13-bookworm."),
    ] = None,
    no_review: Annotated[
        bool, Option("--no-review", help="Audit without the model's probes and blind rollout.")
    ] = False,
    tiers: Annotated[
        int | None, Option(metavar="N", help="Tools: the tiers of a family. Default: 5.")
    ] = None,
    band: Annotated[
        list[str] | None, Option(metavar="TIER=LOW-HIGH", help="Tools: a tier's pass rates. Repeatable.")
    ] = None,
    attempts: Annotated[
        int | None,
        Option("--attempts", "-k", metavar="N", min=1, help="Tools: the solver's attempts. Default: 20."),
    ] = None,
    solver: Annotated[
        str | None, Option(metavar="NAME", help="Tools: the model that solves. Default: --model.")
    ] = None,
    solver_url: Annotated[
        str | None, Option(metavar="URL", help="Tools: its server. Default: --base-url.")
    ] = None,
    concurrency: TasksAtOnce = None,
    options: RecipeOptions,
    as_json: Json = False,
) -> None:
    """Have a model write tasks, and repair them until sound. It resumes."""
    from shellcamp.factory.synth.command import SOLVER_AGENT, TerminalOptions, ToolOptions, synthesize_kind

    with show_progress() as progress:
        result = synthesize_kind(
            kind,
            target.path("synth"),
            options.load(model.overrides() | {"seed": seed} | SOLVER_AGENT),
            TerminalOptions(axis=axis, base_image=base_image, no_review=no_review, repeats=repeats),
            ToolOptions(tiers=tiers, attempts=attempts, solver=solver, solver_url=solver_url, band=band),
            model_named=model.named,
            count=count,
            repairs=repairs,
            budget=model.budget,
            concurrency=concurrency,
            progress=progress,
        )
    print_result(result, _print_synthesis, as_json)
    if result.stopped:
        raise ShellcampError(result.stopped)


def _print_synthesis(result: "TerminalSynthesis | ToolSynthesis") -> None:
    from shellcamp.core.text import one_line

    for task in result.tasks:
        if task.result == "unfinished":
            continue
        repairs = f" (repairs: {task.repairs})" if task.repairs else ""
        say(f"{task.task}: {task.result}{repairs}")
        for line in (*task.reasons, *task.notes):
            say(f"  {one_line(line, 600)}")
    counts = format_counts(result.counts.items())
    say(f"{counts}; {result.tokens} tokens. The tasks that were kept are in {result.path}.")

"""`shellcamp examples`, which runs a folder's scripts and recipes and remembers how they did."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import Json, ModelOptions, SandboxOptions, Sets, parse_sets
from shellcamp.cli.printing import note, print_result, print_table, say
from shellcamp.core.errors import ShellcampError

if TYPE_CHECKING:
    from shellcamp.examples.records import ExamplePatch, Round


def examples(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder of scripts and recipes.")],
    *,
    memory: Annotated[
        Path | None, Option(metavar="FILE", help="Default: one for each DIR, in ~/.local/state.")
    ] = None,
    count: Annotated[int, Option(metavar="N", min=1, help="How many to run.")] = 3,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For each. Default: its own, or 600.")
    ] = None,
    retry: Annotated[bool, Option("--retry", help="Run those that failed again, first.")] = False,
    workload: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="The tasks, model or base_url to run them on. Repeatable."),
    ] = None,
    whole: Annotated[bool, Option("--whole", help="Run recipes whole, without --smoke.")] = False,
    improve: Annotated[
        bool, Option("--improve", help="Have --model propose patches, and try them in a sandbox.")
    ] = False,
    model: ModelOptions,
    sandbox: SandboxOptions,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Run the newest examples, and remember how they did. An edit makes one due again."""
    from shellcamp.examples.commands import RoundSettings, read_workload
    from shellcamp.examples.round import check_and_run, with_absolute_path

    sandbox = replace(sandbox, images=[with_absolute_path(image) for image in sandbox.images or ()])
    flags = [f"--set={text}" for text in sets or ()] + sandbox.flags()
    result = check_and_run(
        folder,
        memory,
        RoundSettings(count, retry, timeout, whole, read_workload(workload or ()), tuple(flags)),
        overrides=parse_sets(sets) | sandbox.overrides(),
        improve=improve,
        model_overrides=model.overrides(),
        budget=model.budget,
        tell=note,
    )
    print_result(result, _print_round, as_json)
    if result.stopped:
        raise ShellcampError(result.stopped)


def _print_round(result: "Round") -> None:
    if result.ran:
        rows = [(run.example, run.outcome.replace("_", " "), f"{run.seconds:.1f}") for run in result.ran]
        print_table(("example", "outcome", "seconds"), rows)
    elif result.examples:
        say("No example is due.")
    else:
        say("Found no scripts (.py, .sh) or recipes (.toml).")
    for skip in result.skipped:
        say(f"Skipped {skip.example}: {skip.reason}")
    if result.failures:
        say("To follow up (an edit, or --retry, runs them again):")
        for run in result.failures:
            say(f"  {run.example}: {run.reason}")
            say(f"    {run.log}")
    if result.patches:
        say("Patches to review:")
        for patch in result.patches:
            _print_patch(patch)
    more = f"{len(result.due)} more due. " if result.due else ""
    say(f"{more}The summary is in {result.summary}")


def _print_patch(patch: "ExamplePatch") -> None:
    reason = f" ({patch.reason})" if patch.reason else ""
    say(f"  {patch.example}: {patch.outcome.replace('_', ' ')}{reason}")
    if patch.summary:
        say(f"    {patch.summary}")
    if patch.diff:
        say(f"    {patch.diff}")

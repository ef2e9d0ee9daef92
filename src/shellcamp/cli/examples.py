"""`shellcamp examples`."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shellcamp.cli.model_options import BaseUrl, ModelName, Tokens, model_overrides, uses_model
from shellcamp.cli.options import AllowEnv, Backend, Images, Json, NoPull, Sets, overrides
from shellcamp.cli.printing import note, print_json, print_table, say
from shellcamp.core.errors import InputError, ShellcampError

if TYPE_CHECKING:
    from shellcamp.examples.records import Round


def examples(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of scripts and recipes.")],
    memory: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: one for each DIR, in ~/.local/state.")
    ] = None,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="How many to run.")] = 3,
    retry: Annotated[bool, typer.Option("--retry", help="Run those that failed again, first.")] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For each. Default: its own, or 600.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="The tasks, model or base_url to run them on. Repeatable."),
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Run recipes whole, without --smoke.")] = False,
    improve: Annotated[
        bool, typer.Option("--improve", help="Have --model propose patches, and try them in a sandbox.")
    ] = False,
    model: ModelName = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Run the newest examples, and remember how they did. An edit makes one due again."""
    from shellcamp.examples.commands import Order, read_workload
    from shellcamp.examples.round import run_examples
    from shellcamp.runs.recipes import load_recipe

    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"--timeout {timeout:g}: give a number of seconds above 0")
    if not improve and (model or base_url or budget):
        raise InputError(
            "--model, --base-url and --budget are for --improve; add that, or point the examples at a model "
            "with --workload model=NAME --workload base_url=URL"
        )
    image = [_anywhere(each) for each in image or ()]
    given = overrides(sets, image, sandbox, no_pull, allow_env)
    try:  # Else a slip here would be remembered as each recipe's failure.
        load_recipe(None, given)
    except InputError as error:
        if " is required" not in str(error):  # The recipe may have the rest of that table.
            raise
    for_sandbox = {key: value for key, value in given.items() if key.startswith("sandbox.")}
    improver = load_recipe(None, for_sandbox | model_overrides(model, base_url))
    if improve and not uses_model(improver, model, base_url, None):
        raise InputError("--improve needs a model; give --model NAME and --base-url http://HOST:PORT/v1")
    passed_on = {"set": sets, "image": image, "allow-env": allow_env, "sandbox": sandbox and [sandbox]}
    flags = [f"--{name}={value}" for name, values in passed_on.items() for value in values or ()]
    flags += ["--no-pull"] * no_pull
    order = Order(count, retry, timeout, whole, read_workload(workload or ()), tuple(flags))
    done = run_examples(
        folder, memory, order, improver=improver if improve else None, tokens=budget, tell=note
    )
    (print_json if json else _print)(done)
    if done.stopped:
        raise ShellcampError(done.stopped)


def _anywhere(image: str) -> str:
    """A recipe starts in another folder."""
    name, _, reference = (part.strip() for part in image.partition("="))
    return (
        f"{name}={os.path.abspath(reference)}" if reference != "host" and os.path.exists(reference) else image
    )


def _print(done: "Round") -> None:
    if done.ran:
        rows = [(run.example, run.outcome.replace("_", " "), f"{run.seconds:.1f}") for run in done.ran]
        print_table(("example", "outcome", "seconds"), rows)
    else:
        say("No example is due." if done.examples else "Found no scripts (.py, .sh) or recipes (.toml).")
    for skip in done.skipped:
        say(f"Skipped {skip.example}: {skip.reason}")
    if done.failures:
        say("To follow up (an edit, or --retry, runs them again):")
    for run in done.failures:
        say(f"  {run.example}: {run.reason}")
        say(f"    {run.log}")
    if done.patches:
        say("Patches to review:")
    for patch in done.patches:
        say(
            f"  {patch.example}: {patch.outcome.replace('_', ' ')}"
            + f" ({patch.reason})" * bool(patch.reason)
        )
        for line in filter(None, (patch.summary, patch.diff)):
            say(f"    {line}")
    say(f"{len(done.due)} more due. " * bool(done.due) + f"The summary is in {done.summary}")

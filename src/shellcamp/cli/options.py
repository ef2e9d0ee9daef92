"""Options that several commands take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.core.settings import Recipe

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")
]
Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image",
        metavar="NAME=REF",
        help="Run image NAME (* for any) on REF: another image, a folder, a tarball or `host`.",
    ),
]
Backend = Annotated[str | None, typer.Option("--sandbox", help="native, docker, harbor:TYPE or auto.")]
NoPull = Annotated[bool, typer.Option("--no-pull", help="Ask no registry for images.")]
AllowEnv = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Let tasks read this host variable. Repeatable.")
]
AtOnce = Annotated[
    int | None,
    typer.Option("--concurrency", "-n", min=1, help="Tasks at once. Default: the cores and one more."),
]
RecipeName = Annotated[str | None, typer.Option("--recipe", help="Take the settings from this recipe.")]
TaskSource = Annotated[
    str, typer.Argument(help="A task, a folder of them, a question file, or a benchmark as name@version.")
]
AgentName = Annotated[
    str | None,
    typer.Option(help="bash, tmax, tools, mcp, code, command, terminus-2, oracle, nop or module:attribute."),
]
AgentModel = Annotated[str | None, typer.Option(help="A hub name, a checkpoint, or the server's model.")]
Tiers = Annotated[
    list[str] | None, typer.Option("--tier", metavar="N", help="Only these tiers, such as 0,2-4. Repeatable.")
]
Rollouts = Annotated[int | None, typer.Option("--concurrency", "-n", help="Rollouts at once.")]


def command_group(summary: str) -> typer.Typer:
    """Its help is quick: Rich does not draw it, and no `--help` is left unset, for pydantic to check."""
    settings = {
        "help_option_names": ["-h", "--help"],
        "default_map": {"help": False},
        "max_content_width": 110,
    }
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings=settings,
    )


def overrides(
    sets: list[str] | None,
    images: list[str] | None,
    backend: str | None = None,
    no_pull: bool = False,
    allow_env: list[str] | None = None,
) -> dict[str, Any]:
    from shellcamp.pipeline.recipe import parse_override

    values = dict(map(parse_override, sets or ()))
    flags = {"backend": backend, "pull": False if no_pull else None, "allow_env": allow_env or None}
    values |= {f"sandbox.{key}": value for key, value in flags.items() if value is not None}
    for text in images or ():
        name, _, reference = (part.strip() for part in text.partition("="))
        if not name or not reference:
            raise InputError(f"--image {text!r}: write it as NAME=REF, such as ubuntu:24.04=host")
        values[f"sandbox.images.{name}"] = reference
    return values


def tier_override(tiers: list[str] | None) -> dict[str, Any]:
    return {"tasks.tiers": ",".join(tiers)} if tiers else {}


def evaluation_recipe(
    recipe: str | None,
    given: dict[str, Any],
    agent: str | None,
    model: str | None,
    base_url: str | None,
    attempts: int | None,
    concurrency: int | None,
) -> Recipe:
    from shellcamp.pipeline.recipe import load_for_evaluation

    flags = {
        "agent.name": agent,
        "model.name": model,
        "model.base_url": base_url,
        "eval.attempts": attempts,
        "rollout.concurrency": concurrency,
    }
    given = given | {key: value for key, value in flags.items() if value is not None}
    if base_url and not any(key.split(".")[0] == "vllm" for key in given):
        given["vllm"] = False  # The recipe's servers make way for the one that is named.
    return load_for_evaluation(recipe, given)

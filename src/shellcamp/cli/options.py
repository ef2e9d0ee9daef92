"""Options that several commands take."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shellcamp.agents import table
from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.recipe import Recipe

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")
]
Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image",
        metavar="NAME=REF",
        help="Run image NAME (* for any) on REF: another image, a folder, a tarball or `host`. Repeatable.",
    ),
]
Backend = Annotated[
    str | None,
    typer.Option("--sandbox", metavar="NAME", help="auto (the default), native, docker or harbor:TYPE."),
]
NoPull = Annotated[bool, typer.Option("--no-pull", help="Ask no registry for images.")]
OfflineVerifiers = Annotated[
    bool,
    typer.Option("--offline-verifiers", help="Prepare verifiers' downloads, and grade with the network off."),
]
AllowEnv = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Let tasks read this host variable. Repeatable.")
]
AtOnce = Annotated[
    int | None,
    typer.Option(
        "--concurrency", "-n", metavar="N", min=1, help="Tasks at once. Default: the cores and one more."
    ),
]
RecipeName = Annotated[
    str | None, typer.Option("--recipe", metavar="RECIPE", help="Take the settings from this recipe.")
]
TaskSource = Annotated[
    str,
    typer.Argument(
        metavar="TASKS", help="A task, a folder of them, a question file, or a benchmark as name@version."
    ),
]
AGENTS = ", ".join(table.AGENTS)
AgentName = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"{AGENTS}, or module:attribute. Default: bash.")
]
OneTask = Annotated[str, typer.Argument(metavar="TASK", help="One task's folder.")]
Attempts = Annotated[
    int | None,
    typer.Option(
        "--attempts", "-k", metavar="N", help="Rollouts of each task. Default: eval 1, calibrate 8."
    ),
]
Seed = Annotated[int, typer.Option(metavar="N", min=0, help="The same seed gives the same result.")]
ResultsOut = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The results' folder. Default: one under runs/.")
]
NewTasks = Annotated[Path | None, typer.Argument(metavar="DIR", help="Where to write the tasks.")]
NewTasksOut = Annotated[Path | None, typer.Option(metavar="DIR", help="The same as the argument.")]
Tiers = Annotated[
    list[str] | None,
    typer.Option("--tier", metavar="TIERS", help="Only these tiers, such as 0,2-4. Repeatable."),
]
TaskGlobs = Annotated[
    list[str] | None,
    typer.Option("--task", metavar="GLOB", help="Only the tasks whose names match. Repeatable."),
]
Limit = Annotated[
    int | None, typer.Option("--limit", metavar="N", min=1, help="At most N tasks, spread over the families.")
]
_TRAINING_ONLY = ("tasks.audit", "tasks.generate", "tasks.train_tiers")
Rollouts = Annotated[
    int | None, typer.Option("--concurrency", "-n", metavar="N", min=1, help="Rollouts at once. Default: 16.")
]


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
    offline_verifiers: bool = False,
) -> dict[str, Any]:
    from shellcamp.recipe.loading import parse_override

    values = dict(map(parse_override, sets or ()))
    flags = {"backend": backend, "pull": False if no_pull else None, "allow_env": allow_env or None}
    flags["offline_verifiers"] = offline_verifiers or None
    values |= {f"sandbox.{key}": value for key, value in flags.items() if value is not None}
    for text in images or ():
        name, _, reference = (part.strip() for part in text.partition("="))
        if not name or not reference:
            raise InputError(f"--image {text!r}: write it as NAME=REF, such as ubuntu:24.04=host")
        values[f"sandbox.images.{name}"] = reference
    return values


def new_tasks_folder(command: str, folder: Path | None, out: Path | None) -> Path:
    if (target := folder or out) is None or (folder and out):
        raise InputError(f"name one folder for the tasks: shellcamp tasks {command} DIR")
    return target.expanduser()


def parse_band(text: str) -> tuple[float, float] | None:
    found = re.fullmatch(r"(\d*\.?\d+)[-,](\d*\.?\d+)", "".join(text.split()))
    return (float(found[1]), float(found[2])) if found and float(found[1]) <= float(found[2]) <= 1 else None


def tier_override(tiers: list[str] | None) -> dict[str, Any]:
    return {"tasks.tiers": ",".join(tiers)} if tiers else {}


def with_choice(
    given: dict[str, Any], globs: list[str] | None, limit: int | None, *, held_out: bool = False
) -> dict[str, Any]:
    """Add `--task` and `--limit` to the overrides of a command that takes TASKS.

    An override that chooses tasks only for `run` is refused, since it would have no effect.
    """
    for key, value in given.items():
        table = ".".join(key.split(".")[:2])
        chooses_in_a_set = table == "eval.sets" and key.split(".")[3:] in (["select"], ["limit"])
        if value and (table in _TRAINING_ONLY or chooses_in_a_set):
            raise InputError(
                f"--set {key}: chooses tasks only for `run`; drop it, and use TASKS, --task or --limit"
            )
        if value and key == "tasks.held_out_share" and not held_out:
            raise InputError(f"--set {key}: chooses tasks only for `run` and `eval --held-out`; drop it")
    flags = {"tasks.select": globs, "tasks.limit": limit}
    return given | {key: value for key, value in flags.items() if value}


def choosing_recipe(globs: list[str] | None, limit: int | None) -> Recipe:
    """Return a recipe that only chooses tasks, for a command that has no `--recipe`."""
    from shellcamp.runs.recipes import load_recipe

    return load_recipe(None, with_choice({}, globs, limit))


def evaluation_recipe(
    recipe: str | None,
    given: dict[str, Any],
    agent: str | None,
    model: str | None,
    base_url: str | None,
    attempts: int | None,
    concurrency: int | None,
    tasks: str = "",
) -> Recipe:
    from shellcamp.runs.recipes import load_for_evaluation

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
    return load_for_evaluation(recipe, given, tasks)

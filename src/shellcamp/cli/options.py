"""The options that several commands share, and the recipe keys that they set.

A single option is an `Annotated` type, such as `Json`. Options that belong together are the fields of a
dataclass, called a group. A command takes a whole group as one parameter, and `main.spread_groups` shows
its fields to Typer.

An override is a dotted recipe key with its value. Options win over `--set`, and `--set` over the recipe.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shellcamp.agents.table import AGENTS
from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.recipe import Recipe
    from shellcamp.recipe.tasks import Selection

# Each of these is described by its help.
TaskSource = Annotated[
    str,
    Argument(
        metavar="TASKS", help="A task, a folder of them, a question file, or a benchmark as name@version."
    ),
]
OneTask = Annotated[str, Argument(metavar="TASK", help="One task's folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")
]
Seed = Annotated[int, Option("--seed", metavar="N", min=0, help="The same seed gives the same result.")]
RecipeSeed = Annotated[
    int | None,
    Option(
        "--seed", metavar="N", min=0, help="The same seed gives the same result. Default: the recipe's, or 0."
    ),
]
Tiers = Annotated[
    list[str] | None, Option("--tier", metavar="TIERS", help="Only these tiers, such as 0,2-4. Repeatable.")
]
BaseUrl = Annotated[str | None, Option("--base-url", metavar="URL", help="An OpenAI-compatible chat server.")]
TokenBudget = Annotated[
    int | None, Option("--budget", min=1, metavar="TOKENS", help="Most tokens, in and out, over all resumes.")
]
ResultsFolder = Annotated[
    Path | None, Option("--out", metavar="DIR", help="The results' folder. Default: one under runs/.")
]
TasksAtOnce = Annotated[
    int | None,
    Option("--concurrency", "-n", metavar="N", min=1, help="Tasks at once. Default: the cores and one more."),
]
AuditRepeats = Annotated[
    int | None,
    Option("--repeats", metavar="N", min=1, help="Runs of the solution in each audit. Default: 5 to 20."),
]


def file_or_shipped(package: str) -> str:
    """Write the help of an argument that is a TOML file, or the name of one that ships in `package`."""
    files = Path(__file__).parents[1].glob(f"{package}/shipped/*.toml")
    return f"A TOML file, or one that ships: {', '.join(sorted(file.stem for file in files))}."


def only_given(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the overrides whose value is None, because their option was not given."""
    return {key: value for key, value in overrides.items() if value is not None}


def parse_sets(sets: list[str] | None) -> dict[str, Any]:
    """Turn the values of `--set` into overrides."""
    from shellcamp.recipe.loading import parse_override

    return dict(parse_override(text) for text in sets or ())


def join_tiers(tiers: list[str] | None) -> str | None:
    """Join the values of `--tier` into one value for the key `tasks.tiers`."""
    return ",".join(tiers) if tiers else None


@dataclass(kw_only=True)
class SandboxOptions:
    """The options of every command that starts sandboxes."""

    backend: Annotated[
        str | None,
        Option("--sandbox", metavar="NAME", help="auto (the default), native, docker or harbor:TYPE."),
    ] = None
    images: Annotated[
        list[str] | None,
        Option(
            "--image",
            metavar="NAME=REF",
            help="Run image NAME (* for any) on REF: another image, a folder, a tarball or `host`. "
            "Repeatable.",
        ),
    ] = None
    no_pull: Annotated[bool, Option("--no-pull", help="Ask no registry for images.")] = False
    allow_env: Annotated[
        list[str] | None, Option(metavar="NAME", help="Let tasks read this host variable. Repeatable.")
    ] = None

    def overrides(self) -> dict[str, Any]:
        """Return the keys of `[sandbox]` that these options set."""
        overrides = only_given({"sandbox.backend": self.backend})
        if self.no_pull:
            overrides["sandbox.pull"] = False
        if self.allow_env:
            overrides["sandbox.allow_env"] = self.allow_env
        for text in self.images or ():
            name, _, reference = (part.strip() for part in text.partition("="))
            if not name or not reference:
                raise InputError(f"--image {text!r}: write it as NAME=REF, such as ubuntu:24.04=host")
            overrides[f"sandbox.images.{name}"] = reference
        return overrides

    def flags(self) -> list[str]:
        """Write these options out again, to pass them on to another `shellcamp` process."""
        flags = [f"--image={image}" for image in self.images or ()]
        flags += [f"--allow-env={name}" for name in self.allow_env or ()]
        if self.backend:
            flags.append(f"--sandbox={self.backend}")
        if self.no_pull:
            flags.append("--no-pull")
        return flags


@dataclass(kw_only=True)
class RecipeOptions:
    """The options that build a recipe: the one to start from, `--set`, and the sandbox's options."""

    sandbox: SandboxOptions
    recipe: Annotated[
        str | None, Option("--recipe", metavar="RECIPE", help="Take the settings from this recipe.")
    ] = None
    sets: Sets = None

    def overrides(self) -> dict[str, Any]:
        """Return every recipe key that these options set."""
        return parse_sets(self.sets) | self.sandbox.overrides()

    def load(self, own: Mapping[str, Any] | None = None) -> "Recipe":
        """Load the recipe. `own` holds the overrides of the command's other options, with None if unset."""
        from shellcamp.runs.recipes import load_recipe

        return load_recipe(self.recipe, self.overrides() | only_given(own or {}))


@dataclass(kw_only=True)
class GradingOptions(RecipeOptions):
    """The options that build a recipe, and `--offline-verifiers`, for commands that run given verifiers."""

    offline_verifiers: Annotated[
        bool,
        Option("--offline-verifiers", help="Prepare verifiers' downloads, and grade with the network off."),
    ] = False

    def overrides(self) -> dict[str, Any]:
        """Return every recipe key that these options set."""
        overrides = super().overrides()
        if self.offline_verifiers:
            overrides["sandbox.offline_verifiers"] = True
        return overrides


@dataclass(kw_only=True)
class TaskChoice:
    """The options that choose among the tasks of TASKS."""

    globs: Annotated[
        list[str] | None,
        Option("--task", metavar="GLOB", help="Only the tasks whose names match. Repeatable."),
    ] = None
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="At most N tasks, spread over the families.")
    ] = None

    def overrides(self) -> dict[str, Any]:
        """Return the keys of `[tasks]` that these options set."""
        return only_given({"tasks.select": self.globs or None, "tasks.limit": self.limit})

    def load(self) -> "Selection":
        """Return what these options select, for a command that has no `--recipe`."""
        from shellcamp.runs.recipes import load_recipe

        return load_recipe(None, self.overrides()).selection


@dataclass(kw_only=True)
class TaskSetOptions(GradingOptions):
    """The options of a command that runs TASKS in sandboxes: a recipe, and a choice among the tasks."""

    choice: TaskChoice

    def overrides(self, *, held_out: bool = False) -> dict[str, Any]:
        """Return every recipe key that these options set. `held_out` is the option of `eval`."""
        from shellcamp.tasks.selection import refuse_training_choices

        overrides = super().overrides()
        refuse_training_choices(overrides, held_out=held_out)
        return overrides | self.choice.overrides()


@dataclass(kw_only=True)
class ModelOptions:
    """The options that name a model on a chat server, which writes, checks or repairs something."""

    name: Annotated[
        str | None, Option("--model", metavar="NAME", help="The model on the server at --base-url.")
    ] = None
    base_url: BaseUrl = None
    budget: TokenBudget = None

    @property
    def named(self) -> bool:
        """Whether `--model` or `--base-url` was given."""
        return self.name is not None or self.base_url is not None

    def overrides(self) -> dict[str, Any]:
        """Return the recipe keys that these options set."""
        overrides = only_given({"model.name": self.name, "model.base_url": self.base_url})
        if self.base_url:
            overrides["vllm"] = False  # The recipe's servers make way for the one that is named.
        return overrides


@dataclass(kw_only=True)
class EvaluationOptions:
    """The options that say which agent and model are evaluated, on which tiers, and how often."""

    agent: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(AGENTS)}, or module:attribute. Default: bash.")
    ] = None
    model: Annotated[
        str | None, Option(metavar="NAME", help="A hub name, a checkpoint, or the model at --base-url.")
    ] = None
    base_url: BaseUrl = None
    attempts: Annotated[
        int | None,
        Option("--attempts", "-k", metavar="N", help="Rollouts of each task. Default: eval 1, calibrate 8."),
    ] = None
    tiers: Tiers = None
    concurrency: Annotated[
        int | None, Option("--concurrency", "-n", metavar="N", min=1, help="Rollouts at once. Default: 16.")
    ] = None

    def load(
        self, recipe: str | None, overrides: Mapping[str, Any], out: Path | None, tasks: str = ""
    ) -> "Recipe":
        """Load a recipe for an evaluation into `out`, with these options on top of `overrides`.

        If `tasks` is the path of one of the recipe's `[eval.sets]`, the settings of that set apply.
        """
        from shellcamp.export.agent_settings import refuse_unsafe_settings
        from shellcamp.runs.recipes import load_for_evaluation

        own = {
            "tasks.tiers": join_tiers(self.tiers),
            "agent.name": self.agent,
            "model.name": self.model,
            "model.base_url": self.base_url,
            "eval.attempts": self.attempts,
            "rollout.concurrency": self.concurrency,
        }
        sets_vllm = any(key.split(".")[0] == "vllm" for key in overrides)
        if self.base_url and not sets_vllm:
            own["vllm"] = False  # The recipe's servers make way for the one that is named.
        given = {**overrides, **only_given(own)}
        refuse_unsafe_settings(recipe, given)
        return load_for_evaluation(recipe, given, tasks, purpose="agents", resuming=out)


@dataclass(kw_only=True)
class NewTasksFolder:
    """The folder for new tasks, which can be given as the argument or as `--out`."""

    folder: Annotated[Path | None, Argument(metavar="DIR", help="Where to write the tasks.")] = None
    out: Annotated[Path | None, Option(metavar="DIR", help="The same as the argument.")] = None

    def path(self, command: str) -> Path:
        """Return the one folder that was given. `command` is the name of the command, for the error."""
        path = self.folder or self.out
        if path is None or (self.folder and self.out):
            raise InputError(f"name one folder for the tasks: shellcamp tasks {command} DIR")
        return path.expanduser()

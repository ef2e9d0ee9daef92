"""The settings of a round, and the command line that they make for a script or a recipe.

A round is one call of `shellcamp examples`, which runs some of a folder's scripts and recipes. A script's
header is the `# /// script` block in which it lists its packages and arguments.

The workload is what the user points the examples at: tasks, a model and its server. A script gets it in
environment variables and in its arguments, and a recipe gets it as options.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError, suggest
from shellcamp.core.openenv import is_url
from shellcamp.examples.finding import ExampleFile
from shellcamp.examples.header import Header
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import parse_override
from shellcamp.tasks.benchmarks import is_benchmark

DEFAULT_SECONDS = 600
"""The time limit of an example, unless `--timeout` or its header gives one."""
VARIABLES = {"tasks": "SHELLCAMP_TASKS", "model": "SHELLCAMP_MODEL", "base_url": "SHELLCAMP_BASE_URL"}
"""The keys of a workload, each with the environment variable that carries it."""
_RECIPE_KEYS = {"model": "model.name", "base_url": "model.base_url"}
_PLACEHOLDER = re.compile(r"\{(" + "|".join(VARIABLES) + r")\}")


@dataclass(frozen=True)
class RoundSettings:
    """What the user asks of one round."""

    count: int = 3
    """The most examples to run, and the most to patch."""
    retry: bool = False
    """Whether the examples that failed run again, before the others."""
    timeout: float | None = None
    """The time limit of each example, in place of its own."""
    whole: bool = False
    """Whether recipes run in full. Otherwise they are cut down to a short check, as by `run --smoke`."""
    workload: Mapping[str, str] = field(default_factory=dict)
    """The values for keys of `VARIABLES`, such as `{"tasks": "/data/my-tasks"}`."""
    flags: tuple[str, ...] = ()
    """Options that are passed on to `run` or `eval` for each recipe."""

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that every example gets."""
        workload = {VARIABLES[key]: value for key, value in self.workload.items()}
        return workload | {"PYTHONUNBUFFERED": "1"}

    def seconds(self, header: Header) -> float:
        """Return the time limit of an example with this header."""
        return self.timeout or header.timeout or DEFAULT_SECONDS


def read_workload(texts: Iterable[str]) -> dict[str, str]:
    """Read the `--workload KEY=VALUE` options. Paths become absolute, since examples start elsewhere."""
    workload = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not value:
            raise InputError(f"--workload {text!r}: write it as KEY=VALUE, such as tasks=my-tasks")
        key = key.lower().replace("-", "_")
        if key not in VARIABLES:
            raise InputError(f"--workload {text!r}: no such key; {suggest(key, VARIABLES)}")
        if key == "base_url":
            if not value.lower().startswith(("http://", "https://")):
                raise InputError(f"--workload {text!r}: give a URL, such as http://HOST:PORT/v1")
        elif os.path.exists(os.path.expanduser(value)):
            value = os.path.abspath(os.path.expanduser(value))
        elif key == "tasks" and not (is_url(value) or is_benchmark(value)):
            raise InputError(f"--workload {text!r}: no such file or folder; give tasks as `eval` takes them")
        workload[key] = value
    return workload


def reason_to_skip(header: Header, settings: RoundSettings) -> str:
    """Say why an example cannot run: it asks to be skipped, or lacks a workload. Otherwise return ""."""
    if header.skip:
        return header.skip
    needed = {key for argument in header.args for key in _PLACEHOLDER.findall(argument)}
    if missing := sorted(needed - settings.workload.keys()):
        return "it needs " + " ".join(f"--workload {key}={key.upper()}" for key in missing)
    return ""


def script_command(
    example: ExampleFile, header: Header, settings: RoundSettings, python: str, file: str
) -> list[str]:
    """Return the command that runs the script at `file`, with the workload filled into its arguments.

    `file` is the path of the example's copy, and `python` is the interpreter for a Python script.
    """
    arguments = []
    for argument in header.args:
        # The argument is passed on as UTF-8, since the locale's encoding may lack its letters.
        text = os.fsdecode(argument.encode())
        arguments.append(_PLACEHOLDER.sub(lambda match: settings.workload.get(match[1], match[0]), text))
    if example.kind == "python":
        return [python, file, *arguments]
    if example.text.startswith("#!"):
        return [file, *arguments]
    return ["bash", file, *arguments]


def recipe_command(
    recipe: Recipe, settings: RoundSettings, paths: Mapping[str, str], python: str, file: str, out: str
) -> list[str]:
    """Return the command that runs the recipe at `file` into the folder `out`, on the interpreter `python`.

    `recipe` is that file as it was loaded. `paths` has new values for its dotted keys that name paths.

    A model on a chat server cannot be trained, and an agent without a model has nothing to train. For those
    the command is `eval`, and otherwise it is `run`.
    """
    keys = dict(paths)
    if model := settings.workload.get("model"):
        keys["model.name"] = model
    tasks = settings.workload.get("tasks")
    url = settings.workload.get("base_url")
    trains = recipe.sft or recipe.distill or recipe.rl
    if url or recipe.model.base_url or (not trains and spec_of(recipe.agent).uses_model is False):
        tasks = tasks or keys.get("tasks.held_out") or recipe.tasks.held_out
        if not tasks:
            raise InputError(
                "it can only be evaluated, and names no tasks.held_out; add --workload tasks=DIR"
            )
        words = ["eval", tasks, f"--recipe={file}"]
        if url:
            words.append(f"--base-url={url}")
        if not settings.whole:
            words.append("--attempts=1")
    else:
        if tasks:
            keys["tasks.train" if trains else "tasks.held_out"] = tasks
        words = ["run", file]
        if not settings.whole:
            words.append("--smoke")
    sets = [f"--set={key}={value}" for key, value in keys.items()]
    # The last --set of a key wins. `sets` comes last, so that its absolute paths replace any relative ones
    # in the user's own flags.
    return [python, "-P", "-m", "shellcamp", *words, f"--out={out}", *settings.flags, *sets]


def recipe_overrides(settings: RoundSettings) -> dict[str, object]:
    """Return the keys that `--set` and the workload change in every recipe."""
    sets = [flag.removeprefix("--set=") for flag in settings.flags if flag.startswith("--set=")]
    workload = {_RECIPE_KEYS[key]: value for key, value in settings.workload.items() if key in _RECIPE_KEYS}
    return dict(map(parse_override, sets)) | workload


def paths_in(recipe: Recipe) -> dict[str, str]:
    """Return those of a recipe's keys that may name a file or a folder, with their values."""
    values = {
        "model.name": recipe.model.name,
        "tasks.train": recipe.tasks.train,
        "tasks.dev": recipe.tasks.dev,
        **{f"tasks.mix.{name}.path": source.path for name, source in recipe.tasks.mix.items()},
        **{f"eval.sets.{name}.path": eval_set.path for name, eval_set in recipe.eval.sets.items()},
        "tasks.held_out": recipe.tasks.held_out,
    }
    return {key: value for key, value in values.items() if value}


def paths_from_cwd(recipe: Recipe, recipe_folder: Path) -> dict[str, str]:
    """Return, made absolute, the recipe's paths that exist only from the user's working directory.

    An example runs in a copy of `recipe_folder`, so a relative path is first looked for there. A path that is
    not there may be meant from the user's working directory, as it would be with `shellcamp run`.
    """
    return {
        key: os.path.abspath(value)
        for key, value in paths_in(recipe).items()
        if os.path.exists(value) and not os.path.exists(recipe_folder / value)
    }

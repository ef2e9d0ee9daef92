"""What a user asks for, and the command line that it makes of an example."""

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

SECONDS = 600
VARIABLES = {"tasks": "SHELLCAMP_TASKS", "model": "SHELLCAMP_MODEL", "base_url": "SHELLCAMP_BASE_URL"}
_PLACE = re.compile(rf"\{{({'|'.join(VARIABLES)})\}}")


@dataclass(frozen=True)
class RoundSettings:
    count: int = 3
    retry: bool = False
    timeout: float | None = None
    whole: bool = False
    workload: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    """Options of `run` and `eval`, for recipes."""

    @property
    def env(self) -> dict[str, str]:
        given = {VARIABLES[key]: value for key, value in self.workload.items()}
        return given | {"PYTHONUNBUFFERED": "1"}

    def seconds(self, header: Header) -> float:
        return self.timeout or header.timeout or SECONDS


def read_workload(texts: Iterable[str]) -> dict[str, str]:
    workload = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not value:
            raise InputError(f"--workload {text!r}: write it as KEY=VALUE, such as tasks=my-tasks")
        if (key := key.lower().replace("-", "_")) not in VARIABLES:
            raise InputError(f"--workload {text!r}: no such key; {suggest(key, VARIABLES)}")
        if key == "base_url":
            if not value.lower().startswith(("http://", "https://")):
                raise InputError(f"--workload {text!r}: give a URL, such as http://HOST:PORT/v1")
        elif os.path.exists(path := os.path.expanduser(value)):  # Examples start in another folder.
            value = os.path.abspath(path)
        elif key == "tasks" and not (is_url(value) or is_benchmark(value)):
            raise InputError(f"--workload {text!r}: no such file or folder; give tasks as `eval` takes them")
        workload[key] = value
    return workload


def reason_to_skip(header: Header, order: RoundSettings) -> str:
    wanted = {key for each in header.args for key in _PLACE.findall(each)} - order.workload.keys()
    needs = " ".join(f"--workload {key}={key.upper()}" for key in sorted(wanted))
    return header.skip or (needs and f"it needs {needs}")


def script_command(
    example: ExampleFile, header: Header, order: RoundSettings, python: str, file: str
) -> list[str]:
    words = (os.fsdecode(each.encode()) for each in header.args)  # The locale may lack their letters.
    args = [_PLACE.sub(lambda hit: order.workload.get(hit[1], hit[0]), each) for each in words]
    if example.kind == "python":
        return [python, file, *args]
    first = example.text.partition("\n")[0]
    return [file, *args] if first.startswith("#!") else ["bash", file, *args]


def given_keys(order: RoundSettings) -> dict[str, object]:
    """What `--set` and the workload change in a recipe."""
    sets = [flag.removeprefix("--set=") for flag in order.flags if flag.startswith("--set=")]
    keys = {"model": "model.name", "base_url": "model.base_url"}
    named = {keys[key]: value for key, value in order.workload.items() if key in keys}
    return dict(map(parse_override, sets)) | named


def paths_in(recipe: Recipe) -> dict[str, str]:
    """The keys that may name a file or a folder."""
    tasks = recipe.tasks
    paths = {"model.name": recipe.model.name, "tasks.train": tasks.train, "tasks.dev": tasks.dev}
    paths |= {f"tasks.mix.{name}.path": each.path for name, each in tasks.mix.items()}
    paths |= {f"eval.sets.{name}.path": named.path for name, named in recipe.eval.sets.items()}
    return {key: value for key, value in (paths | {"tasks.held_out": tasks.held_out}).items() if value}


def recipe_command(
    recipe: Recipe, order: RoundSettings, found: Mapping[str, str], python: str, file: str, out: str
) -> list[str]:
    """`found` says where the paths of some keys lead. A model on a chat server can only be evaluated."""
    keys = dict(found) | ({"model.name": model} if (model := order.workload.get("model")) else {})
    tasks, url = order.workload.get("tasks"), order.workload.get("base_url")
    trains = recipe.sft or recipe.distill or recipe.rl
    if url or recipe.model.base_url or (not trains and spec_of(recipe.agent).uses_model is False):
        if not (tasks := tasks or keys.get("tasks.held_out") or recipe.tasks.held_out):
            raise InputError(
                "it can only be evaluated, and names no tasks.held_out; add --workload tasks=DIR"
            )
        words = ["eval", tasks, f"--recipe={file}", *[f"--base-url={url}"] * bool(url)]
        words += [] if order.whole else ["--attempts=1"]
    else:
        keys |= {"tasks.train" if trains else "tasks.held_out": tasks} if tasks else {}
        words = ["run", file, *["--smoke"] * (not order.whole)]
    sets = [f"--set={key}={value}" for key, value in keys.items()]
    # The last --set of a key counts, and the user's may hold a path that starts elsewhere.
    return [python, "-P", "-m", "shellcamp", *words, f"--out={out}", *order.flags, *sets]


def found_elsewhere(recipe: Recipe, beside: Path) -> dict[str, str]:
    """A recipe's paths start at its own folder, or else where the user stands, as with `run`."""
    return {
        key: os.path.abspath(value)
        for key, value in paths_in(recipe).items()
        if os.path.exists(value) and not os.path.exists(beside / value)
    }

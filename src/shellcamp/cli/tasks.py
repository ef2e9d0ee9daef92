"""`shellcamp tasks ...`"""

from pathlib import Path
from typing import Annotated

import typer

from shellcamp.cli.options import Json
from shellcamp.cli.printing import print_json, print_table, say
from shellcamp.core.errors import InputError
from shellcamp.factory.curriculum.generate import FAMILIES, IMAGE, choose_families, generate_tasks
from shellcamp.tasks.discover import load_tasks

app = typer.Typer(help="List and make tasks.", no_args_is_help=True)


@app.command("list")
def list_tasks(
    tasks: Annotated[str, typer.Argument(help="A task, or a folder of them.")], json: Json = False
) -> None:
    """List tasks, and say why any cannot run."""
    found = load_tasks(tasks)
    if json:
        fields = {"family", "digest", "path", "image", "metadata", "refusal"}
        print_json({"tasks": [{"task": task.name} | task.model_dump(include=fields) for task in found]})
    else:
        rows = [(task.name, task.family, task.image, task.refusal or "") for task in found]
        print_table(("task", "family", "image", "refusal"), rows)


@app.command()
def generate(
    folder: Annotated[Path | None, typer.Argument(help="Where to write the tasks.")] = None,
    out: Annotated[Path | None, typer.Option(help="The same as FOLDER.")] = None,
    count: Annotated[int, typer.Option(help="Tasks for each family.")] = 4,
    split: Annotated[str, typer.Option(help="train, dev or test. They share no instruction.")] = "train",
    seed: Annotated[int, typer.Option(min=0)] = 0,
    family: Annotated[list[str] | None, typer.Option(help="Only this family. Repeatable.")] = None,
    tier: Annotated[list[int] | None, typer.Option(min=1, max=3, help="Only this tier. Repeatable.")] = None,
    json: Json = False,
) -> None:
    """Write tasks of the built-in curriculum."""
    target = folder or out
    if target is None or (folder and out):
        raise InputError("name one folder for the tasks: shellcamp tasks generate FOLDER")
    names = [
        name for name in choose_families(family or ()) or FAMILIES if not tier or FAMILIES[name][0] in tier
    ]
    if not names:
        raise InputError(f"--tier {tier} holds none of --family {family}; drop one of the two")
    written = generate_tasks(target, count=count, split=split.lower(), seed=seed, families=names)
    if json:
        print_json({"path": target, "tasks": len(written), "families": names, "image": IMAGE})
    else:
        say(f"{len(written)} tasks of {len(names)} families are in {target}. To check them:")
        say(f"shellcamp eval {target} --agent oracle --image {IMAGE}=host")

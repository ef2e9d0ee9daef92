"""`shellcamp tasks ...`"""

from typing import Annotated

import typer

from shellcamp.cli import audit, repos, sets, synth
from shellcamp.cli.options import (
    AllowEnv,
    Backend,
    Images,
    Json,
    Limit,
    NewTasks,
    NewTasksOut,
    NoPull,
    OfflineVerifiers,
    RecipeName,
    Seed,
    Sets,
    TaskGlobs,
    TaskSource,
    Tiers,
    choosing_recipe,
    command_group,
    new_tasks_folder,
    overrides,
    tier_override,
    with_choice,
)
from shellcamp.cli.printing import gigabytes, print_json, print_table, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError

app = command_group("List, build, make and check tasks.")


@app.command("list")
def list_tasks(tasks: TaskSource, globs: TaskGlobs = None, limit: Limit = None, json: Json = False) -> None:
    """List tasks, and say why any cannot run."""
    from shellcamp.tasks.discover import load_tasks
    from shellcamp.tasks.selection import choose

    found = choose(load_tasks(tasks), choosing_recipe(globs, limit), tasks)
    if json:
        fields = {"family", "digest", "path", "image", "metadata", "refusal"}
        print_json({"tasks": [{"task": task.name} | task.model_dump(include=fields) for task in found]})
    else:
        rows = [(task.name, task.family, task.image, task.refusal or "") for task in found]
        print_table(("task", "family", "image", "refusal"), rows)


@app.command()
def build(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    concurrency: Annotated[
        int | None,
        typer.Option("--concurrency", "-n", metavar="N", min=1, help="Builds at once. Default: 2."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count, and estimate the disk.")] = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Pull or build the images again, even if they are cached.")
    ] = False,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Pull or build the tasks' images ahead of their use. It resumes."""
    from shellcamp.factory.prebuild import prebuild
    from shellcamp.runs.recipes import load_recipe

    given = with_choice(overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers), globs, limit)
    settings = load_recipe(recipe, given | ({} if concurrency is None else {"sandbox.builds": concurrency}))
    with show_progress() as progress:
        result = prebuild(
            tasks, settings.sandbox, choice=settings, dry_run=dry_run, rebuild=rebuild, progress=progress
        )
    if json:
        print_json(result)
        return
    for name, reason in result.failures.items():
        say(f"{name}: {reason}")
    say(
        f"{result.tasks} tasks: "
        + ", ".join(f"{getattr(result, key)} {key}" for key in ("cached", "built", "failed", "left"))
    )
    more = (
        "an unknown amount" if result.estimate_bytes is None else f"about {gigabytes(result.estimate_bytes)}"
    )
    rest = f"; the rest need {more}" if result.left else ""
    say(f"Their images take {gigabytes(result.bytes)}{rest}; {gigabytes(result.free_bytes)} is free")


@app.command()
def generate(
    folder: NewTasks = None,
    out: NewTasksOut = None,
    count: Annotated[int, typer.Option(metavar="N", help="Tasks for each family.")] = 4,
    split: Annotated[
        str, typer.Option(metavar="NAME", help="train, dev or test. They share no instruction.")
    ] = "train",
    seed: Seed = 0,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="terminal (the default), tools or question. Repeatable."),
    ] = None,
    family: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this family. Repeatable.")
    ] = None,
    tier: Tiers = None,
    json: Json = False,
) -> None:
    """Write tasks of the built-in curriculum."""
    from shellcamp.factory.curriculum.generate import (
        EVERY_FAMILY,
        FAMILIES,
        IMAGE,
        generate_tasks,
        wanted_families,
    )
    from shellcamp.runs.recipes import load_recipe

    target = new_tasks_folder("generate", folder, out)
    tiers = load_recipe(None, tier_override(tier)).tasks.tiers
    names = [
        name
        for name in wanted_families(family or (), kind or ())
        if not tiers or EVERY_FAMILY[name][0] in tiers
    ]
    if not names:
        raise InputError(
            f"--tier {','.join(tier or ())}: holds none of the families chosen; the tiers are 1 to 3"
        )
    written = generate_tasks(target, count=count, split=split.lower(), seed=seed, families=names)
    if json:
        print_json({"path": target, "tasks": len(written), "families": names, "image": IMAGE})
    else:
        say(f"{len(written)} tasks of {len(names)} families are in {target}. To check them:")
        image = "" if FAMILIES.keys().isdisjoint(names) else f" --image {IMAGE}=host"
        say(f"shellcamp eval {target} --agent oracle{image}")


for commands in (repos, synth, audit, sets):
    app.add_typer(commands.app)

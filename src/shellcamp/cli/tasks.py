"""The first steps with a set of tasks: `tasks list`, `tasks build` and `tasks generate`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from shellcamp.cli.options import (
    Json,
    NewTasksFolder,
    RecipeOptions,
    RecipeSeed,
    TaskChoice,
    TaskSetOptions,
    TaskSource,
    Tiers,
    join_tiers,
)
from shellcamp.cli.printing import format_gigabytes, print_result, print_table, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.factory.curriculum.generate import GeneratedSet
    from shellcamp.factory.prebuild import BuildReport
    from shellcamp.tasks.selection import TaskListing


def list_tasks(tasks: TaskSource, *, choice: TaskChoice, as_json: Json = False) -> None:
    """List tasks, and say why any cannot run."""
    from shellcamp.tasks.selection import list_chosen

    print_result(list_chosen(tasks, choice.load()), _print_listing, as_json)


def _print_listing(listing: "TaskListing") -> None:
    rows = [(task.task, task.family, task.image, task.refusal or "") for task in listing.tasks]
    print_table(("task", "family", "image", "refusal"), rows)


def build(
    tasks: TaskSource,
    *,
    concurrency: Annotated[
        int | None,
        Option(
            "--concurrency", "-n", metavar="N", min=1, help="Builds at once. Default: by cores and memory."
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count, and estimate the disk.")] = False,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Pull or build the images again, even if they are cached.")
    ] = False,
    options: TaskSetOptions,
    as_json: Json = False,
) -> None:
    """Pull or build the tasks' images ahead of their use. It resumes."""
    from shellcamp.factory.prebuild import prebuild

    recipe = options.load({"sandbox.builds": concurrency})
    with show_progress() as progress:
        result = prebuild(
            tasks,
            recipe.sandbox,
            choice=recipe.selection,
            dry_run=dry_run,
            rebuild=rebuild,
            progress=progress,
        )
    print_result(result, _print_built, as_json)


def _print_built(result: "BuildReport") -> None:
    for name, reason in result.failures.items():
        say(f"{name}: {reason}")
    counts = f"{result.cached} cached, {result.built} built, {result.failed} failed, {result.left} left"
    say(f"{result.tasks} tasks: {counts}")
    if not result.left:
        rest = ""
    elif result.estimate_bytes is None:
        rest = "; the rest need an unknown amount"
    else:
        rest = f"; the rest need about {format_gigabytes(result.estimate_bytes)}"
    free = format_gigabytes(result.free_bytes)
    say(f"Their images take {format_gigabytes(result.bytes)}{rest}; {free} is free")


def generate(
    *,
    target: NewTasksFolder,
    count: Annotated[int | None, Option(metavar="N", help="Tasks for each family. Default: 4.")] = None,
    composed: Annotated[
        int | None,
        Option(metavar="N", min=1, max=100_000, help="Write N composed tasks in all, proved in sandboxes."),
    ] = None,
    split: Annotated[
        str, Option(metavar="NAME", help="train, dev or test. They share no instruction.")
    ] = "train",
    seed: RecipeSeed = None,
    kinds: Annotated[
        list[str] | None,
        Option("--kind", metavar="NAME", help="terminal (the default), tools or question. Repeatable."),
    ] = None,
    families: Annotated[
        list[str] | None, Option("--family", metavar="NAME", help="Only this family. Repeatable.")
    ] = None,
    tiers: Tiers = None,
    options: RecipeOptions,
    as_json: Json = False,
) -> None:
    """Write tasks of the built-in curriculum."""
    from shellcamp.factory.curriculum.generate import generate_composed_set, generate_set

    if composed:
        if count is not None or kinds or families or tiers:
            raise InputError("--composed takes no --count, --kind, --family or --tier; run the command twice")
        with show_progress() as progress:
            # A recipe refuses `tasks.generate.sorts` unless it has a count of composed tasks.
            recipe = options.load({"seed": seed, "tasks.generate.composed_held_out": composed})
            result = generate_composed_set(target.path("generate"), recipe, composed, split, progress)
        print_result(result, _print_generated, as_json)
        return
    if options.recipe or options.overrides():
        raise InputError("--recipe, --set and the sandbox's options need --composed; drop them")
    result = generate_set(
        target.path("generate"),
        count=4 if count is None else count,
        split=split,
        seed=seed or 0,
        families=families or (),
        kinds=kinds or (),
        tiers=join_tiers(tiers),
    )
    print_result(result, _print_generated, as_json)


def _print_generated(result: "GeneratedSet") -> None:
    what = "composed tasks" if result.composed else f"tasks of {len(result.families)} families"
    say(f"{result.tasks} {what} are in {result.path}. To check them:")
    image = f" --image {result.image}=host" if result.needs_image else ""
    say(f"shellcamp eval {result.path} --agent oracle{image}")

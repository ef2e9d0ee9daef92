"""`shellcamp tasks import`, which turns outside data into tasks that are proved sound."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import Json, RecipeOptions, RecipeSeed
from shellcamp.cli.printing import print_result, print_table, say
from shellcamp.cli.progress import show_progress

if TYPE_CHECKING:
    from shellcamp.factory.importing.command import ImportSummary


def import_tasks(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A file of requests and commands, or a raw set's name@version.")
    ],
    *,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the tasks.")],
    count: Annotated[
        int | None, Option(metavar="N", min=1, help="Tasks to make. Default: all that it can.")
    ] = None,
    keep_out: Annotated[
        list[str] | None, Option(metavar="TASKS", help="Drop what resembles these tasks. Repeatable.")
    ] = None,
    base_image: Annotated[
        str | None, Option(metavar="IMAGE", help="The tasks' image. Default: the curriculum's.")
    ] = None,
    seed: RecipeSeed = None,
    concurrency: Annotated[
        int | None,
        Option("--concurrency", "-n", metavar="N", min=1, help="Rows at once. Default: about two a core."),
    ] = None,
    options: RecipeOptions,
    as_json: Json = False,
) -> None:
    """Turn pairs of a request and a command into proved tasks. It resumes."""
    from shellcamp.factory.importing.command import ImportSettings, import_set
    from shellcamp.tasks.discover import load_local

    recipe = options.load({"seed": seed})
    with show_progress() as progress:
        settings = ImportSettings(
            count=count,
            seed=recipe.seed,
            image=base_image or ImportSettings.image,
            held_out=[load_local(tasks, progress) for tasks in keep_out or ()],
            concurrency=concurrency,
        )
        result = import_set(source, out.expanduser(), recipe, settings, progress)
    print_result(result, _print_import, as_json)


def _print_import(result: "ImportSummary") -> None:
    if result.dropped:
        rows = [(found["count"], reason, found["first"][0][:100]) for reason, found in result.dropped.items()]
        print_table(["dropped", "because the row", "such as"], rows)
    say(f"{result.tried} of {result.rows} rows tried, and {result.kept} sound tasks are in {result.path}")
    if result.floor:
        say(f"The best constant answer passes {result.floor:.1%} of them.")
    if result.credit:
        say(f"Data: {'; '.join(result.credit.values())}")

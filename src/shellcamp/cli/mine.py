"""The commands that make tasks from a Python repository: `tasks mine` and `tasks mutate`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shellcamp.cli.options import Json, ModelOptions, RecipeOptions, Seed, TasksAtOnce
from shellcamp.cli.printing import format_counts, print_result, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import ShellcampError

if TYPE_CHECKING:
    from shellcamp.factory.mine.command import MiningSettings
    from shellcamp.factory.mine.folder import MiningSummary

_Texts = list[str] | None
_Repository = Annotated[str, Argument(metavar="REPO", help="A git repository's folder or URL.")]


def _repeatable(flag: str, metavar: str, description: str) -> Any:
    """Declare an option that may be given several times."""
    return Option(flag, metavar=metavar, help=f"{description} Repeatable.")


@dataclass(kw_only=True)
class ProjectOptions:
    """The options that correct or add to what a project's packaging files say."""

    base: Annotated[
        str,
        Option(
            "--base-image", metavar="IMAGE", help="The image to build on. Default: a slim Python that fits."
        ),
    ] = ""
    require: Annotated[
        _Texts, _repeatable("--require", "REQUIREMENT", "Install this, in place of any of its name.")
    ] = None
    without: Annotated[_Texts, _repeatable("--without", "NAME", "Leave out this requirement.")] = None
    extras: Annotated[_Texts, _repeatable("--extra", "NAME", "Also install this extra or group.")] = None
    setup: Annotated[_Texts, _repeatable("--setup", "COMMAND", "Run this in the image, before pip.")] = None
    build: Annotated[_Texts, _repeatable("--build", "COMMAND", "Run this in the image's workspace.")] = None
    env: Annotated[_Texts, _repeatable("--env", "NAME=VALUE", "A variable for the agent and the tests.")] = (
        None
    )
    sources: Annotated[_Texts, _repeatable("--source", "PATH", "A package's folder, or a module.")] = None
    tests: Annotated[_Texts, _repeatable("--tests", "PATH", "A folder of tests.")] = None
    gpus: Annotated[int, Option(metavar="N", min=0, help="GPUs that the tests need.")] = 0
    memory_mb: Annotated[
        int, Option(metavar="N", min=256, help="Memory for the agent and for the tests.")
    ] = 2048
    test_seconds: Annotated[
        float, Option(metavar="SECONDS", min=0.1, max=3600, help="A test that takes longer is not used.")
    ] = 10


@dataclass(kw_only=True)
class MiningOptions:
    """The options that `tasks mine` and `tasks mutate` share."""

    out: Annotated[
        Path | None, Option(metavar="DIR", help="The tasks' folder. Default: one under tasks/.")
    ] = None
    repeats: Annotated[int, Option(metavar="N", min=1, help="Runs of the solution in each audit.")] = 2
    project: ProjectOptions
    model: ModelOptions
    concurrency: TasksAtOnce = None
    recipe_options: RecipeOptions

    def job(self, count: int | None) -> "MiningSettings":
        """Return the settings of a job that stops at `count` tasks, or makes all it can if that is None."""
        from shellcamp.factory.mine.command import MiningSettings
        from shellcamp.factory.mine.options import read_overrides
        from shellcamp.models.structured_chat import uses_model

        recipe = self.recipe_options.load(self.model.overrides())
        return MiningSettings(
            out=self.out,
            recipe=recipe,
            overrides=read_overrides(asdict(self.project)),
            limit=count,
            repeats=self.repeats,
            concurrency=self.concurrency,
            with_model=uses_model(recipe, named=self.model.named, budget=self.model.budget),
            budget=self.model.budget,
        )


def mine(
    repository: _Repository,
    *,
    last: Annotated[
        int | None, Option(metavar="N", min=1, help="First-parent commits to try. Default: 300.")
    ] = None,
    span: Annotated[
        str | None, Option("--range", metavar="RANGE", help="OLDER..NEWER, or where --last ends.")
    ] = None,
    commit: Annotated[
        str | None, Option(metavar="COMMIT", help="Only this commit, against its first parent.")
    ] = None,
    pull: Annotated[
        int | None, Option("--pr", metavar="N", min=1, help="Only this pull request. REPO may be its URL.")
    ] = None,
    count: Annotated[
        int | None, Option(metavar="N", min=1, help="Tasks to make. Default: all that it can.")
    ] = None,
    options: MiningOptions,
    as_json: Json = False,
) -> None:
    """Turn a Python repository's merged changes into audited tasks. It resumes."""
    from shellcamp.factory.mine import command
    from shellcamp.factory.mine.options import ChangeChoice

    changes = ChangeChoice(last=last, span=span, commit=commit, pull=pull)
    with show_progress() as progress:
        result = command.mine(repository, changes, options.job(count), progress)
    _finish(result, as_json)


def mutate(
    repository: _Repository,
    *,
    commit: Annotated[str, Option(metavar="COMMIT", help="The commit to put bugs into.")] = "HEAD",
    count: Annotated[int, Option(metavar="N", min=1, help="Tasks to make.")] = 100,
    seed: Seed = 0,
    options: MiningOptions,
    as_json: Json = False,
) -> None:
    """Make audited tasks of bugs seeded into a Python repository. It resumes."""
    from shellcamp.factory.mine import command

    with show_progress() as progress:
        result = command.mutate(repository, commit, seed, options.job(count), progress)
    _finish(result, as_json)


def _finish(result: "MiningSummary", as_json: bool) -> None:
    """Print the result, and then fail if the host is the reason that no task was kept."""
    print_result(result, _print_yield, as_json)
    if result.fault:
        raise ShellcampError(result.fault)


def _print_yield(result: "MiningSummary") -> None:
    for outcome in result.outcomes:
        verdict = f"kept as {outcome.task}" if outcome.task else f"{outcome.reason}: {outcome.detail}"
        say(f"{outcome.candidate} {outcome.about[:70]}: {verdict}")
        for note in outcome.notes:
            say(f"  {note}")
    tried = f"{result.tried} of {result.candidates}" if result.candidates else str(result.tried)
    pace = f", at {result.seconds_per_task} s a task" if result.kept else ""
    say(f"{tried} tried, and {result.kept} sound tasks are in {result.path}{pace}")
    if result.rejected:
        say(f"Rejected: {format_counts(result.rejected.items())}")

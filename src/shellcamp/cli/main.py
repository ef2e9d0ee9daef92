"""The `shellcamp` command.

Each command imports what it needs as it starts, so that help is quick and none pays for the others.
"""

import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from shellcamp.cli import cache, examples, loop, mcp, printing, results, serve, tasks, view
from shellcamp.cli.model_options import AgentModel, BaseUrl, Tokens
from shellcamp.cli.options import (
    AgentName,
    AllowEnv,
    Attempts,
    Backend,
    Images,
    Json,
    Limit,
    NoPull,
    OfflineVerifiers,
    OneTask,
    RecipeName,
    ResultsOut,
    Rollouts,
    Sets,
    TaskGlobs,
    TaskSource,
    Tiers,
    command_group,
    evaluation_recipe,
    overrides,
    tier_override,
    with_choice,
)
from shellcamp.cli.plans import print_plan
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError, ShellcampError

_SHIPPED = ", ".join(sorted(file.stem for file in Path(__file__).parents[1].glob("recipe/shipped/*.toml")))

app = command_group("Turn a small open model into a better terminal agent, and show by how much.")
app.add_typer(tasks.app, name="tasks")
app.add_typer(cache.app, name="cache")


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        from importlib.metadata import version as package_version

        printing.say(package_version("shellcamp"))
        raise typer.Exit


@app.command()
def run(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help=f"A TOML file, or one that ships: {_SHIPPED}.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. Default: runs/RECIPE.")
    ] = None,
    sets: Sets = None,
    image: Images = None,
    sandbox: Backend = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe and print the plan.")] = False,
    smoke: Annotated[bool, typer.Option("--smoke", help="Two steps of every stage.")] = False,
    slurm: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only write a script for sbatch.")
    ] = None,
    json: Json = False,
) -> None:
    """Train and gate a model. It resumes."""
    from shellcamp.runs import run as runs
    from shellcamp.runs.plan import plan
    from shellcamp.runs.recipes import load_recipe
    from shellcamp.runs.slurm import slurm_script
    from shellcamp.runs.smoke import cut_down

    given = overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers)
    settings = load_recipe(recipe, given)
    settings = cut_down(settings) if smoke else settings
    folder = out or Path("runs", Path(recipe).stem + ("-smoke" if smoke else ""))
    if dry_run or slurm:
        planned = plan(settings, scheduled=bool(slurm))
        script = slurm_script(settings, recipe, given, folder, smoke=smoke) if slurm else ""
        if slurm and not dry_run:
            _write_job(slurm, script)
        (printing.print_json if json else print_plan)(planned)
        for warning in planned.warnings:
            printing.note(f"warning: {warning}")
        if slurm and not dry_run:
            printing.note(f"To start or resume the run: sbatch {shlex.quote(str(slurm))}")
        return
    with show_progress() as progress:
        outcome = runs.run(settings, folder, progress=progress)
    (printing.print_json if json else printing.print_outcome)(outcome)


def _write_job(file: Path, script: str) -> None:
    from shellcamp.core.files import write_atomic

    # `--slurm my.toml` is an easy slip.
    if file.exists() and not (file.is_file() and b"\n#SBATCH " in file.read_bytes()):
        raise InputError(f"--slurm {file}: exists, and is not a script for sbatch; give another name")
    write_atomic(file, script)


@app.command("eval")
def eval_command(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    agent: AgentName = None,
    model: AgentModel = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    attempts: Attempts = None,
    tier: Tiers = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Only the families of tasks.held_out_share.")
    ] = False,
    concurrency: Rollouts = None,
    out: ResultsOut = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Run an agent on tasks and report its score. It resumes."""
    from shellcamp.evals.command import evaluate

    given = overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers) | tier_override(tier)
    given = with_choice(given, globs, limit, held_out=held_out)
    settings = evaluation_recipe(recipe, given, agent, model, base_url, attempts, concurrency, tasks)
    with show_progress() as progress:
        result = evaluate(tasks, settings, out, held_out=held_out, budget=budget, progress=progress)
    (printing.print_json if json else printing.print_report)(result)
    if budget and result.unfinished:
        raise ShellcampError(
            f"{budget} tokens do not pay for the {result.unfinished} rollouts that are left; "
            "raise --budget to go on"
        )
    if result.fault:
        raise ShellcampError(f"no rollout could be scored: {result.fault}")


for command in (
    loop.loop,
    results.report,
    results.compare,
    results.export,
    view.view,
    mcp.mcp,
    serve.serve,
    examples.examples,
):
    app.command()(command)


@app.command()
def shell(
    task: OneTask,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose shell it is. Default: the task's agent user.")
    ] = None,
    solve: Annotated[bool, typer.Option("--solve", help="Run the task's solution first.")] = False,
    grade: Annotated[bool, typer.Option("--grade", help="Run the verifier afterwards.")] = False,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    recipe: RecipeName = None,
    sets: Sets = None,
) -> None:
    """Open a bash in a task's sandbox, as its agent would find it."""
    from shellcamp.bridges.shell import open_shell
    from shellcamp.runs.recipes import load_recipe

    settings = load_recipe(recipe, overrides(sets, image, sandbox, no_pull, allow_env))
    open_shell(task, settings, printing.note, user=user, solve=solve, grade=grade)


@app.command()
def doctor(json: Json = False) -> None:
    """Say what this host can do, and how to get the rest."""
    from shellcamp.runs import doctor as checks

    found = checks.doctor()
    ok = all(check.ok for check in found if check.required)
    if json:
        printing.print_json({"ok": ok, "checks": found})
    else:
        printing.print_table(("check", "", ""), [(c.name, "ok" if c.ok else "no", c.detail) for c in found])
    raise typer.Exit(0 if ok else 1)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        printing.note(printing.plain(f"warning: {record.getMessage()}"))


def main() -> None:
    logging.getLogger("shellcamp").addHandler(_Warnings())
    try:
        app(prog_name="shellcamp")
    except (ShellcampError, OSError) as error:
        printing.note(printing.plain(f"error: {error}"))
        sys.exit(2 if isinstance(error, InputError) else 1)

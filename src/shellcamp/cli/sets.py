"""`shellcamp tasks calibrate`, `split`, `overlap` and `label`."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from shellcamp.cli import set_reports
from shellcamp.cli.model_options import AgentModel, BaseUrl
from shellcamp.cli.options import (
    AgentName,
    AllowEnv,
    AtOnce,
    Attempts,
    Backend,
    Images,
    Json,
    Limit,
    NoPull,
    OfflineVerifiers,
    RecipeName,
    Rollouts,
    Seed,
    Sets,
    TaskGlobs,
    TaskSource,
    Tiers,
    choosing_recipe,
    evaluation_recipe,
    overrides,
    parse_band,
    tier_override,
    with_choice,
)
from shellcamp.cli.printing import print_json
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError

app = typer.Typer()
_ATTEMPTS = 8


@app.command()
def calibrate(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    agent: AgentName = None,
    model: AgentModel = None,
    base_url: BaseUrl = None,
    attempts: Attempts = None,
    band: Annotated[
        str, typer.Option(metavar="LOW-HIGH", help="The pass rates to select, ends included.")
    ] = "0.1-0.9",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the selected tasks to this folder.")
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The evaluation's folder, as `eval --out`. Default: one under runs/."
        ),
    ] = None,
    tier: Tiers = None,
    concurrency: Rollouts = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Measure each task's pass rate for a model, and select a band. It resumes."""
    from shellcamp.factory.sets import calibration

    if not (rates := parse_band(band)):
        raise InputError(f"--band {band!r}: give two rates from 0 to 1, the lower first, as in 0.2-0.8")
    given = {"eval.attempts": _ATTEMPTS} | overrides(
        sets, image, sandbox, no_pull, allow_env, offline_verifiers
    )
    settings = evaluation_recipe(
        recipe,
        with_choice(given | tier_override(tier), globs, limit),
        agent,
        model,
        base_url,
        attempts,
        concurrency,
    )
    with show_progress() as progress:
        result = calibration.calibrate(tasks, settings, rates, out=out, results=results, progress=progress)
    (print_json if json else set_reports.print_calibration)(result)


@app.command()
def split(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Gets a folder for each part. Default: only report.")
    ] = None,
    shares: Annotated[
        str, typer.Option(metavar="PART=WEIGHT,...", help="The parts and their weights.")
    ] = "train=8,dev=1,test=1",
    seed: Seed = 0,
    by: Annotated[
        str, typer.Option(metavar="KEY", help="The metadata that names a family, or `task` for none.")
    ] = "family",
    similarity: Annotated[
        float, typer.Option(metavar="X", help="The share of wording that makes a near-duplicate.")
    ] = 0.8,
    concurrency: AtOnce = None,
    json: Json = False,
) -> None:
    """Remove near-duplicates, and split the rest by family. It resumes."""
    from shellcamp.factory.sets import splitting

    if not 0 < similarity <= 1:
        raise InputError(f"--similarity {similarity:g}: give a share above 0 and up to 1, such as 0.8")
    key = by.strip().lower().removeprefix("metadata.")
    settings = splitting.SplitSettings(shares=parse_shares(shares), seed=seed, by=key, similarity=similarity)
    with show_progress() as progress:
        result = splitting.split(
            tasks,
            settings,
            out,
            choice=choosing_recipe(globs, limit),
            concurrency=concurrency,
            progress=progress,
        )
    (print_json if json else set_reports.print_split)(result)


def parse_shares(text: str) -> dict[str, float]:
    shares: dict[str, float] = {}
    for item in re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split() or [""]:
        found = re.fullmatch(r"([a-z0-9][\w-]{0,63})=(\d+\.?\d*|\.\d+)%?", item)
        if not found or not 0 < float(found[2]) < math.inf or found[1] in shares:
            raise InputError(
                f"--shares {text!r}: cannot use {item!r}; name each part once, with a weight above 0, "
                "as in train=90,test=10"
            )
        shares[found[1]] = float(found[2])
    return shares


@app.command()
def overlap(
    tasks: TaskSource,
    benchmark: Annotated[
        str, typer.Argument(metavar="BENCHMARK", help="A benchmark as name@version, or a folder of tasks.")
    ],
    globs: TaskGlobs = None,
    limit: Limit = None,
    words: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="The length of a run of words that counts.")
    ] = 13,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the clean tasks to this folder.")
    ] = None,
    concurrency: AtOnce = None,
    json: Json = False,
) -> None:
    """Find tasks with a canary, or a passage from a benchmark."""
    from shellcamp.factory.sets import overlap as overlaps

    with show_progress() as progress:
        result = overlaps.overlap(
            tasks,
            benchmark,
            words=words,
            out=out,
            choice=choosing_recipe(globs, limit),
            concurrency=concurrency,
            progress=progress,
        )
    (print_json if json else set_reports.print_overlaps)(result)


@app.command()
def label(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite other tools' labels too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be written.")] = False,
    concurrency: AtOnce = None,
    json: Json = False,
) -> None:
    """Write stored audits into task.toml, as Repo2RLEnv's labels."""
    from shellcamp.factory.repo2env import command as labelling

    with show_progress() as progress:
        found = labelling.label(
            tasks,
            choice=choosing_recipe(globs, limit),
            replace=replace,
            dry_run=dry_run,
            concurrency=concurrency,
            progress=progress,
        )
    if json:
        print_json({"tasks": found, "dry_run": dry_run})
    else:
        set_reports.print_labels(found, dry_run)

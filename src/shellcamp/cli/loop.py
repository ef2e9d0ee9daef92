"""`shellcamp loop`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shellcamp.cli import printing
from shellcamp.cli.model_options import BaseUrl, Tokens
from shellcamp.cli.options import AllowEnv, Backend, Images, Json, NoPull, overrides
from shellcamp.cli.progress import show_progress

if TYPE_CHECKING:
    from shellcamp.core.trials import Standing, Trial

_SHIPPED = ", ".join(sorted(file.stem for file in Path(__file__).parents[1].glob("campaign/shipped/*.toml")))


def loop(
    campaign: Annotated[
        str, typer.Argument(metavar="CAMPAIGN", help=f"A TOML file, or one that ships: {_SHIPPED}.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The campaign's folder. Default: runs/CAMPAIGN.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Stop after one trial, as for cron.")] = False,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a key; a recipe's is set.KEY. Repeatable.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model at --base-url that plans the trials.")
    ] = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    json: Json = False,
) -> None:
    """Run trials towards a goal, and keep what helps. It resumes."""
    from shellcamp.campaign import loop as rounds
    from shellcamp.campaign.settings import load_campaign
    from shellcamp.recipe.loading import parse_override

    given: dict[str, Any] = {}
    for text in sets or ():
        key, value = parse_override(text.strip().removeprefix("set."))
        given["set." * text.strip().startswith("set.") + key] = value
    given |= {f"set.{k}": v for k, v in overrides(None, image, sandbox, no_pull, allow_env).items()}
    planner = {"planner.model": model, "planner.base_url": base_url, "planner.tokens": budget}
    settings = load_campaign(campaign, given | {k: v for k, v in planner.items() if v is not None})
    file = Path(campaign).expanduser()
    folder = out or Path("runs", file.stem if file.is_file() else campaign.lower())
    with show_progress() as progress:
        standing = rounds.loop(settings, folder, once=once, progress=progress)
    if json:
        printing.print_json(standing)
    else:
        _print_standing(standing, folder)
    if standing.stop and standing.stop.reason in ("blocked", "infrastructure"):
        printing.note(f"error: stopped by {', '.join(each.name for each in standing.blockers)}")
        raise typer.Exit(1)


def _print_standing(standing: Standing, folder: Path) -> None:
    if standing.trials:
        headers = ("trial", "from", "stage", "diagnosis", "dev", "held out", "outcome", "changes")
        printing.print_table(headers, map(_row, standing.trials))
    printing.say(f"Goal: {standing.goal}")
    printing.say(standing.claim)
    for each in standing.blockers:
        printing.say(f"Blocker, {each.name}: {each.reason}. Next: {each.action}.")
    if standing.stop:
        printing.say(f"Stopped: {standing.stop.explanation}")
    if standing.checkpoint:
        printing.say(f"Checkpoint: {standing.checkpoint}")
    printing.say(f"Memory: {folder / 'memory.md'}")


def _row(trial: Trial) -> tuple[object, ...]:
    from shellcamp.campaign.notebook import changes_of

    gates = trial.gate("dev"), trial.gate("held_out")
    scores = (f"{gate.score:.3f}" if gate and gate.score is not None else "-" for gate in gates)
    what = (trial.start, trial.stage, trial.diagnosis) if trial.stage else ("-", "-", "-")
    return trial.number, *what, *scores, trial.outcome, changes_of(trial)

"""`shellcamp serve`."""

import json
from contextlib import closing
from typing import Annotated

import typer

from shellcamp.cli import printing
from shellcamp.cli.options import (
    AllowEnv,
    Backend,
    Images,
    Json,
    Limit,
    NoPull,
    OfflineVerifiers,
    RecipeName,
    Sets,
    TaskGlobs,
    TaskSource,
    Tiers,
    overrides,
    tier_override,
    with_choice,
)
from shellcamp.cli.progress import show_progress


def serve(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    port: Annotated[
        int,
        typer.Option(
            "--port", metavar="PORT", min=0, max=65535, help="The port to listen on. 0: any free one."
        ),
    ] = 8000,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. Any but loopback needs a token in $SHELLCAMP_SERVE_TOKEN.",
        ),
    ] = "127.0.0.1",
    max_connections: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Sessions at once, each with a sandbox. Default: 512."),
    ] = None,
    idle_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Seconds of silence that end a session.")
    ] = 900,
    tier: Tiers = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Offer tasks to OpenEnv's clients. Their tests and solutions stay hidden."""
    from shellcamp.bridges.server.command import Server
    from shellcamp.runs.recipes import load_for_evaluation

    def ready() -> None:
        printing.note(f"Serving {len(served)} task{'s' * (len(served) != 1)} at {server.url} until Ctrl-C.")
        if as_json:
            print(json.dumps({"url": server.url, "tasks": len(served)}), flush=True)

    given = overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers) | tier_override(tier)
    settings = load_for_evaluation(recipe, with_choice(given, globs, limit))
    with closing(Server(host, port, max_connections, idle_timeout)) as server:
        with show_progress() as progress:
            served = server.load(tasks, settings, progress)
        server.run(ready)

"""`shellcamp mcp`."""

import json
from typing import Annotated

import typer

from shellcamp.cli import printing
from shellcamp.cli.options import (
    AllowEnv,
    Backend,
    Images,
    Limit,
    NoPull,
    OfflineVerifiers,
    RecipeName,
    ResultsOut,
    Sets,
    TaskGlobs,
    TaskSource,
    overrides,
    with_choice,
)


def mcp(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port",
            metavar="PORT",
            min=0,
            max=65535,
            help="Serve HTTP on loopback, not stdio. 0: any free port.",
        ),
    ] = None,
    out: ResultsOut = None,
    client: Annotated[
        str, typer.Option(metavar="NAME", help="A name for the client in the results.")
    ] = "mcp-client",
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
) -> None:
    """Let an MCP client work on one task. Each start is a new attempt, which is graded and stored."""
    from shellcamp.bridges.mcp_session import outlive_the_client, serve_task
    from shellcamp.runs.recipes import load_for_evaluation

    def announce(url: str, token: str) -> None:
        print(json.dumps({"url": url, "token": token}), flush=True)
        printing.note("Send the token as `Authorization: Bearer TOKEN`. Ctrl-C grades the work and ends.")

    given = with_choice(overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers), globs, limit)
    settings = load_for_evaluation(recipe, given)
    if port is None:
        outlive_the_client()
    rollout, folder = serve_task(tasks, settings, out, client=client, port=port, announce=announce)
    if rollout:
        printing.note(f"{rollout.key.task}: reward {rollout.reward:g} ({rollout.stop}). Results: {folder}")
    else:
        printing.note("The client called no tool, so no rollout was stored.")

"""The commands that put a client or a person in the agent's place: `mcp`, `serve` and `shell`."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shellcamp.cli.options import (
    Json,
    OneTask,
    RecipeOptions,
    ResultsFolder,
    TaskSetOptions,
    TaskSource,
    Tiers,
    join_tiers,
    only_given,
)
from shellcamp.cli.printing import note, print_json
from shellcamp.cli.progress import show_progress

if TYPE_CHECKING:
    from shellcamp.bridges.mcp_session import McpAddress
    from shellcamp.bridges.server.command import ServedTasks


def mcp(
    tasks: TaskSource,
    *,
    port: Annotated[
        int | None,
        Option(
            "--port",
            metavar="PORT",
            min=0,
            max=65535,
            help="Serve HTTP on loopback, not stdio. 0: any free port.",
        ),
    ] = None,
    out: ResultsFolder = None,
    client: Annotated[
        str, Option(metavar="NAME", help="A name for the client in the results.")
    ] = "mcp-client",
    options: TaskSetOptions,
) -> None:
    """Let an MCP client work on one task. Each start is a new attempt, which is graded and stored."""
    from shellcamp.bridges.mcp_session import outlive_the_client, serve_task
    from shellcamp.runs.recipes import load_for_evaluation

    recipe = load_for_evaluation(options.recipe, options.overrides(), resuming=out)
    if port is None:  # Over stdio, the client has started this process and will kill it.
        outlive_the_client()
    rollout, folder = serve_task(tasks, recipe, out, client=client, port=port, announce=_announce_mcp)
    if rollout:
        note(f"{rollout.key.task}: reward {rollout.reward:g} ({rollout.stop}). Results: {folder}")
    else:
        note("The client called no tool, so no rollout was stored.")


def _announce_mcp(address: "McpAddress") -> None:
    print_json(address)
    note("Send the token as `Authorization: Bearer TOKEN`. Ctrl-C grades the work and ends.")


def serve(
    tasks: TaskSource,
    *,
    port: Annotated[
        int,
        Option("--port", metavar="PORT", min=0, max=65535, help="The port to listen on. 0: any free one."),
    ] = 8000,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Any but loopback needs a token in $SHELLCAMP_SERVE_TOKEN.",
        ),
    ] = "127.0.0.1",
    max_connections: Annotated[
        int | None, Option(metavar="N", min=1, help="Sessions at once, each with a sandbox. Default: 512.")
    ] = None,
    idle_timeout: Annotated[
        float, Option(metavar="SECONDS", help="Seconds of silence that end a session.")
    ] = 900,
    tiers: Tiers = None,
    options: TaskSetOptions,
    as_json: Json = False,
) -> None:
    """Offer tasks to OpenEnv's clients. Their tests and solutions stay hidden."""
    from shellcamp.bridges.server.command import TaskServer
    from shellcamp.runs.recipes import load_for_evaluation

    overrides = options.overrides() | only_given({"tasks.tiers": join_tiers(tiers)})
    recipe = load_for_evaluation(options.recipe, overrides)
    with closing(TaskServer(host, port, max_connections, idle_timeout)) as server:
        with show_progress() as progress:
            served = server.load(tasks, recipe, progress)
        server.run(ready=lambda: _announce_server(served, as_json))


def _announce_server(served: "ServedTasks", as_json: bool) -> None:
    noun = "task" if served.tasks == 1 else "tasks"
    note(f"Serving {served.tasks} {noun} at {served.url} until Ctrl-C.")
    if as_json:
        print_json(served)


def shell(
    task: OneTask,
    *,
    user: Annotated[
        str | None, Option(metavar="NAME", help="Whose shell it is. Default: the task's agent user.")
    ] = None,
    solve: Annotated[bool, Option("--solve", help="Run the task's solution first.")] = False,
    grade: Annotated[bool, Option("--grade", help="Run the verifier afterwards.")] = False,
    options: RecipeOptions,
) -> None:
    """Open a bash in a task's sandbox, as its agent would find it."""
    from shellcamp.bridges.shell import open_shell

    open_shell(task, options.load(), note, user=user, solve=solve, grade=grade)

"""`mcp`: an MCP client in the agent's place, for one attempt at one task."""

import asyncio
import itertools
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from shellcamp.agents.external_client import ExternalClientAgent
from shellcamp.agents.mcp import require_mcp
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import no_progress
from shellcamp.core.records import Key, Rollout
from shellcamp.core.task import Record, Task
from shellcamp.evals.identity import default_folder
from shellcamp.evals.rollouts import roll_out_and_report
from shellcamp.recipe import ModelSettings, Recipe
from shellcamp.recipe.tasks import Selection
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, read_manifest
from shellcamp.tasks.discover import load_set
from shellcamp.tasks.selection import choose

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LINGER_SECONDS = 1
"""After the grade, for a client that is still taking its leave."""


class McpAddress(Record):
    """Where a client reaches the task over HTTP, and the bearer token that it must send."""

    url: str
    token: str


def outlive_the_client() -> None:
    """Go on in a child of its own session, since a client kills its server seconds after it leaves.

    The parent passes on signals and the exit status. Call this before any thread starts.
    """
    if not (child := os.fork()):
        os.setsid()
        return
    for number in _STOPS:
        signal.signal(number, lambda number, _: os.kill(child, number))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)


def serve_task(
    source: str,
    recipe: Recipe,
    out: Path | None,
    *,
    client: str,
    port: int | None,
    announce: Callable[[McpAddress], None],
) -> tuple[Rollout | None, Path]:
    """Over stdio, unless there is a `port`; then `announce` gets the URL and the token.

    There is no rollout if the client called no tool. The folder is one for all the tasks of `source`.
    """
    require_mcp()
    tasks = load_set(source, recipe.tasks.openenv)
    chosen = _chosen(tasks, recipe.selection, source)
    with closing(Runner(_for_a_client(recipe, client))) as runner:
        (task,) = runner.admit([chosen])
        tasks = runner.admit(tasks, build=False) if len(tasks) > 1 else [task]
        folder = out or default_folder(Path(source), tasks, runner.recipe, {})
        store = RolloutStore(folder / "rollouts")
        keys = (Key(task=task.name, attempt=number) for number in itertools.count())
        key = next(key for key in keys if not (old := store.get(key)) or old.reward is None)
        before = read_manifest(folder).settings.get("eval.attempts", 1) if (folder / MANIFEST).exists() else 1
        attempts = runner.recipe.eval.model_copy(update={"attempts": max(before, key.attempt + 1)})
        runner.recipe = runner.recipe.model_copy(update={"eval": attempts})

        async def attend() -> bool:
            visitor = ExternalClientAgent(runner.recipe.agent_for(task.kind))
            runner.agents = dict.fromkeys(runner.agents, visitor)
            work = roll_out_and_report(tasks, runner, nullcontext(visitor), {}, folder, no_progress, only=key)
            return await _attend(visitor, asyncio.create_task(work), port, announce)

        if not asyncio.run(attend()):
            return None, folder
    if not (rollout := store.get(key)) or rollout.error:
        kind = InputError if rollout and rollout.error_kind == "task" else ShellcampError
        raise kind(f"{task.name} was not graded: {rollout.error if rollout else 'nothing was stored'}")
    return rollout, folder


def _chosen(tasks: Sequence[Task], selection: Selection, source: str) -> Task:
    """Return the one task that is selected. A task's whole name wins over other matches."""
    chosen = choose(tasks, selection, source)
    chosen = [task for task in chosen if (task.name,) == selection.select] or chosen
    if len(chosen) > 1:
        raise InputError(f"{source}: holds {len(chosen)} tasks; name one, such as --task {chosen[0].name}")
    return chosen[0]


def _for_a_client(recipe: Recipe, client: str) -> Recipe:
    """A client cannot be asked to start again, so there are no retries."""
    kinds = {kind: keys | {"name": "mcp"} for kind, keys in recipe.agent.kinds.items()}
    changes = {
        "agent": recipe.agent.model_copy(update={"name": "mcp", "kinds": kinds}),
        "model": ModelSettings(name=client),
        "rollout": recipe.rollout.model_copy(update={"retries": 0}),
        "vllm": None,
    }
    return recipe.model_copy(update=changes)


async def _attend(
    visitor: ExternalClientAgent,
    rollout: "asyncio.Task[object]",
    port: int | None,
    announce: Callable[[McpAddress], None],
) -> bool:
    """Whether the rollout ran to its end."""
    from shellcamp.environments.mcp_server import serve_http, serve_stdio

    stop = asyncio.Event()
    for number in _STOPS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    rollout.add_done_callback(lambda _: visitor.close())
    stopped = asyncio.create_task(stop.wait())
    try:
        await _first(rollout, stopped, asyncio.create_task(visitor.ready.wait()))
        if visitor.ready.is_set() and port is None:
            await _first(stopped, asyncio.create_task(serve_stdio(visitor)))
        elif visitor.ready.is_set() and port is not None:
            async with serve_http(visitor, port=port) as endpoint:
                announce(McpAddress(url=endpoint.url, token=endpoint.token))
                await _first(stopped, rollout)
                await asyncio.wait([stopped], timeout=_LINGER_SECONDS)
    finally:
        visitor.leave()
        if not visitor.used:  # Clients start a server just to list its tools, which must not count as a zero.
            rollout.cancel()
        with suppress(asyncio.CancelledError):
            await rollout
    return not rollout.cancelled()


async def _first(*tasks: "asyncio.Task[object]") -> None:
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()

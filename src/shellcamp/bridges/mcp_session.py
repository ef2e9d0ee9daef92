"""`shellcamp mcp` lets an MCP client take the agent's place, for one attempt at one task.

MCP is the Model Context Protocol, by which a program such as a coding assistant calls a server's tools. The
attempt is an ordinary evaluation, whose agent passes on the client's calls. So the usual limits hold, and the
rollout is stored and graded like any other.
"""

import asyncio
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

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LINGER_SECONDS = 1
"""How long the HTTP server stays up after the grading, for a client that is still disconnecting."""


class McpAddress(Record):
    """Where a client reaches the task over HTTP, and the bearer token that it must send."""

    url: str
    token: str


def outlive_the_client() -> None:
    """Fork, and return only in the child, which gets a process session of its own (`setsid`).

    A client kills its server seconds after it disconnects, and grading may take longer. The child survives
    that and finishes the grading. The parent waits, passes stop signals on to the child, and exits with the
    child's status. Call this before any thread starts.
    """
    child = os.fork()
    if child == 0:
        os.setsid()
        return
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda number, _: os.kill(child, number))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)  # As in a shell, signal N gives the status 128 + N.


def serve_task(
    source: str,
    recipe: Recipe,
    out: Path | None,
    *,
    client: str,
    port: int | None,
    announce: Callable[[McpAddress], None],
) -> tuple[Rollout | None, Path]:
    """Serve one task of `source` to a client, and return the rollout and the folder that stores it.

    `source` names tasks as the command line does, and the recipe must select just one of them. `out` is the
    folder, and by default all tasks of `source` share one. `client` is stored as the name of the model.

    Without a `port`, the client is served over stdio. With one it is served over HTTP, and `announce` is
    called with the URL and the token. The rollout is None if the client called no tool.
    """
    require_mcp()
    tasks = load_set(source, recipe.tasks.openenv)
    chosen = _choose_one(tasks, recipe.selection, source)
    with closing(Runner(_recipe_for_client(recipe, client))) as runner:
        (task,) = runner.admit([chosen])
        tasks = runner.admit(tasks, build=False) if len(tasks) > 1 else [task]
        folder = out or default_folder(Path(source), tasks, runner.recipe, {})
        store = RolloutStore(folder / "rollouts")
        key = _next_attempt(store, task)
        attempts = max(_stored_attempts(folder), key.attempt + 1)
        eval_settings = runner.recipe.eval.model_copy(update={"attempts": attempts})
        runner.recipe = runner.recipe.model_copy(update={"eval": eval_settings})

        async def play() -> bool:
            agent = ExternalClientAgent(runner.recipe.agent_for(task.kind))
            runner.agents = dict.fromkeys(runner.agents, agent)
            work = roll_out_and_report(tasks, runner, nullcontext(agent), {}, folder, no_progress, only=key)
            return await _serve_client(agent, asyncio.create_task(work), port, announce)

        if not asyncio.run(play()):
            return None, folder
    rollout = store.get(key)
    if not rollout:
        raise ShellcampError(f"{task.name} was not graded: nothing was stored")
    if rollout.error:
        error_type = InputError if rollout.error_kind == "task" else ShellcampError
        raise error_type(f"{task.name} was not graded: {rollout.error}")
    return rollout, folder


def _next_attempt(store: RolloutStore, task: Task) -> Key:
    """Return the key of the task's first attempt that has no verdict yet."""
    attempt = 0
    while True:
        key = Key(task=task.name, attempt=attempt)
        stored = store.get(key)
        if not stored or stored.reward is None:
            return key
        attempt += 1


def _stored_attempts(folder: Path) -> int:
    """Return the number of attempts for each task that the folder has been set to so far."""
    if not (folder / MANIFEST).exists():
        return 1
    attempts: int = read_manifest(folder).settings.get("eval.attempts", 1)
    return attempts


def _choose_one(tasks: Sequence[Task], selection: Selection, source: str) -> Task:
    """Return the one task that is selected. A task's whole name wins over other matches."""
    chosen = choose(tasks, selection, source)
    chosen = [task for task in chosen if (task.name,) == selection.select] or chosen
    if len(chosen) > 1:
        raise InputError(f"{source}: holds {len(chosen)} tasks; name one, such as --task {chosen[0].name}")
    return chosen[0]


def _recipe_for_client(recipe: Recipe, client: str) -> Recipe:
    """Name the client as the model, and turn retries off, since a client cannot be asked to start again."""
    kinds = {kind: keys | {"name": "mcp"} for kind, keys in recipe.agent.kinds.items()}
    changes = {
        "agent": recipe.agent.model_copy(update={"name": "mcp", "kinds": kinds}),
        # No model runs here. A fixed precision lets the folder resume on every machine.
        "model": ModelSettings(name=client, dtype="float32"),
        "rollout": recipe.rollout.model_copy(update={"retries": 0}),
        "vllm": None,
    }
    return recipe.model_copy(update=changes)


async def _serve_client(
    agent: ExternalClientAgent,
    rollout: "asyncio.Task[object]",
    port: int | None,
    announce: Callable[[McpAddress], None],
) -> bool:
    """Serve the client until it leaves or a signal comes. Tell whether the rollout ran to its end."""
    from shellcamp.environments.mcp_server import serve_http, serve_stdio

    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    rollout.add_done_callback(lambda _: agent.close())
    stopped = asyncio.create_task(stop.wait())
    try:
        await _wait_for_any(rollout, stopped, asyncio.create_task(agent.ready.wait()))
        if agent.ready.is_set() and port is None:
            await _wait_for_any(stopped, asyncio.create_task(serve_stdio(agent)))
        elif agent.ready.is_set() and port is not None:
            async with serve_http(agent, port=port) as endpoint:
                announce(McpAddress(url=endpoint.url, token=endpoint.token))
                await _wait_for_any(stopped, rollout)
                await asyncio.wait([stopped], timeout=_LINGER_SECONDS)
    finally:
        agent.leave()
        # A client may start a server just to list its tools. That rollout is cancelled, or it would score 0.
        if not agent.used:
            rollout.cancel()
        with suppress(asyncio.CancelledError):
            await rollout
    return not rollout.cancelled()


async def _wait_for_any(*tasks: "asyncio.Task[object]") -> None:
    """Wait until one of the tasks ends, and raise its exception if it has one."""
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()

"""`shell`: a person in the agent's place."""

import asyncio
from collections.abc import Callable
from contextlib import closing

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import no_progress
from shellcamp.environments.maker import Environments
from shellcamp.environments.terminal.environment import TerminalEnvironment
from shellcamp.recipe import Recipe
from shellcamp.tasks.discover import load_local


def open_shell(
    source: str, recipe: Recipe, say: Callable[[str], None], *, user: str | None, solve: bool, grade: bool
) -> None:
    """With `grade`, each step of the task gets a shell in turn."""

    async def work(environment: TerminalEnvironment) -> None:
        try:
            await environment.start()
            while True:
                say(
                    "\n".join(
                        [*(f"warning: {each}" for each in environment.warnings), environment.instruction]
                    )
                )
                if solve:
                    say((await environment.solve()).output)
                await environment.interact(user)
                if not grade:
                    return
                scores = await environment.grade()
                say("\n".join([scores[0].explanation, *(f"{each.name}: {each.value}" for each in scores)]))
                say("\n".join(f"tampering: {each}" for each in environment.tampering))
                if not await environment.next_step():
                    return
        finally:
            await environment.close()

    tasks = load_local(source)
    if not (terminal := [task for task in tasks if task.kind == "terminal"]):
        raise InputError(
            f"{source}: a task of the kind {tasks[0].kind!r} has no shell; "
            "try it with `shellcamp eval --agent oracle`, or from an MCP client with `shellcamp mcp`"
        )
    if len(tasks) > 1:
        raise InputError(f"{source}: holds {len(tasks)} tasks; name one, such as {terminal[0].path}")
    with closing(Environments(recipe.sandbox, recipe.rollout.reward_key)) as environments:
        (task,) = environments.admit(tasks, build=True, progress=no_progress)
        if task.refusal:
            raise InputError(task.refusal)
        asyncio.run(work(TerminalEnvironment(task, environments)))

"""`shellcamp shell` puts a person in the agent's place, at a shell in the task's sandbox."""

import asyncio
from collections.abc import Callable
from contextlib import closing

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import no_progress
from shellcamp.core.task import Task
from shellcamp.environments.kind import offers
from shellcamp.environments.maker import Environments
from shellcamp.environments.terminal.environment import local_terminal
from shellcamp.recipe import Recipe
from shellcamp.rollout.episode import Episode
from shellcamp.tasks.discover import load_local


def open_shell(
    source: str, recipe: Recipe, say: Callable[[str], None], *, user: str | None, solve: bool, grade: bool
) -> None:
    """Open a shell in the one task of `source`, and show the instruction by calling `say`.

    The shell runs as `user`, if that is given. With `solve`, the task's solution runs first. With `grade`,
    the work is graded when the shell ends. If the task has further instructions, which are called its steps,
    each then gets a shell in turn.
    """

    async def play(task: Task, environments: Environments) -> None:
        was_graded = False
        async with Episode(task, environments) as episode:
            while not episode.done:
                terminal = local_terminal(episode.environment)
                assert terminal, "the task offers a sandbox"
                say("\n".join([*(f"warning: {text}" for text in terminal.warnings), terminal.instruction]))
                if solve:
                    say((await terminal.solve()).output)
                await terminal.interact(user)
                if not grade:
                    break
                step = episode.step
                await episode.hand_in()
                was_graded = episode.step > step
                if was_graded:
                    values = [f"{score.name}: {score.value}" for score in episode.scores]
                    say("\n".join([episode.scores[0].explanation, *values]))
                    say("\n".join(f"tampering: {finding}" for finding in terminal.tampering))
        # A person can read any scores, so it is no fault here if none of them is the reward.
        if episode.exception and not was_graded:
            raise episode.exception

    tasks = load_local(source)
    with_sandbox = [task for task in tasks if offers(task, "sandbox")]
    if not with_sandbox:
        raise InputError(
            f"{source}: a task of the kind {tasks[0].kind!r} has no shell; "
            "try it with `shellcamp eval --agent oracle`, or from an MCP client with `shellcamp mcp`"
        )
    if len(tasks) > 1:
        raise InputError(f"{source}: holds {len(tasks)} tasks; name one, such as {with_sandbox[0].path}")
    with closing(Environments(recipe.sandbox, recipe.rollout.reward_key)) as environments:
        (task,) = environments.admit(tasks, build=True, progress=no_progress)
        if task.refusal:
            raise InputError(task.refusal)
        asyncio.run(play(task, environments))

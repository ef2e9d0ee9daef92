"""Run the rollouts of an evaluation into its folder, or go on with those that the folder lacks.

Afterwards the floor is recorded, which is the score of always giving the commonest answer.
"""

import hashlib
import inspect
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

from shellcamp.agents.keys import need_among_agents
from shellcamp.core.addresses import public_url
from shellcamp.core.concurrency import gather
from shellcamp.core.protocols import Agent, Progress
from shellcamp.core.records import Key
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.evals.identity import (
    EVAL_SECTIONS,
    evaluation_settings,
    own_code_digests,
)
from shellcamp.evals.label import label_reasons
from shellcamp.evals.report import Report, report
from shellcamp.evals.results import FLOOR, Floor
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.recorder import Responder
from shellcamp.recipe import AgentSettings, Recipe
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.section import Milestone
from shellcamp.rollout.runner import Runner
from shellcamp.store.documents import write_document
from shellcamp.store.folder import locked
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, StoredResults, begin, task_entries
from shellcamp.tasks.checkouts import checkout_of


async def roll_out_and_report(
    tasks: Sequence[Task],
    runner: Runner,
    model: AbstractAsyncContextManager[Responder | None],
    identity: Mapping[str, str],
    folder: Path,
    progress: Progress,
    stage: str = "eval",
    only: Key | None = None,
    contamination: Sequence[str] = (),
    sources: Mapping[str, str] | None = None,
    task_source: str | Path = "",
) -> Report:
    """Run the rollouts that `folder` lacks, with the recipe of `runner`, and report on the folder.

    - `model` is a context manager, which is entered only if a rollout is left to run.
    - `identity` is what `model_identity` returned for that model.
    - `stage` is the title under which progress is shown.
    - `only` is the key of a single rollout to run. The others are then left for a later call.
    - `contamination` has the reasons, if any, why the model may have been trained on these tasks.
    - `sources` is what `own_code_digests` gave when the user's code was loaded, if that was earlier.
    - `task_source` is where the tasks were read from, which is stored for `regrade`.
    """
    recipe = runner.recipe
    store = RolloutStore(folder / "rollouts")
    checkout = checkout_of(tasks)
    agents = [runner.agents[kind] for kind in {task.kind for task in tasks}]
    manifest = Manifest(
        kind="eval",
        settings=evaluation_settings(recipe) | dict(identity),
        tasks=task_entries(tasks),
        task_source=_lasting_name(task_source),
        benchmark=checkout.name if checkout else None,
        scaffold=_scaffold_digest(agents),
        scaffold_is_own=not any(type(agent).__module__.startswith("shellcamp.") for agent in agents),
        sources=dict(own_code_digests(recipe, EVAL_SECTIONS) if sources is None else sources),
        label_reasons=tuple(dict.fromkeys((*label_reasons(tasks, recipe, checkout), *contamination))),
    )
    with locked(folder):
        scored = {Key(task=row.task, attempt=row.attempt) for row in store.rows() if row.reward is not None}
        milestones = tuple(Milestone) if scored else ()
        settled = {key.task for key in scored}
        begin(folder, manifest, StoredResults(milestones, settled, partial(_is_unused, recipe)))
        left = []
        for task in tasks:
            for attempt in range(recipe.eval.attempts):
                key = Key(task=task.name, attempt=attempt)
                if key not in scored and only in (None, key):
                    left.append((task, key))
        total = len(tasks) * recipe.eval.attempts
        done = total - len(left)

        async def run(task: Task, key: Key, responder: Responder | None) -> None:
            nonlocal done
            with suppress(BudgetSpent):  # The report counts the rollout as unfinished.
                await runner.run(task, key, responder, store)
                done += 1
                progress(stage, done, total)

        progress(stage, done, total)
        if left:
            async with model as responder:
                await gather(run(task, key, responder) for task, key in left)
        if only is None:
            await _record_floor(tasks, runner, folder)
        return report(folder)


def _lasting_name(source: str | Path) -> str:
    """Name a source of tasks so that it is found from any directory, and holds no password."""
    if source and os.path.exists(os.path.expanduser(source)):
        return str(Path(source).expanduser().resolve())
    return public_url(str(source))


def _is_unused(recipe: Recipe, key: str) -> bool:
    """Tell whether nothing in the recipe reads a key."""
    return bool(find_setting(key).unmet_needs(recipe) or need_among_agents(recipe, key))


def _scaffold_digest(agents: Iterable[Agent]) -> str:
    """Digest the source files of the agents' classes, which are the scaffold around the model.

    The result is empty if one of the classes has no source file.
    """
    with suppress(OSError, TypeError):
        files = sorted({Path(inspect.getfile(type(agent))) for agent in agents})
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    return ""


async def _record_floor(tasks: Sequence[Task], runner: Runner, folder: Path) -> None:
    """Write the floor of these tasks into their evaluation's folder, if any of them has an answer."""
    known = (kind_of(task).true_answer(task) for task in tasks)
    answers = [answer for answer in known if answer is not None]
    answers += await _answers_of_solutions(tasks, runner, folder)
    counts = Counter(" ".join(answer.lower().split()) for answer in answers)
    if counts:
        answer, count = counts.most_common(1)[0]
        write_document(folder / FLOOR, Floor(answer=answer, score=count / len(tasks)).model_dump())


async def _answers_of_solutions(tasks: Sequence[Task], runner: Runner, folder: Path) -> list[str]:
    """Return the right answers of the terminal tasks that ask for one.

    Only a task's solution knows its answer, so the `oracle` agent, which runs solutions, is run on each.
    """
    answered = [task for task in tasks if task.wants_answer and not task.refusal]
    if not answered:
        return []
    oracle = runner.with_agent(runner.recipe.model_copy(update={"agent": AgentSettings(name="oracle")}))
    store = RolloutStore(folder / "oracle-rollouts")
    rollouts = await gather(oracle.run(task, Key(task=task.name), None, store) for task in answered)
    return [rollout.last_result.output for rollout in rollouts if rollout.passed and rollout.last_result]

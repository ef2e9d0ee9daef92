"""Run an agent on a set of tasks into a folder, or go on with what the folder lacks."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from shellcamp.agents.command import with_digest
from shellcamp.agents.keys import need_among_agents
from shellcamp.core.concurrency import gather
from shellcamp.core.own_code import source_digest
from shellcamp.core.plugins import load_object
from shellcamp.core.protocols import Agent, Progress
from shellcamp.core.records import Key
from shellcamp.core.task import Task
from shellcamp.evals.floor import record_floor
from shellcamp.evals.label import label_reasons
from shellcamp.evals.report import Report, report
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.chat_connection import public_url
from shellcamp.models.recorder import Responder
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import code_references, find_setting, flatten
from shellcamp.recipe.section import Mark, Milestone
from shellcamp.rollout.runner import Runner
from shellcamp.store.folder import locked
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, StoredResults, TaskEntry, begin, task_entry
from shellcamp.tasks.checkouts import checkout_of

EVAL_SECTIONS = {name for name in Recipe.model_fields if find_setting(name).has(Mark.EVALUATED)}
"""The parts of a recipe that can decide the score of an evaluation."""


def stored_settings(recipe: Recipe, sections: set[str] | None = None) -> dict[str, Any]:
    """Return the settings as a folder stores them: by dotted keys, with digests and without credentials."""
    settings = flatten(recipe.model_dump(mode="json", include=sections))
    for key, value in settings.items():
        setting = find_setting(key)
        if setting.has(Mark.FILES):
            settings[key] = list(map(with_digest, value))
        # In a free table, such as `model.extra_body`, only its name shows that an entry is a URL.
        elif isinstance(value, str) and (setting.has(Mark.URL) or key.endswith("_url")):
            settings[key] = public_url(value)
    if recipe.sandbox.is_on_harbor and "sandbox.backend" in settings:
        options = json.dumps(recipe.sandbox.options, sort_keys=True, default=str)
        settings["sandbox.options"] = _secret_digest(options)
    return settings


@cache
def _secret_digest(text: str) -> str:
    """Digest text that may hold a password. The hash is slow, so that guessing the text is costly."""
    return "digest " + hashlib.pbkdf2_hmac("sha256", text.encode(), b"shellcamp", 100_000, 8).hex()


def evaluation_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that an evaluation stores. Of `[tasks]` only the tiers count, if they are set."""
    tiers = {"tasks.tiers": list(recipe.tasks.tiers)} if recipe.tasks.tiers else {}
    return stored_settings(recipe, EVAL_SECTIONS) | tiers


def own_code(recipe: Recipe, sections: set[str] | None = None) -> dict[str, str]:
    """Return a digest for each setting that names code of the user's own."""
    digests = {}
    for key, references in code_references(recipe, sections).items():
        for reference in references:
            load_object(key, reference)
        digests[key] = "".join(map(source_digest, references))
    return digests


def _is_unused(recipe: Recipe, key: str) -> bool:
    return bool(find_setting(key).unmet_needs(recipe) or need_among_agents(recipe, key))


def task_entries(tasks: Sequence[Task]) -> dict[str, TaskEntry]:
    """Return the manifest's entry for each task, by its name."""
    return {task.name: task_entry(task) for task in tasks}


def _scaffold(agents: Iterable[Agent]) -> str:
    with suppress(OSError, TypeError):  # One has no source file.
        files = sorted({Path(inspect.getfile(type(agent))) for agent in agents})
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    return ""


async def evaluate_tasks(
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
) -> Report:
    """Run the rollouts that the folder lacks, and report on it.

    `model` is entered only if there is work left, and `identity` says which weights it has.
    With `only`, the other rollouts are left for later. `contamination` has the label's reasons that lie in
    the model's training. `sources` is what `own_code` gave when the code was loaded, if that was earlier.
    """
    recipe, store = runner.recipe, RolloutStore(folder / "rollouts")
    checkout = checkout_of(tasks)
    agents = [runner.agents[kind] for kind in {task.kind for task in tasks}]
    manifest = Manifest(
        kind="eval",
        settings=evaluation_settings(recipe) | dict(identity),
        tasks=task_entries(tasks),
        benchmark=checkout.name if checkout else None,
        scaffold=_scaffold(agents),
        scaffold_is_own=not any(type(agent).__module__.startswith("shellcamp.") for agent in agents),
        sources=dict(own_code(recipe, EVAL_SECTIONS) if sources is None else sources),
        label_reasons=(*label_reasons(tasks, recipe, checkout), *contamination),
    )
    with locked(folder):
        scored = {rollout.key for rollout in store if rollout.reward is not None}
        milestones = tuple(Milestone) if scored else ()
        settled = {key.task for key in scored}
        begin(folder, manifest, StoredResults(milestones, settled, partial(_is_unused, recipe)))
        wanted = [
            (task, Key(task=task.name, attempt=n)) for task in tasks for n in range(recipe.eval.attempts)
        ]
        left = [(task, key) for task, key in wanted if key not in scored and only in (None, key)]
        done = len(wanted) - len(left)

        async def run(task: Task, key: Key, responder: Responder | None) -> None:
            nonlocal done
            with suppress(BudgetSpent):  # The report counts the rollout as unfinished.
                await runner.run(task, key, responder, store)
                done += 1
                progress(stage, done, len(wanted))

        progress(stage, done, len(wanted))
        if left:
            async with model as responder:
                await gather(run(task, key, responder) for task, key in left)
        if only is None:
            await record_floor(tasks, runner, folder)
        return report(folder)

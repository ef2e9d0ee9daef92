"""Collect the data for distillation, which is rejection sampling followed by supervised training.

A teacher tries each task, or without one the model itself does. The verified successes become examples. The
model's own keep the ids that it sampled. A teacher's are rendered anew from their messages, as the student
would have seen them, so the teacher may have any tokenizer and its hint stays out.
"""

import asyncio
from collections.abc import Iterator, Sequence

from shellcamp.agents.spec import cannot_answer, lacking_ability
from shellcamp.core.concurrency import gather
from shellcamp.core.protocols import Progress
from shellcamp.core.records import Example, Key, Rollout
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.engine.chat import Chat
from shellcamp.formats.conversations import UNSCORED, Origin, flaw_of, from_rollout, reply_flaw
from shellcamp.models.budget import Budget, BudgetedResponder, BudgetSpent, check_budget
from shellcamp.models.recorder import Responder
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_teacher
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.train.examples import to_examples
from shellcamp.train.hints import TeacherResponder, hint_for, quotes_hint
from shellcamp.train.transcripts import transcribe
from shellcamp.train.turns import flawed_turns

UNPAID = "is beyond distill.budget"
"""The reason why an attempt was not made, or not finished."""
_BUDGET = "budget.json"
"""The file in the stage's folder that counts the tokens of `distill.budget`."""
_STARTED_PER_SLOT = 2
"""How many attempts are under way for each slot of `rollout.concurrency`. The spare ones get their images."""


class DistillAttempts:
    """The attempts of `[distill]` at `tasks`, which lie in the stage's `store`. `chat` is the student's."""

    def __init__(self, recipe: Recipe, tasks: Sequence[Task], chat: Chat, store: StageStore) -> None:
        assert recipe.distill
        self.tasks = tasks
        self._recipe = recipe
        self._settings = recipe.distill
        self._chat = chat
        self._store = store
        self._places = {task.name: place for place, task in enumerate(tasks)}

    def are_complete(self) -> bool:
        """Tell whether no attempt is left to run."""
        return all(next(self._missing(task), None) is None for task in self.tasks)

    async def run(self, runner: Runner, responder: Responder, progress: Progress) -> None:
        """Roll out the attempts that have no score yet, until `distill.budget` is spent.

        `responder` is the model that attempts the tasks. Nothing is returned, since the rollouts may not all
        fit in memory.
        """
        recipe, settings = self._recipe, self._settings
        if settings.budget:
            responder = BudgetedResponder(responder, Budget(settings.budget, self._store.folder / _BUDGET))
        attempting = for_teacher(recipe)
        runners = {
            phase: runner.with_agent(attempting.model_copy(update={"agent": recipe.agent_table(phase)}))
            for phase in ("train", *recipe.distill_phases)
        }
        # Attempts wait here in turn, so a teacher tries every task once before it tries any again.
        under_way = asyncio.Semaphore(_STARTED_PER_SLOT * recipe.rollout.concurrency)
        done = 0

        async def attempt(task: Task, number: int, model: Responder) -> bool:
            """Run one attempt, and tell whether the budget paid for it."""
            key = Key(task=task.name, attempt=number)
            async with under_way:
                try:
                    check_budget(model)
                    await runners[self._phase(task, number)].run(task, key, model, self._store.rollouts)
                except BudgetSpent:
                    return False
            return True

        async def attempt_task(task: Task) -> None:
            nonlocal done
            if recipe.teacher:
                hint = hint_for(task, recipe.teacher)
                teacher = TeacherResponder(
                    responder, hint, student_has_tools=self._chat.renderer.native_tools
                )
                for number in self._missing(task):
                    if not await attempt(task, number, teacher):
                        break
            else:
                await gather(attempt(task, number, responder) for number in self._missing(task))
            done += 1
            progress("distill tasks", done, len(self.tasks))

        progress("distill tasks", done, len(self.tasks))
        await gather(map(attempt_task, self.tasks))

    def examples(self, task: Task, tally: Tally, *, every_reply: bool = False) -> Iterator[Example]:
        """Yield the examples of a task's first `distill.per_task` distinct successes.

        Without that cap, the easiest tasks would make up most of the data. `tally` counts the other attempts,
        by the reason why they are dropped. A flawed turn stays in its example but is not trained on, unless
        `every_reply` is set.
        """
        settings = self._settings
        kept: list[list[tuple[int, ...]]] = []
        successes = 0
        for number in range(settings.attempts):
            if self._has_enough(successes):
                return
            tally.read += 1
            place = f"{task.name}, attempt {number}"
            rollout = self._store.rollouts.get(Key(task=task.name, attempt=number))
            if rollout is None and settings.budget:
                tally.drop(UNPAID, place)
                continue
            if rollout is None or rollout.error:
                tally.drop(UNSCORED, f"{place}: {rollout.error if rollout else 'its file is gone'}")
                continue
            skip = set() if every_reply else self._context_only(task, rollout)
            if reason := self._why_no_success(rollout, skip):
                tally.drop(reason, place)
                continue
            successes += 1
            examples = self._render(rollout, skip, place, tally)
            ids = [example.ids for example in examples]
            if not examples:
                continue
            if ids in kept:
                tally.drop("repeats another success", place)
            elif len(kept) == settings.per_task:
                tally.drop("is beyond distill.per_task", place)
            else:
                kept.append(ids)
                yield from examples

    def _missing(self, task: Task) -> Iterator[int]:
        """Yield the number of each attempt to run. Run a teacher's attempt before asking for the next."""
        successes = 0
        for number in range(self._settings.attempts):
            if self._has_enough(successes):
                return
            key = Key(task=task.name, attempt=number)
            rollout = self._store.rollouts.get(key)
            if rollout is None or rollout.reward is None:
                yield number
                rollout = self._store.rollouts.get(key)
            if rollout and not self._why_no_success(rollout, self._context_only(task, rollout)):
                successes += 1

    def _has_enough(self, successes: int) -> bool:
        """Tell whether a task needs no further attempt. Only a teacher stops early, since it costs more."""
        return self._recipe.teacher is not None and successes >= self._settings.per_task

    def _phase(self, task: Task, number: int) -> str:
        """Return the recipe's phase for an attempt: the next of `distill.agents` that can take the task."""
        fit = []
        for phase in self._recipe.distill_phases:
            agent = self._recipe.agent_for(task.kind, phase)
            if not (lacking_ability(agent, task) or cannot_answer(agent, task)):
                fit.append(phase)
        return fit[(self._places[task.name] + number) % len(fit)] if fit else "train"

    def _why_no_success(self, rollout: Rollout, skip: set[int]) -> str:
        """Say why an attempt must not be trained on, or return "". `skip` has its untrained turns."""
        if flaw := flaw_of(rollout.reward, rollout.tampering):
            return flaw
        if (rollout.reward or 0) < self._settings.min_reward:
            return "failed"
        if len(skip) == len(rollout.turns):
            return "has no reply to train on"
        teacher = self._recipe.teacher
        return "quotes the hint" if teacher and teacher.hint and quotes_hint(rollout, teacher.hint) else ""

    def _context_only(self, task: Task, rollout: Rollout) -> set[int]:
        """Find the turns that an attempt must not be trained on, even if it succeeded in spite of them."""
        agent = self._recipe.agent_for(task.kind, self._phase(task, rollout.key.attempt))
        untrained = {"empty", *self._settings.context_only}
        flawed = {index for index, flaw in flawed_turns(rollout, agent).items() if flaw in untrained}
        turns = enumerate(rollout.turns)
        return flawed | {index for index, turn in turns if reply_flaw(turn.reply, cut_short=turn.truncated)}

    def _render(self, rollout: Rollout, skip: set[int], place: str, tally: Tally) -> list[Example]:
        """Return a success as the student's examples. If there are none, `tally` is told why."""
        if not self._recipe.teacher:
            return to_examples(rollout, 1, skip=skip)
        examples = []
        for conversation in from_rollout(rollout, Origin(place), skip=skip):
            examples += transcribe(conversation, self._chat.renderer, self._chat.context, tally)
        return examples

"""Play a stored rollout again with no model, and find where the replay differs from it.

The rollout's own agent runs again, and is given the stored replies in place of a model's. So every agent
runs its commands just as it did, and none needs code of its own for this.
"""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import LimitReached
from shellcamp.core.records import Key, Rollout, Turn
from shellcamp.core.task import Task
from shellcamp.core.text import one_line
from shellcamp.evals.actions import actions_of
from shellcamp.models.recorder import ModelRequest, Responder
from shellcamp.recipe import Recipe
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore

OUT_OF_REPLIES = "out_of_replies"
"""The stop reason of a replay whose agent asks for a reply where the original had finished."""
_LIMITS = ("max_turns", "max_tokens", "context", "timeout")
_SHOWN_CHARACTERS = 60


class StoredReplies:
    """A `Responder` that gives the replies of one rollout, in order.

    Summaries are not asked for again, since a replay never compacts its history. The replies lose their
    token ids, which belong to the original's prompts, so RL cannot train on a replay.
    """

    def __init__(self, original: Rollout) -> None:
        self._turns = original.turns
        self._actions = [index for index, turn in enumerate(original.turns) if not turn.aside]
        self._stop = original.stop if original.stop in _LIMITS else OUT_OF_REPLIES
        self.native_tools = any(turn.tools for turn in original.turns)

    async def respond(self, request: ModelRequest) -> Turn:
        turn = self._aside_for(request) or self._next_action(request)
        kept = {"reply", "prompt_tokens", "tokens", "truncated", "stopped_at"}
        return Turn(**{name: getattr(turn, name) for name in kept})

    def _aside_for(self, request: ModelRequest) -> Turn | None:
        """Return the stored answer, if the request is a question that the agent's code put to the model."""
        answers = [turn for turn in self._turns if turn.aside and turn.messages == request.messages]
        asked = sum(turn.aside and turn.messages == request.messages for turn in request.recorded)
        return answers[min(asked, len(answers) - 1)] if answers else None

    def _next_action(self, request: ModelRequest) -> Turn:
        given = sum(not turn.aside for turn in request.recorded)
        if given == len(self._actions):
            raise LimitReached(self._stop)
        index = self._actions[given]
        goes_on = any(message.role == "assistant" for message in request.messages)
        if goes_on and self._begins_an_instruction(index):  # A limit had ended the one before.
            raise LimitReached(self._stop)
        return self._turns[index]

    def _begins_an_instruction(self, index: int) -> bool:
        turn = self._turns[index]
        is_new = turn.parent is None and all(message.role != "assistant" for message in turn.messages)
        follows_summary = index > 0 and self._turns[index - 1].aside
        return is_new and not follows_summary


class ReplayRunner(Runner):
    """A `Runner` that answers each rollout with the replies of the one that has its key in `originals`."""

    def __init__(self, recipe: Recipe, originals: RolloutStore) -> None:
        super().__init__(recipe)
        self._originals = originals

    async def run(
        self,
        task: Task,
        key: Key,
        responder: Responder | None,
        store: RolloutStore,
        on_start: Callable[[], None] = lambda: None,
    ) -> Rollout:
        if spec_of(self.recipe.agent_for(task.kind)).uses_model is False:
            return await super().run(task, key, None, store, on_start)
        original = self._originals.get(key)
        if original is None:  # Nothing is stored, so the report counts it as unfinished.
            return Rollout(key=key, stop="error", error="the original has not run")
        if not is_replayable(original):
            store.put(original)
            return original
        return await super().run(task, key, StoredReplies(original), store, on_start)


def is_replayable(original: Rollout) -> bool:
    """Tell whether the agent had done its work. Grading what an error cut short would blame the agent."""
    if original.reward is not None:
        return True
    return original.stop != "error" and original.error_kind in ("verifier", "task")


def first_difference(original: Rollout, replay: Rollout) -> str | None:
    """Say where the agent's part of a replay first differs from the original, if it does."""
    return next(_differences(original, replay), None)


def _differences(original: Rollout, replay: Rollout) -> Iterator[str]:
    if replay.reward is None and replay.error != original.error:
        yield f"the replay has no verdict: {one_line(replay.error or '')}"
    if original.turns and replay.turns:
        old, new = (_opening(rollout.turns[0]) for rollout in (original, replay))
        if old != new:
            yield f"the first prompt {_change(old, new)}"
    # An output that a summary followed is stored with the request for that summary, so it is not compared.
    before_asides = {index - 1 for index, turn in enumerate(original.turns) if turn.aside}
    old_actions, new_actions = actions_of(original), actions_of(replay)
    for before, after in zip(old_actions, new_actions, strict=False):
        where = f"in turn {before.turn + 1}, `{one_line(before.text, _SHOWN_CHARACTERS)}`"
        if before.turn in before_asides:
            continue
        if before.output != after.output:
            yield f"{where}, the output {_change(before.output, after.output)}"
        elif before.failed != after.failed:
            yield f"{where} {'failed, and had not' if after.failed else 'worked, and had failed'} before"
    if original.stop != replay.stop:
        yield f"the agent stopped as {replay.stop!r}, and before as {original.stop!r}"
    if len(old_actions) != len(new_actions):
        yield f"the agent took {len(new_actions)} actions, and before {len(old_actions)}"
    old_last, new_last = original.last_result, replay.last_result
    if old_last and new_last and old_last.output != new_last.output:
        yield f"the last output {_change(old_last.output, new_last.output)}"


def _opening(turn: Turn) -> str:
    return "\n".join(message.content for message in turn.messages)


def _change(old: str, new: str) -> str:
    """Quote the first line in which two different texts differ, from a little before the difference."""
    lines = zip_longest(old.split("\n"), new.split("\n"), fillvalue="")
    before, after = next(((one, other) for one, other in lines if one != other), (old, new))
    same = next(index for index, (one, other) in enumerate(zip_longest(before, after)) if one != other)
    start = max(0, same - _SHOWN_CHARACTERS // 2)
    shown = slice(start, start + _SHOWN_CHARACTERS)
    return f"had {before[shown]!r} and now has {after[shown]!r}"

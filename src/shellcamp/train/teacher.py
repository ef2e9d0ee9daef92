"""Open the teacher of a run, and free its memory when it is no longer needed.

A teacher does two jobs. In `[distill]` it attempts tasks, for which any model will do (`open_for_attempts`).
In `[rl.distill]` it gives its log-probs of the ids that the student sampled (`ScoringTeacher`). That needs
the student's tokenizer, and a teacher in this process or on vLLM servers.
"""

import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError
from shellcamp.core.records import Example, Message, Rollout
from shellcamp.engine.chat import Chat, load_chat
from shellcamp.engine.forward import check_head, fuse_for_training
from shellcamp.engine.loading import load_model, packing_of, takes_trees
from shellcamp.engine.memory import return_freed_memory
from shellcamp.engine.threads import compute
from shellcamp.evals.model import open_model
from shellcamp.models.recorder import Responder
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import for_teacher
from shellcamp.train.examples import PerToken, by_turn, to_examples
from shellcamp.train.hints import as_the_teacher_sees
from shellcamp.train.packing import split_batch
from shellcamp.train.protocols import Trainer
from shellcamp.train.scoring import SCORED_TOKENS, by_example, score
from shellcamp.train.sharding import FsdpRoot
from shellcamp.vllm.policy import open_on_vllm, serve_on_vllm
from shellcamp.vllm.sampler import VllmSampler

logger = logging.getLogger(__name__)

Scorer = Callable[[Sequence[Example], float], Awaitable[list[list[float]]]]
"""A function of examples and a temperature. It returns the log-probs of each example's trained tokens."""


@asynccontextmanager
async def open_for_attempts(recipe: Recipe, student: Responder, folder: Path) -> AsyncIterator[Responder]:
    """Yield the model that attempts the tasks of `[distill]`, which is `student` unless there is another.

    Servers that are started log below `folder`. Call `release_memory` once nothing refers to the model.
    """
    if not recipe.teacher or recipe.teacher.is_student:
        yield student
        return
    own = for_teacher(recipe)
    async with serve_on_vllm(own, folder / "logs", recipe) if own.vllm else open_model(own, folder) as model:
        assert model
        yield model


async def release_memory() -> None:
    """Give the memory of a model that is no longer referred to back to the system and to the GPU."""

    def free() -> None:
        gc.collect()
        torch.cuda.empty_cache()
        return_freed_memory()

    await compute(free)


def scoring_context(recipe: Recipe, student: Chat) -> int:
    """Return the most tokens that the teacher can score at once, and refuse one that cannot score at all.

    This loads only tokenizers, so a run calls it before any other work.
    """
    assert recipe.teacher
    if recipe.teacher.is_student:  # The hint comes on top of the episode, so the model's own limit counts.
        return max(student.context, load_chat(recipe.model.model_copy(update={"context": None})).context)
    settings = for_teacher(recipe).model
    teacher = load_chat(settings)
    theirs = teacher.tokenizer.get_vocab()
    differing = [
        token for token, number in student.tokenizer.get_vocab().items() if theirs.get(token) != number
    ]
    if differing:
        raise InputError(
            f"teacher.model.name = {settings.name!r} has another tokenizer than {recipe.model.name!r} "
            f"({len(differing)} tokens differ, such as {min(differing)!r}), so it cannot score the student's "
            "ids; choose a teacher of the same family, or use [distill] in place of [rl.distill]"
        )
    if teacher.context < student.context:
        raise InputError(
            f"the teacher's context of {teacher.context} tokens is shorter than the student's of "
            f"{student.context}; raise teacher.model.context, or lower model.context"
        )
    return teacher.context


def warn_of_another_template(recipe: Recipe, student: Chat) -> None:
    """Warn if the teacher will score prompts that its own chat template would have written otherwise."""
    conversation = [Message(role="system", content="Be brief."), Message(role="user", content="Hello.")]
    teacher = load_chat(for_teacher(recipe).model)
    if teacher.renderer.render(conversation, ()) != student.renderer.render(conversation, ()):
        logger.warning(
            "the teacher's chat template or thinking differs; it scores the student's prompts as they are"
        )


class ScoringTeacher:
    """The teacher of on-policy distillation. Its model is loaded on first use, and freed by `close`."""

    def __init__(self, recipe: Recipe, student: Chat, trainer: Trainer, folder: Path) -> None:
        """`student` has the student's tokenizer and renderer. Servers that are started log below `folder`."""
        assert recipe.teacher
        self.is_student = recipe.teacher.is_student
        """Whether the teacher is the trainer's reference policy, which has the weights that RL began with."""
        self._recipe = recipe
        self._student = student
        self._trainer = trainer
        self._folder = folder
        self._scorer: Scorer | None = None
        self._context = 0
        self._servers = AsyncExitStack()

    async def log_ratios(
        self, rollouts: Sequence[Rollout], hints: Sequence[str], temperature: float
    ) -> list[PerToken]:
        """Return each sampled token's log-prob under the teacher, which sees the hint, less the sampler's."""
        if self._scorer is None:
            self._context = scoring_context(self._recipe, self._student)
            self._scorer = await self._open()
        renderer = self._student.renderer
        seen = [
            as_the_teacher_sees(rollout, hint, renderer)
            for rollout, hint in zip(rollouts, hints, strict=True)
        ]
        return await log_ratios(seen, self._score_what_fits, temperature)

    async def close(self) -> None:
        """End the teacher's servers, or free its weights. Nothing happens if it is not open."""
        await self._servers.aclose()
        if self._scorer is not None:
            self._scorer = None
            await release_memory()

    async def _open(self) -> Scorer:
        if self.is_student:
            return self._trainer.score_reference
        own = for_teacher(self._recipe)
        if own.vllm:
            opened = open_on_vllm(own, self._folder / "logs", self._recipe)
            _, sampler = await self._servers.enter_async_context(opened)
            return partial(_score_on_vllm, sampler)
        model = await compute(load_model, own.model, "sampling")
        await compute(check_head, model.network)
        if model.network.device.type == "cpu" and takes_trees(model.network):
            await compute(fuse_for_training, model.network, 0)
        return partial(_score_here, FsdpRoot(model.network))

    async def _score_what_fits(self, examples: Sequence[Example], temperature: float) -> list[list[float]]:
        """Score each example as far as the teacher can. Later tokens keep the sampler's log-probs."""
        assert self._scorer
        vocabulary = len(self._student.tokenizer)
        starts = []
        for example in examples:
            # A model may sample an id that only pads its vocabulary, and the teacher may have fewer of those.
            unknown = [index for index, token in enumerate(example.ids) if token >= vocabulary]
            end = min([self._context - 1, *unknown])  # A server needs room for one token of its own.
            starts.append(Example(example.ids[:end], example.weights[:end], example.logprobs[:end]))
        if any(any(start.weights) for start in starts):
            scores = await self._scorer(starts, temperature)
        else:
            scores = [[] for _ in starts]
        return [
            found + _of_trained(example, example.logprobs)[len(found) :]
            for example, found in zip(examples, scores, strict=True)
        ]


async def log_ratios(rollouts: Sequence[Rollout], scorer: Scorer, temperature: float) -> list[PerToken]:
    """Return, for each sampled token of each rollout, its log-prob under `scorer` less the sampler's.

    The negative of their mean estimates the KL divergence of the sampler's policy from the scorer's.
    """
    examples = [to_examples(rollout, 1) for rollout in rollouts]
    scores = iter(await scorer(list(chain.from_iterable(examples)), temperature))
    found = []
    for rollout, branches in zip(rollouts, examples, strict=True):
        ratios = []
        for example in branches:
            pairs = zip(next(scores), _of_trained(example, example.logprobs), strict=True)
            ratios += [theirs - sampled for theirs, sampled in pairs]
        found.append(by_turn(rollout, ratios))
    return found


def _of_trained(example: Example, values: Sequence[float]) -> list[float]:
    """Pick the values of an example's trained tokens, given one for each of its tokens."""
    return [value for value, weight in zip(values, example.weights, strict=True) if weight]


async def _score_here(root: FsdpRoot, examples: Sequence[Example], temperature: float) -> list[list[float]]:
    """The `Scorer` of a model in this process."""
    per_rank = split_batch(examples, SCORED_TOKENS, packing_of(root.network))
    return by_example(examples, per_rank, [await compute(score, root, per_rank[0], temperature)])


async def _score_on_vllm(
    sampler: VllmSampler, examples: Sequence[Example], temperature: float
) -> list[list[float]]:
    """The `Scorer` of vLLM servers. They know only the temperature 1, so `check_recipe` refuses any other."""

    async def score_one(example: Example) -> list[float]:
        if not any(example.weights):
            return []
        return _of_trained(example, (0.0, *await sampler.score(example.ids)))

    return await gather(map(score_one, examples))

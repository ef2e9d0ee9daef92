"""Replies from a renderer and a sampler. Old turns keep the very ids that were sampled."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Protocol

from shellcamp.core.errors import LimitReached, ShellcampError
from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Sample, Tool, Turn
from shellcamp.models.prompted_tools import as_text
from shellcamp.models.recorder import ModelRequest, Unrenderable
from shellcamp.models.replies import before_stop, parse_reply
from shellcamp.recipe import SamplingSettings


class Sampler(Protocol):
    async def sample(
        self,
        prompt: Sequence[int],
        settings: SamplingSettings,
        *,
        stop: Sequence[int],
        seed: int,
        rollout: int = 0,
        enough: Callable[[Sequence[int]], bool] | None = None,
    ) -> Sample:
        """`rollout` is the same for all turns of one rollout, which may then share a server's cache.

        It may end early, at any point after `enough` holds for the ids so far.
        """


class TokenResponder:
    def __init__(self, renderer: Renderer, sampler: Sampler, context: int) -> None:
        self._renderer, self._sampler, self.context = renderer, sampler, context
        self.native_tools = renderer.native_tools

    async def respond(self, request: ModelRequest) -> Turn:
        try:
            earlier, added = _prompt(self._renderer, request)
        except ShellcampError:
            raise
        except Exception as error:  # Templates raise what they like.
            raise Unrenderable(f"{type(error).__name__}: {error}") from error
        prompt = earlier + added
        room = self.context - len(prompt)
        if room <= 0:
            raise LimitReached("context")
        settings = request.sampling
        if room < settings.max_tokens:
            settings = settings.model_copy(update={"max_tokens": room})
        stop = self._renderer.stop_ids
        stops = StopSequences(self._renderer, prompt, request.stop)
        early = {"enough": stops.reached} if request.stop else {}
        sample = await self._sampler.sample(
            prompt, settings, stop=stop, seed=request.seed, rollout=request.rollout, **early
        )
        sample, reply, stopped_at = stops.cut(sample, request.tools)
        return Turn(
            messages=() if earlier else request.messages,
            reply=reply,
            stopped_at=stopped_at,
            prompt_ids=tuple(added),
            sampled_ids=sample.ids,
            logprobs=sample.logprobs,
            versions=sample.versions,
            switches=sample.switches,
            prompt_tokens=len(prompt),
            tokens=len(sample.ids),
            truncated=not stopped_at and sample.ids[-1] not in stop,
        )


class ReplayResponder:
    """Gives set replies through the same rendering, so demonstrations have a rollout's prompts."""

    def __init__(self, renderer: Renderer, replies: Sequence[Message]) -> None:
        self._renderer, self._replies = renderer, iter(replies)
        self.native_tools = renderer.native_tools

    async def respond(self, request: ModelRequest) -> Turn:
        reply = next(self._replies, None)
        if reply is None:
            raise LimitReached("max_turns")
        earlier, added = _prompt(self._renderer, request)
        ids = self._renderer.write(earlier + added, reply)
        return Turn(
            messages=() if earlier else request.messages,
            reply=self._renderer.parse(earlier + added, ids, request.tools),
            prompt_ids=tuple(added),
            sampled_ids=tuple(ids),
            prompt_tokens=len(earlier) + len(added),
            tokens=len(ids),
        )


def _prompt(renderer: Renderer, request: ModelRequest) -> tuple[list[int], list[int]]:
    """The ids of the earlier turns, and those to add."""
    messages, new, tools = request.messages, request.added, request.tools
    if not renderer.native_tools:
        messages, new, tools = as_text(messages, tools), as_text(new, ()), ()
    if request.path and (added := renderer.extend(request.path[-1].sampled_ids, new)) is not None:
        return [token for turn in request.path for token in turn.prompt_ids + turn.sampled_ids], added
    return [], renderer.render(messages, tools)


class StopSequences:
    """For one reply. Reasoning may mention a sequence without ending it."""

    def __init__(self, renderer: Renderer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._renderer, self._prompt, self._stops = renderer, prompt, stops
        self._thinking = bool(stops) and renderer.decode(prompt[-8:]).rstrip().endswith("<think>")

    def _split(self, ids: Sequence[int]) -> tuple[str, str]:
        """The reasoning with its tags, and the answer."""
        text = self._renderer.decode(ids[:-1] if ids[-1] in self._renderer.stop_ids else ids)
        thinks = self._thinking or text.lstrip().startswith("<think>")
        answer = text.partition("</think>")[2].lstrip() if thinks else text
        return text[: len(text) - len(answer)], answer

    def reached(self, ids: Sequence[int]) -> bool:
        return bool(self._stops and before_stop(self._split(ids)[1], self._stops)[1])

    def cut(self, sample: Sample, tools: Sequence[Tool]) -> tuple[Sample, Message, str]:
        """The sample up to the token that completes a sequence, its reply, and that sequence."""
        ids = sample.ids
        if not self.reached(ids):
            return sample, self._renderer.parse(self._prompt, ids, tools), ""
        count = 1 + bisect_left(range(1, len(ids)), True, key=lambda n: self.reached(ids[:n]))
        switches = tuple(each for each in sample.switches if each[0] < count)
        kept = Sample(
            ids=ids[:count],
            logprobs=sample.logprobs[:count],
            versions=(sample.versions[0], switches[-1][1] if switches else sample.versions[0]),
            switches=switches,
        )
        reasoning, answer = self._split(kept.ids)
        answer, stop = before_stop(answer, self._stops)
        reply = parse_reply(reasoning + answer, tools, thinking=self._thinking)
        if reply.content and not reply.tool_calls:  # The client may put the sequence back after it.
            reply = reply.model_copy(update={"content": answer.lstrip()})
        return kept, reply, stop

"""Get replies from a renderer and a sampler, with the token ids that RL trains on.

The renderer turns messages into ids and back, and the sampler draws a reply's ids from the model.

Earlier turns keep the very ids that were sampled: a prompt is the ids of the turns that it continues,
followed by those of the new messages. Only where the renderer cannot append is the conversation rendered
again. That turn is then a root, which is a turn without a parent.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Protocol

from shellcamp.core.errors import LimitReached, ShellcampError
from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Sample, Tool, Turn
from shellcamp.models.prompted_tools import tools_as_text
from shellcamp.models.recorder import ModelRequest, Unrenderable
from shellcamp.models.replies import before_stop, opens_thinking, parse_reply
from shellcamp.recipe import SamplingSettings


class Sampler(Protocol):
    """Draws the tokens of replies from a model's weights, in this process or on a server."""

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
        """Draw tokens after `prompt`, until one of the `stop` ids or `settings.max_tokens` is reached.

        `rollout` is a number that is the same for all turns of one rollout, which may then share a server's
        cache. `enough` takes the ids drawn so far. Once it returns true the sampler may stop, though it need
        not stop at once.
        """


class TokenResponder:
    """A `Responder` that samples from a model whose prompt and reply may have `context` tokens together."""

    def __init__(self, renderer: Renderer, sampler: Sampler, context: int) -> None:
        self._renderer = renderer
        self._sampler = sampler
        self.context = context
        self.native_tools = renderer.native_tools

    async def respond(self, request: ModelRequest) -> Turn:
        try:
            earlier, added = _prompt_ids(self._renderer, request)
        except ShellcampError:
            raise
        except Exception as error:  # Templates raise what they like.
            raise Unrenderable(f"{type(error).__name__}: {error}") from error
        prompt = earlier + added
        room = self.context - len(prompt)
        if room <= 0:
            raise LimitReached("context")
        if room < request.sampling.max_tokens:
            request = request.with_max_tokens(room)
        stop_ids = self._renderer.stop_ids
        sequences = StopSequences(self._renderer, prompt, request.stop)
        early_end = {"enough": sequences.reached} if request.stop else {}
        sample = await self._sampler.sample(
            prompt, request.sampling, stop=stop_ids, seed=request.seed, rollout=request.rollout, **early_end
        )
        sample, reply, stopped_at = sequences.cut(sample, request.tools)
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
            truncated=not stopped_at and sample.ids[-1] not in stop_ids,
        )


class ReplayResponder:
    """A `Responder` that gives prepared replies, so that a demonstration has the prompts of a real rollout.

    When the replies have run out, the agent is stopped as if it had no turns left.
    """

    def __init__(self, renderer: Renderer, replies: Sequence[Message]) -> None:
        self._renderer = renderer
        self._replies = iter(replies)
        self.native_tools = renderer.native_tools

    async def respond(self, request: ModelRequest) -> Turn:
        reply = next(self._replies, None)
        if reply is None:
            raise LimitReached("max_turns")
        earlier, added = _prompt_ids(self._renderer, request)
        ids = self._renderer.write(earlier + added, reply)
        return Turn(
            messages=() if earlier else request.messages,
            reply=self._renderer.parse(earlier + added, ids, request.tools),
            prompt_ids=tuple(added),
            sampled_ids=tuple(ids),
            prompt_tokens=len(earlier) + len(added),
            tokens=len(ids),
        )


def _prompt_ids(renderer: Renderer, request: ModelRequest) -> tuple[list[int], list[int]]:
    """Return the prompt in two parts: the ids of the earlier turns, and the ids that this turn adds.

    The first part is empty if the whole conversation had to be rendered.
    """
    messages, new_messages, tools = request.messages, request.added, request.tools
    if not renderer.native_tools:
        messages = tools_as_text(messages, tools)
        new_messages = tools_as_text(new_messages, ())
        tools = ()
    if request.path and request.path[-1].sampled_ids:  # A teacher with a hint records no ids.
        added = renderer.extend(request.path[-1].sampled_ids, new_messages)
        if added is not None:
            earlier: list[int] = []
            for turn in request.path:
                earlier += turn.prompt_ids + turn.sampled_ids
            return earlier, added
    return [], renderer.render(messages, tools)


class StopSequences:
    """Finds an agent's stop sequences in one reply. Reasoning may mention one without ending the reply.

    A stop sequence only shortens the reply, so the tokens that are kept have the right log-probs.
    """

    def __init__(self, renderer: Renderer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._renderer = renderer
        self._prompt = prompt
        self._stops = stops
        self._thinking = bool(stops) and opens_thinking(renderer.decode, prompt)

    def reached(self, ids: Sequence[int]) -> bool:
        """Tell whether the reply so far holds a stop sequence."""
        if not self._stops:
            return False
        _, answer = self._split_reasoning(ids)
        _, stop = before_stop(answer, self._stops)
        return bool(stop)

    def cut(self, sample: Sample, tools: Sequence[Tool]) -> tuple[Sample, Message, str]:
        """Return the sample up to the token that completes a stop sequence, its reply, and that sequence.

        A sample without a stop sequence is returned whole, with an empty string.
        """
        ids = sample.ids
        if not self.reached(ids):
            return sample, self._renderer.parse(self._prompt, ids, tools), ""
        # Binary search finds the shortest prefix that holds a stop sequence.
        length = 1 + bisect_left(range(1, len(ids)), True, key=lambda end: self.reached(ids[:end]))
        switches = tuple((index, version) for index, version in sample.switches if index < length)
        oldest = sample.versions[0]
        newest = switches[-1][1] if switches else oldest
        kept = Sample(
            ids=ids[:length], logprobs=sample.logprobs[:length], versions=(oldest, newest), switches=switches
        )
        reasoning, answer = self._split_reasoning(kept.ids)
        answer, stop = before_stop(answer, self._stops)
        reply = parse_reply(reasoning + answer, tools, thinking=self._thinking)
        if reply.content and not reply.tool_calls:
            # White space at the end is kept, since the client may put the sequence back after it.
            reply = reply.model_copy(update={"content": answer.lstrip()})
        return kept, reply, stop

    def _split_reasoning(self, ids: Sequence[int]) -> tuple[str, str]:
        """Return the text of the reasoning with its tags, and that of the answer."""
        text = self._renderer.decode(ids[:-1] if ids[-1] in self._renderer.stop_ids else ids)
        thinks = self._thinking or text.lstrip().startswith("<think>")
        answer = text.partition("</think>")[2].lstrip() if thinks else text
        return text[: len(text) - len(answer)], answer

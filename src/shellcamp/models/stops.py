"""An agent's stop sequences. They only shorten a reply, so its tokens keep their log-probs."""

from bisect import bisect_left
from collections.abc import Sequence

from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Sample, Tool
from shellcamp.models.replies import parse_reply


def before_stop(text: str, stops: Sequence[str]) -> tuple[str, str]:
    """The text before the sequence that is complete first, and that sequence, if there is one."""
    found = [(at + len(stop), at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return (text[: min(found)[1]], min(found)[2]) if found else (text, "")


class Stops:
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

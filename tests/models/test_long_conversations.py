"""What is kept from turn to turn gives the same results as working each turn out from its start."""

import asyncio
import random
from dataclasses import replace

import pytest

from shellcamp.core.records import Message, Turn, path_to
from shellcamp.models.chat_api import _least_prompt_tokens
from shellcamp.models.chat_messages import history_to_wire
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import AgentSettings, SamplingSettings


class CheckingResponder:
    native_tools = True

    def __init__(self, draw):
        self.draw = draw
        self.requests = []

    async def respond(self, request):
        self.requests.append(request)
        sent = history_to_wire(request, keep_thinking=True)
        assert sent == history_to_wire(replace(request, cache={}), keep_thinking=True)
        assert _least_prompt_tokens(request) == _least_prompt_tokens(replace(request, cache={}))
        number = len(self.requests)
        return Turn(
            reply=Message(role="assistant", content=f"reply {number}"),
            server_fields={"reasoning": f"thought {number}"},
            tokens=self.draw.randrange(1, 9),
            prompt_tokens=self.draw.randrange(40),
        )


@pytest.mark.parametrize("method", ["reply", "serve"])
@pytest.mark.parametrize("seed", range(10))
def test_a_conversation_that_forks_and_is_rewritten_finds_its_deepest_parent(seed, method):
    draw = random.Random(seed)
    responder = CheckingResponder(draw)
    model = RecordingModel(responder, SamplingSettings(), AgentSettings(max_turns=60), 0)
    histories = []

    async def talk():
        for _ in range(60):
            messages = []
            if histories:
                messages = list(histories[-1] if draw.random() < 0.7 else draw.choice(histories))
            if messages and draw.random() < 0.15:
                messages[draw.randrange(len(messages))] = Message(role="user", content="rewritten")
            messages.append(Message(role=draw.choice(["user", "tool"]), content=draw.choice(["a", "b c"])))
            continued = [(len(old), at) for at, old in enumerate(histories) if messages[: len(old)] == old]
            known, parent = max(continued, default=(0, None))

            await getattr(model, method)(messages)
            turn, request = model.turns[-1], responder.requests[-1]
            assert (turn.parent, list(turn.messages)) == (parent, messages[known:])
            assert list(request.path) == [model.turns[index] for index in path_to(model.turns, parent)]
            histories.append([*messages, turn.reply])

    asyncio.run(talk())

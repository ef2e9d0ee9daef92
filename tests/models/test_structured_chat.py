"""Asking a chat server for a checked object, under a budget."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.core.errors import ModelError
from shellcamp.models.answers import Answer, read_answer
from shellcamp.models.budget import Budget, BudgetSpent
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted, seal
from tests.support.replies import (
    DECLINED,
    FILTERED,
    MALFORMED,
    REFUSED,
    TRUNCATED,
    asked,
    completion,
    recipe_for,
    says,
    script,
)


class Word(Answer):
    word: str


async def ask(server, budget=None, **options):
    recipe = recipe_for(server, **options)
    async with StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget) as writer:
        return (await writer.ask(Word, "Name a word.", "Any.")).word


WRAPPERS = (
    "{}",
    "\ufeffHere it is:\r\n```JSON\r\n{}\r\n```\r\nAnything else?",
    '<think>Perhaps {{"word": "a draft"}}</think>{}',
    'Perhaps {{"word": "a draft"}}</THINK>\n\n{}',
    'In a set like {{"a": 1}}: {}',
)


@settings(derandomize=True, max_examples=60)
@given(st.text() | st.sampled_from(["</think>", '{"word": "inner"}']), st.sampled_from(WRAPPERS))
def test_an_answer_is_found_in_what_surrounds_it(word, wrapper):
    assert read_answer(wrapper.format(json.dumps({"word": word})), Word).word == word


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (MALFORMED, "malformed"),
        (TRUNCATED, "cut off"),
        (completion('{"word": "a draft"} but on second tho', "length"), "cut off"),
        (REFUSED, "refusal"),
        (DECLINED, "no JSON object"),
        (says(word=7), "word = 7: Input should be a valid string"),
        ({"content": '{"word": "a"} or {"word": "b"}'}, "several different"),
        ({"content": '{"word":' * 5000}, "nested too deeply"),
    ],
)
async def test_a_bad_reply_goes_back_to_the_model_a_bounded_number_of_times(server, reply, problem):
    script(server, reply, says(word="fine"))
    assert await ask(server) == "fine"
    assert problem in asked(server, 1)
    script(server, reply, reply, reply)
    with pytest.raises(NoAnswer, match=problem):
        await ask(server)


async def test_a_filter_refuses_one_question_and_a_bad_key_all(server):
    script(server, FILTERED, (401, "no such key"))
    with pytest.raises(NoAnswer, match="content filter"):
        await ask(server)
    with pytest.raises(ModelError, match="OPENAI_API_KEY"):
        await ask(server)


async def test_requests_at_once_stay_within_the_budget_which_a_resumed_run_shares(server):
    server.script[:] = [completion('{"word": "a"}', usage={"prompt_tokens": 400, "completion_tokens": 100})]
    budget = Budget(3000, Path("ledger.json"))
    work = (ask(server, budget, sampling__max_tokens=100) for _ in range(8))
    results = await asyncio.gather(*work, return_exceptions=True)
    assert results.count("a") == len(server.requests) == 5
    assert sum(isinstance(each, BudgetSpent) for each in results) == 3
    with pytest.raises(BudgetSpent, match="2500 of 3000"):
        await ask(server, Budget(3000, Path("ledger.json")))


def test_quoted_text_cannot_close_its_block():
    parts = {"a file": quoted({"a file": "text"})}
    assert quoted(parts).count(f"\n{seal(parts)}>>>") == 1
    assert seal(parts) not in parts["a file"]

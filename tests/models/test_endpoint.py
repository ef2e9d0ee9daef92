"""The OpenAI front of a rollout's model: which requests continue a turn, and on which ids."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.core.records import Sample, count_breaks
from shellcamp.engine.sampler import LocalPolicy
from shellcamp.models.endpoint import answer, read_request
from shellcamp.models.recorder import RecordingModel
from shellcamp.models.rendering.template import TemplateRenderer
from shellcamp.models.tokens import StopSequences, TokenResponder
from shellcamp.recipe import AgentSettings, ModelSettings, SamplingSettings
from tests.support.tiny_models import PLAIN, WITH_TOOLS, make_tokenizer
from tests.support.tokens import END, Scripted, encode, examples_of, recording, trained

pytestmark = pytest.mark.heavy

RENDERERS = {template: TemplateRenderer(make_tokenizer(template)) for template in (PLAIN, WITH_TOOLS)}
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
CALL = '<think>hm</think> Look. <tool_call>{"name":"bash","arguments":{"b":1,"a":"é"}}</tool_call>'
ASKED = {"role": "user", "content": "left"}


class Careless(Scripted):
    """It runs past stop sequences, as vLLM does."""

    async def sample(self, prompt, settings, *, enough=None, **options):
        self.settings = settings
        return await super().sample(prompt, settings, **options)


def spelt(text):
    """Ids that no tokenizer would give for this text."""
    return [*(token for letter in text for token in encode(letter)), END]


def scripted(*texts, template=WITH_TOOLS):
    sampler = Careless(*map(spelt, texts))
    return recording(TokenResponder(RENDERERS[template], sampler, 9999)), sampler


async def ask(model, *messages, **fields):
    body = json.dumps({"messages": messages, **fields}).encode()
    response = await answer(model, "POST", "/v1/chat/completions", body)
    assert response.status == 200, response.body
    return json.loads(response.body)["choices"][0]


def with_call(message, id="call_0", **function):
    return message | {"tool_calls": [{"id": id, "function": message["tool_calls"][0]["function"] | function}]}


NORMALISED = [
    lambda m: m,
    lambda m: m | {"reasoning_content": None, "refusal": None, "provider_specific_fields": {}},
    lambda m: m | {"content": [{"type": "text", "text": "Lo"}, {"type": "text", "text": "ok.\n"}]},
    lambda m: with_call(m, arguments='{ "a": "é",\n"b": 1.0 }'),
    lambda m: with_call(m, id="mine", arguments={"a": "é", "b": 1}),
]
REWRITTEN = [
    lambda m: m | {"content": "Look. And more."},
    lambda m: m | {"content": None},
    lambda m: m | {"reasoning_content": "other"},
    lambda m: m | {"tool_calls": None},
    lambda m: with_call(m, arguments='{"a": "e", "b": 1}'),
]


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS], ids=["prompted", "native"])
@pytest.mark.parametrize("change", NORMALISED + REWRITTEN)
async def test_a_normalised_reply_keeps_its_ids_and_a_rewritten_one_branches(change, template):
    model, sampler = scripted(CALL, CALL, template=template)
    first = await ask(model, ASKED, tools=TOOLS)
    echo = change(first["message"])
    result = {"role": "tool", "content": "out", "tool_call_id": (echo["tool_calls"] or [{}])[0].get("id")}
    second = await ask(model, ASKED, echo, result, tools=TOOLS)
    before, examples = sampler.prompts[0] + spelt(CALL), examples_of(model)
    assert first["finish_reason"] == "tool_calls" and second["message"]["tool_calls"][0]["id"] != "call_0"
    assert "bash" in RENDERERS[template].decode(sampler.prompts[0])
    assert "out" in RENDERERS[template].decode(sampler.prompts[1])
    assert [token for each in examples for token in trained(each)] == spelt(CALL) * 2
    if change in NORMALISED:
        assert (
            sampler.prompts[1][: len(before)] == before
            and model.turns[1].messages[0].tool_call_id == "call_0"
        )
    assert len(examples) - 1 == count_breaks(model.turns) == (change in REWRITTEN)


async def test_another_prompt_other_tools_and_a_second_try_are_breaks():
    model, _ = scripted(*"abcde")
    reply = (await ask(model, ASKED))["message"]
    await ask(model, ASKED, reply, ASKED)
    assert count_breaks(model.turns) == 0
    await ask(model, ASKED, reply, ASKED)
    await ask(model, ASKED, reply, ASKED, tools=TOOLS)
    await ask(model, ASKED | {"content": "left "}, reply, ASKED)
    assert [turn.parent for turn in model.turns] == [None, 0, 0, None, None] and count_breaks(
        model.turns
    ) == 3


@pytest.mark.parametrize(("echo", "parent"), [("x\n", 0), ("x", 0), ("x\n</code>", 0), ("x\nEnd:", None)])
async def test_a_stop_sequence_ends_the_ids_and_is_cut_from_the_text(echo, parent):
    model, sampler = scripted("<think></code></think>\nx\n</code> End: made up", "y")
    first, stop = await ask(model, ASKED, stop=["End:", "</code>"]), "</code>"
    assert (first["message"]["content"], first["finish_reason"]) == ("x\n", "stop")
    assert list(model.turns[0].sampled_ids) == spelt("<think></code></think>\nx\n</code>")[:-1]
    await ask(model, ASKED, {"role": "assistant", "content": echo}, ASKED, stop=stop)
    assert model.turns[1].parent == parent
    if parent == 0:  # The turn is closed by a token that is not trained.
        assert (
            model.turns[1].prompt_ids[0] == END and list(examples_of(model)[0].ids[:-2]) == sampler.prompts[1]
        )


def test_a_cut_drops_the_policy_versions_after_it():
    ids = spelt("ab;cd")
    sample = Sample(ids=ids, logprobs=[-1] * 6, versions=(1, 3), switches=((1, 2), (3, 3)))
    kept, reply, _ = StopSequences(RENDERERS[PLAIN], ids, [";"]).cut(sample, ())
    assert (kept.versions, kept.switches, len(kept.logprobs), reply.content) == ((1, 2), ((1, 2),), 3, "ab")


async def test_the_local_sampler_stops_soon_after_a_stop_sequence(tiny):
    policy = await LocalPolicy.load(ModelSettings(name=str(tiny()), device="cpu"))
    model = RecordingModel(
        policy.responder, SamplingSettings(max_tokens=1500, temperature=0), AgentSettings(), 0
    )
    text = (await ask(model, ASKED, max_tokens=12))["message"]["content"]
    await ask(model, ASKED, stop=text[2])
    whole, cut = model.turns
    assert cut.stopped_at and cut.sampled_ids == whole.sampled_ids[: cut.tokens]
    assert policy.sampler.computed_tokens < 1000


async def test_a_request_may_shorten_a_reply_but_not_change_how_it_is_drawn():
    model, sampler = scripted("abcdef", "abcdef")
    assert (await ask(model, ASKED, max_completion_tokens=3))["finish_reason"] == "length"
    await ask(model, ASKED, temperature=0, top_p=0.1, seed=1, max_tokens=10**9, frequency_penalty=2)
    assert model.turns[0].tokens == 3 and sampler.settings == SamplingSettings()


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("{", "not JSON"),
        ("[" * 10**5, "not JSON"),
        ('{"messages": []}', "messages"),
        ('{"messages": [{"role": "robot"}]}', "messages.0.role"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "'text'"),
        ('{"messages": [{"role": "user"}], "n": 2}', "n = 2: "),
        ('{"messages": [{"role": "user"}], "max_tokens": 0}', "max_tokens"),
    ],
    ids=range(7),
)
async def test_a_bad_request_is_refused_and_costs_nothing(body, said):
    model, _ = scripted()
    response = await answer(model, "POST", "/v1/chat/completions", body.encode())
    assert (
        response.status == 400 and said in json.loads(response.body)["error"]["message"] and not model.turns
    )


async def test_a_templates_refusal_is_the_clients_fault_and_a_samplers_crash_is_not():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    # With no reply to give, the sampler fails.
    model = recording(TokenResponder(TemplateRenderer(make_tokenizer(strict + PLAIN)), Careless(), 9999))
    body = json.dumps({"messages": [ASKED | {"role": "system"}, ASKED]}).encode()
    response = await answer(model, "POST", "/v1/chat/completions", body)
    assert response.status == 400 and "no system role" in response.body
    model.check_not_stalled()
    with pytest.raises(IndexError):
        await ask(model, ASKED)


KEYS = st.sampled_from(["role", "content", "tool_calls", "function", "name", "arguments", "text", "id"])
LEAVES = st.none() | st.integers() | st.sampled_from(["user", "assistant", "tool", "\ud800", "{}"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.sampled_from(["developer", "assistant", "tool"]))
def test_any_message_is_refused_or_can_be_stored(fields, role):
    try:
        request = read_request(json.dumps({"messages": [fields | {"role": role}]}).encode())
    except ValueError as error:
        assert "messages.0" in str(error)
    else:
        assert request.history[0].model_dump_json().encode()

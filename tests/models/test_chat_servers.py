"""The chat client against what servers answer. The servers are scripted; test_llama_cpp.py has a real one."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from shellcamp import InputError, Result, Score, Tool, load_recipe
from shellcamp.agents.spec import make_agent
from shellcamp.core.errors import ModelError
from shellcamp.core.proxies import proxy_for
from shellcamp.core.records import Key, Message
from shellcamp.evals.model import chat_responder
from shellcamp.models import chat_connection
from shellcamp.models.chat_api import ChatResponder
from shellcamp.models.chat_failures import Cause, read_response
from shellcamp.models.chat_messages import split_reasoning
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import ModelSettings
from shellcamp.rollout.play import run_one
from tests.support.evaluation import dotted
from tests.support.tasks import BLANK_TASK


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(chat_connection, "FIRST_WAIT_SECONDS", 0.001)


def say(content, finish="stop", usage=None, **message):
    choice = {"finish_reason": finish, "message": {"role": "assistant", "content": content} | message}
    return {"choices": [choice], "usage": usage}


def bash(command, usage=None, signature=None, **message):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": "c", "type": "function", "function": function} | (signature or {})
    return say(message.pop("content", ""), "tool_calls", usage, tool_calls=[call], **message)


def refuse(status, message, headers=None, **error):
    return status, {"error": {"message": message} | error}, headers or {}


def block(command):
    return f"```bash\n{command}\n```"


def replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


@asynccontextmanager
async def chat_server(answer):
    """Serve `answer(body)`: a completion, or a status with a body and headers. It may be a coroutine."""
    handlers = []

    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
            given = answer(body)
            given = await given if asyncio.iscoroutine(given) else given
            status, content, headers = given if isinstance(given, tuple) else (200, given, {})
            lines = [f"HTTP/1.0 {status} -", *(f"{name}: {value}" for name, value in headers.items())]
            writer.write("\r\n".join([*lines, "", ""]).encode())
            while content is None:  # It trickles white space for ever.
                writer.write(b" ")
                await asyncio.sleep(0.01)
            writer.write(json.dumps(content).encode())
        except asyncio.CancelledError:
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        finally:
            for handler in handlers:
                handler.cancel()


class Shell:
    """An environment that passes once `solve` has been run."""

    instruction, warnings = "Solve it.", ()
    tools = (Tool(name="bash", description="Run it.", parameters={"type": "object", "properties": {}}),)

    def __init__(self):
        self.commands = []

    async def call(self, tool, arguments, *, timeout=None):
        self.commands.append(command := arguments["command"].strip())
        return Result(output="word " * 500 if command == "print" else "")

    async def grade(self):
        return [Score(name="reward", value=float("solve" in self.commands))]

    async def start(self):
        pass

    async def close(self):
        pass


async def play(*script, seconds=None, **settings):
    """Return a rollout, its commands and its requests. The script's last entry repeats."""
    requests, shell = [], Shell()

    def answer(body):
        requests.append(body)
        entry = script[min(len(requests), len(script)) - 1]
        return entry(body) if callable(entry) else entry

    async with chat_server(answer) as url:
        given = dotted(settings)
        recipe = load_recipe(None, {"model.name": "m", "model.base_url": url} | given)
        responder = chat_responder(recipe.model, recipe.agent, trained=recipe.trains)
        model = RecordingModel(responder, recipe.sampling, recipe.agent, 0)
        rollout = await run_one(
            BLANK_TASK, Key(task="t"), make_agent(recipe.agent), model, lambda _: shell, seconds
        )
        await responder.close()
    return rollout, shell.commands, requests


DONE = bash("solve\nsubmit")
FULL, SLIP, LIMIT = Cause.CONTEXT_FULL, Cause.MALFORMED_REPLY, Cause.RATE_LIMIT


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (
            400,
            "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens.",
            FULL,
        ),
        (500, "the request exceeds the available context size. try increasing the context size", FULL),
        (400, "prompt is too long: 213462 tokens > 200000 maximum", FULL),
        (
            400,
            "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
            FULL,
        ),
        (400, "Input is too long for requested model.", FULL),
        (400, "This model's maximum prompt length is 131072 but the request contains 537812 tokens.", FULL),
        (400, "Please reduce the length of the messages or completion.", FULL),
        (400, "Your request exceeded model token limit: 262144", FULL),
        (400, "The decoder prompt (length 5951) is longer than the maximum model length of 4096.", FULL),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.", FULL),
        (500, "the input length exceeds the context length", FULL),
        (413, "", FULL),
        (500, "Context size has been exceeded.", Cause.CACHE_FULL),
        (413, "Request too large for model m on tokens per minute (TPM): Limit 6000", LIMIT),
        (429, "Too many tokens, please wait before trying again.", LIMIT),
        (500, "context deadline exceeded", Cause.OUTAGE),
        (500, "the context size is too large for the available memory", Cause.OUTAGE),
        (500, "model runner has unexpectedly stopped", Cause.OUTAGE),
        (502, "invalid character '<' looking for beginning of value", Cause.OUTAGE),
        (529, "Overloaded", Cause.OUTAGE),
        (402, "This request requires more credits: the prompt exceeds what you can afford", Cause.REFUSED),
        (429, "insufficient_quota", Cause.REFUSED),
        (400, "top_k: Input should be greater than 0", Cause.REFUSED),
        (400, "Failed to parse tools: bad schema", Cause.REFUSED),
        (500, "error parsing tool call: raw='echo the prompt is too long', err=invalid character 'e'", SLIP),
        (500, "Failed to parse input at pos 19: rate limit", SLIP),
        (500, "Failed to parse tool call arguments as JSON: parse error at line 1", SLIP),
        (500, "XML syntax error on line 4: element <parameter> closed by </function>", SLIP),
        (400, "Failed to call a function. Please adjust your prompt.", SLIP),
    ],
)
def test_a_failure_is_known_by_its_words_in_any_wrapping(status, message, cause):
    error = {"code": status, "message": message}
    routed = {"code": status, "message": "Provider returned error", "metadata": {"raw": json.dumps(error)}}
    for sent, body in (
        (status, {"error": error}),
        (status, [{"error": error}]),
        (status, {"detail": message}),
        (status, {"error": message}),
        (200, {"error": routed}),
        (200, {"object": "error"} | error),
        (200, {"choices": [{"message": {"content": "half"}, "finish_reason": "error", "error": error}]}),
    ):
        assert read_response(httpx.Response(sent, json=body)).cause is cause, body


@pytest.mark.parametrize(
    ("headers", "message", "seconds"),
    [
        ({"Retry-After": "120"}, "", 120),
        ({"Retry-After": "1.5"}, "", 1.5),
        ({"Retry-After": "2", "retry-after-ms": "1250"}, "", 1.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, "", 30),
        ({"Retry-After": "Wednesday, 21-Oct-15 07:28:09 GMT", "Date": "Wed Oct 21 07:28:00 2015"}, "", 9),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT"}, "", 0),
        ({"Retry-After": "nan"}, "", None),
        ({}, "Please try again in 1m2.5s.", 62.5),
        ({}, "Please retry in 250ms", 0.25),
    ],
)
def test_each_form_of_retry_after(headers, message, seconds):
    response = httpx.Response(429, headers=headers, json={"error": {"message": message}})
    assert read_response(response).retry_after == seconds


@pytest.mark.parametrize(
    "failure",
    [
        say("```bash\nhalf\n```", "abort"),
        say(None, "error"),
        say("", None),
        say("", "content_filter"),
        say(["not", 1, "parts"]),
        {"error": {"message": "The provider is down."}},
        refuse(429, "Come back tomorrow.", {"Retry-After": 86400}),
        (200, None, {}),
    ],
)
async def test_a_servers_failure_is_an_error(failure):
    rollout, commands, _ = await play(failure, model__retries=1, model__timeout=0.3)
    assert (rollout.reward, rollout.error_kind, commands) == (None, "model", [])


async def test_a_rate_limit_costs_the_agent_no_time():
    rollout, _, _ = await play(refuse(429, "Slow down.", {"Retry-After": 2.1}), DONE, seconds=2)
    assert (rollout.stop, rollout.reward) == ("submitted", 1) and rollout.timings["agent"] > 2.1


@pytest.mark.parametrize(("delay", "patience", "reward"), [(2.1, 60, 1), (600, 0, None)])
async def test_a_slow_model_is_graded_and_a_hung_server_is_not(monkeypatch, delay, patience, reward):
    monkeypatch.setattr(chat_connection, "LEAST_PATIENCE_SECONDS", patience)
    late = lambda _: asyncio.sleep(delay, bash("late"))  # noqa: E731
    rollout, commands, _ = await play(bash("solve"), late, seconds=2)
    assert (rollout.reward, commands) == (reward, ["solve"])


@pytest.mark.parametrize(
    "slip",
    [
        refuse(400, "Failed.", code="tool_use_failed", failed_generation="bash{ls"),
        refuse(500, "error parsing tool call: raw='ls'"),
        {"choices": [{"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}]},
        say(None, "length", reasoning="I should"),
        say("", "length"),
    ],
)
@pytest.mark.parametrize("agent", ["bash", "tools"])
async def test_a_slip_is_graded_and_leaves_a_history_that_servers_take(slip, agent):
    rollout, _, requests = await play(slip, agent__name=agent)
    assert (rollout.stop, rollout.reward, len(requests)) == ("format_errors", 0, 3)
    history = requests[-1]["messages"]
    assert [message["role"] for message in history[2:]] == ["assistant", "user"] * 2
    assert all(message["content"] and "tool_calls" not in message for message in history)


async def test_a_reply_gets_the_room_that_is_left_in_the_context():
    tight = refuse(
        400, "The maximum context length is 4096 tokens. However, you requested 2048 output tokens"
    )
    rollout, _, _ = await play(lambda body: tight if "max_tokens" in body else DONE)
    assert rollout.reward == 1
    long, cut = ({"prompt_tokens": 90, "completion_tokens": count} for count in (30, 10))
    script = bash("solve", long), say("So", "length", cut), say("", usage={"prompt_tokens": 120})
    rollout, commands, requests = await play(*script, model__context=100)
    assert (rollout.stop, commands, requests[1]["max_tokens"]) == ("context", [], 10)


@pytest.mark.parametrize("kept", [2048, 1026])
async def test_a_silently_cut_prompt_is_a_full_context(kept):
    def answer(body):
        size = 400 + 520 * len(replies(body))
        return bash("print", {"prompt_tokens": size if size < 2048 else kept})

    rollout, commands, _ = await play(answer)
    assert (rollout.stop, rollout.reward, len(commands)) == ("context", 0, 4)
    assert "silently cut" in rollout.notes[0]


async def test_a_prompt_that_stops_growing_was_cut():
    rollout, _, _ = await play(*(bash("ls", {"prompt_tokens": count}) for count in (1990, 2046, 2040)))
    assert (rollout.stop, len(rollout.turns)) == ("context", 2)


async def test_an_agent_cannot_turn_a_servers_failure_into_a_zero():
    class GivesUp:
        async def run(self, environment, model):
            with suppress(Exception):
                await model.reply([Message(role="user", content="?")])

    async with chat_server(lambda _: refuse(401, "No.")) as url:
        recipe = load_recipe(None, {"model.name": "m", "model.base_url": url})
        model = RecordingModel(
            responder := chat_responder(recipe.model, recipe.agent, trained=recipe.trains),
            recipe.sampling,
            recipe.agent,
            0,
        )
        rollout = await run_one(BLANK_TASK, Key(task="t"), GivesUp(), model, lambda _: Shell(), None)
        await responder.close()
    assert (rollout.reward, rollout.error_kind) == (None, "model")


async def test_calls_that_a_server_left_in_the_text_are_run():
    written = json.dumps({"name": "bash", "arguments": {"command": "solve"}})
    rollout, _, requests = await play(say(f"<tool_call>{written}</tool_call>"), bash("submit"))
    assert rollout.reward == 1 and requests[1]["messages"][-1]["role"] == "tool"


async def test_a_full_shared_cache_is_a_full_context_only_for_a_request_that_ran_alone():
    full = refuse(500, "Context size has been exceeded.")
    async with chat_server(lambda _: full) as url:
        connection = chat_connection.ChatConnection(ModelSettings(base_url=url, retries=0))
        together = await asyncio.gather(*(connection.send({}, []) for _ in "ab"), return_exceptions=True)
        alone = await connection.send({}, [])
        await connection.close()
    assert [type(answer) for answer in together] == [ModelError] * 2 and alone.cause is FULL


async def test_a_template_that_drops_earlier_reasoning_cuts_nothing():
    def usage(prompt_tokens):
        return {"prompt_tokens": prompt_tokens, "completion_tokens": 2000}

    script = bash("ls", usage(300), reasoning="Hm."), say("Oops.", usage=usage(2330), reasoning="Hm.")
    rollout, _, _ = await play(*script, bash("solve\nsubmit", usage(380)))
    assert rollout.reward == 1
    assert [(turn.prompt_tokens, turn.tokens) for turn in rollout.turns] == [
        (n, 2000) for n in (300, 2330, 380)
    ]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>\na\n</think>\n\nb", "a", "b"),
        ("a\n```bash\nx\n```\n</think>b", "a\n```bash\nx\n```", "b"),
        ("It's a.</think>b", "It's a.", "b"),
        ("<think>a\n```bash\nx\n```", "a\n```bash\nx\n```", ""),
        ("So.\n<thinking>a</thinking>\n<thought>c</thought>b", "a\n\nc", "So.\n\nb"),
        ("[THINK]a[/THINK]b", "a", "b"),
        ("<think>a</think>```bash\necho </think>\n```", "a", "```bash\necho </think>\n```"),
        ("```bash\ncat <<E\n<think>\n</think>\nE\n```", "", None),
        ('{"keystrokes": "grep </think> f"}', "", None),
        ("It ends with `</think>`, and begins with <think>.", "", None),
    ],
)
def test_reasoning_in_the_content_is_set_apart(text, reasoning, answer):
    assert split_reasoning(text)[:2] == (reasoning, text if answer is None else answer)


async def test_a_thought_is_never_run():
    rollout, commands, requests = await play(
        say(f"<think>{block('draft')}", "length"),
        say(closed := f"{block('draft')}\n</think>\n{block('ls')}"),
        say(f"Now the template is known to open the thought.\n{block('draft')}", "length"),
        say(block("solve\nsubmit")),
        agent__format="fenced",
    )
    assert (rollout.reward, commands, replies(requests[-1])[1]["content"]) == (1, ["ls", "solve"], closed)
    _, commands, _ = await play(bash("draft", content="<think>Perhaps"), DONE)
    assert commands == ["solve"]


@pytest.mark.parametrize(
    "parts",
    [
        lambda n: {"reasoning": f"Step {n}."},
        lambda n: {"reasoning_content": f"Step {n}.", "content": "So."},
        lambda n: {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": n}]},
        lambda n: {"signature": {"extra_content": {"google": {"thought_signature": n}}}},
        lambda n: {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": f"Step {n}."}]}]},
        lambda n: {"content": f"<think>Step {n}.</think>\n"},
    ],
)
async def test_a_reply_goes_back_as_it_came(parts):
    given = [bash("ls", **parts(n)) for n in (1, 2)]
    _, _, requests = await play(*given, DONE)
    assert replies(requests[-1]) == [completion["choices"][0]["message"] for completion in given]
    _, _, requests = await play(*given, DONE, model__keep_thinking=False)
    assert "Step" not in str(requests[-1])


@pytest.mark.parametrize(
    ("name", "message", "instead"),
    [
        ("max_tokens", "Unsupported parameter: 'max_tokens'.", {"max_completion_tokens": 2048}),
        ("temperature", "Unsupported value: 'temperature' does not support 0.5 with this model.", {}),
        ("top_p", "`temperature` and `top_p` cannot both be specified.", {"temperature": 0.5}),
        ("seed", 'Invalid JSON payload received. Unknown name "seed": Cannot find field.', {}),
        ("chat_template_kwargs", "Unknown parameter: 'chat_template_kwargs'.", {"reasoning_effort": "none"}),
        ("reasoning_effort", "Reasoning is mandatory for this endpoint and cannot be disabled.", {}),
        ("reasoning_content", "property 'messages.2.assistant.reasoning_content' is unsupported", {}),
    ],
)
async def test_a_refused_parameter_is_changed_once_and_noted(name, message, instead):
    def answer(body):
        if f'"{name}"' in json.dumps(body):
            return refuse(400, message)
        return DONE if len(replies(body)) == 2 else bash("ls", reasoning_content="Hm.")

    rollout, _, requests = await play(answer, sampling__temperature=0.5, model__thinking=False)
    assert (rollout.reward, len(requests)) == (1, 4) and instead.items() <= requests[-1].items()
    assert f"refused {name}," in str(rollout.notes) and "model.thinking = false" in str(rollout.notes)


async def test_empty_content_beside_a_call_becomes_null_where_it_is_refused():
    rollout, _, requests = await play(bash("ls"), refuse(400, "text content blocks must be non-empty"), DONE)
    assert rollout.reward == 1 and [replies(body)[0]["content"] for body in requests[1:]] == ["", None]


@pytest.mark.parametrize(
    "words",
    [
        "max_tokens is too large: 2048. This model supports at most 1024 completion tokens",
        "max_tokens must be <= 1024",
        "max_tokens must be at most 1024",
    ],
)
async def test_a_limit_above_the_models_is_lowered(words):
    too_large = refuse(400, words)
    rollout, _, requests = await play(too_large, DONE)
    assert (rollout.reward, requests[-1]["max_tokens"]) == (1, 1024)


async def test_extra_body_is_sent_or_refused_by_name():
    extra = {"top_k": 20, "chat_template_kwargs": {"date": "today"}}
    rollout, _, (request,) = await play(
        refuse(400, "Unknown parameter: 'top_k'."), model__extra_body=extra, model__thinking=True
    )
    assert (request["top_k"], request["chat_template_kwargs"]) == (
        20,
        {"enable_thinking": True, "date": "today"},
    )
    assert "top_k" in rollout.error
    with pytest.raises(InputError, match="only a chat server"):
        load_recipe(None, {"model.extra_body.top_k": 20})
    with pytest.raises(InputError, match=r"set sampling\.max_tokens"):
        await play(DONE, model__extra_body={"max_tokens": 5})


async def test_a_recipe_that_prompts_for_code_blocks_offers_no_tools():
    system = load_recipe("quickstart").agent.system
    rollout, _, (request,) = await play(say(block("solve\nsubmit")), agent__system=system)
    assert rollout.reward == 1 and "tools" not in request


@pytest.fixture
def proxies(monkeypatch):
    def set_variables(**variables):
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name.upper(), raising=False)
            monkeypatch.setenv(name, variables.get(name, ""))

    return set_variables


@pytest.mark.parametrize(
    ("url", "variables", "proxy"),
    [
        ("http://127.0.0.1:1/v1", {"all_proxy": "socks4://p:1"}, None),
        ("https://a.test/v1", {"all_proxy": "socks://p:1/"}, "socks5://p:1/"),
        ("https://a.test/v1", {"https_proxy": "p:1", "all_proxy": "?"}, "http://p:1"),
        ("https://a.test/v1", {"http_proxy": "p:1"}, None),
        ("http://b.a.test/v1", {"all_proxy": "?://", "no_proxy": "[::1], fd00::/8,*.A.test"}, None),
        ("http://ba.test/v1", {"all_proxy": "p:1", "no_proxy": "a.test,ba.test:81"}, "http://p:1"),
        ("http://192.0.2.7:80/v1", {"all_proxy": "p:1", "no_proxy": "192.0.2.0/24"}, None),
    ],
)
def test_the_proxy_for_a_url(proxies, url, variables, proxy):
    proxies(**variables)
    assert proxy_for(url) == proxy


@pytest.mark.parametrize("value", ["socks4://me:secret@p:1", "http://p:port", "http://"])
def test_a_proxy_that_cannot_be_used_is_bad_input(proxies, value):
    proxies(all_proxy=value)
    with pytest.raises(InputError, match=r"ALL_PROXY.*NO_PROXY") as raised:
        proxy_for("https://a.test/v1")
    assert "secret" not in str(raised.value)


async def test_a_request_goes_through_the_proxy(proxies):
    async def ask():
        settings = ModelSettings(name="m", base_url="http://chat.test/v1", retries=0)
        recipe, responder = load_recipe(), ChatResponder(settings)
        try:
            model = RecordingModel(responder, recipe.sampling, recipe.agent, 0)
            return await model.reply([Message(role="user", content="?")])
        finally:
            await responder.close()

    async with chat_server(lambda _: say("Hello.")) as url:
        proxies(http_proxy=url.removesuffix("/v1"))
        assert (await ask()).content == "Hello."
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        proxies(all_proxy=f"socks://127.0.0.1:{unanswered.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"through the proxy socks5://.*ConnectError"):
            await ask()

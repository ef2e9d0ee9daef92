"""Outside agent programs in real sandboxes with no network."""

import sys
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.cli.scores import print_report
from shellcamp.recipe.loading import parse_override
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, grade
from tests.support.processes import running, unique_sleep
from tests.support.tasks import passes_if, write_task
from tests.support.training import metrics, run, with_long_context, write_recipe

ASK = """curl -s $OPENAI_BASE_URL/chat/completions -d '{"messages": [{"role": "user", "content": "hi"}]}'"""
OFFICIAL_CLIENT = """
import os, openai
from openai.lib.streaming.chat import ChatCompletionStreamState
client, asked = openai.OpenAI(), [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
given = {"model": os.environ["OPENAI_MODEL"], "tools": [{"type": "function", "function": {"name": "bash"}}]}
assert [each.id for each in client.models.list()] == [given["model"]]
create = client.chat.completions.create
whole = create(messages=asked, **given)
(first,) = whole.choices[0].message.tool_calls
assert whole.choices[0].finish_reason == "tool_calls" and whole.usage.completion_tokens == 10
asked += [whole.choices[0].message, {"role": "tool", "tool_call_id": first.id, "content": "x" * 10**6}]
stream = create(messages=asked, stream=True, stream_options={"include_usage": True}, **given)
state = ChatCompletionStreamState()
for chunk in stream:
    state.handle_chunk(chunk)
streamed = state.get_final_completion()
(second,) = streamed.choices[0].message.tool_calls
assert second.function.arguments == first.function.arguments and second.id != first.id
assert streamed.usage.completion_tokens == 10
for messages, status in (([], 400), ([{"role": "user", "content": "x" * 5 * 10**6}], 413)):
    try:
        create(messages=messages, **given)
        raise SystemExit("not refused")
    except openai.APIStatusError as error:
        assert error.status_code == status and error.body["message"]
open("done", "w")
"""


@pytest.fixture
def chat(server):
    server.script = [{"content": "hello"}]
    return {"model__name": "m", "model__base_url": server.url, "model__retries": 0, "rollout__retries": 0}


def program(command, on, task=None, **agent):
    return grade(
        "command", on | {f"agent__{k}": v for k, v in (agent | {"command": command}).items()}, **task or {}
    )


@pytest.mark.heavy
def test_curl_is_an_agent_and_the_instruction_is_data(backend, chat):
    text = 'Don\'t $(touch bad) `touch bad` "é"\nline two'
    same = '[ "$SHELLCAMP_INSTRUCTION" = "$(cat "$SHELLCAMP_INSTRUCTION_FILE")" ]'
    command = f'{same} && printf %s "$SHELLCAMP_INSTRUCTION" > seen'
    command += f' && {ASK} -H "Transfer-Encoding: chunked" > reply'
    test = passes_if("grep -q hello reply && grep -q 'line two' seen && [ ! -e bad ]")
    rollout = program(command, backend | chat, {"instruction": text, "test": test})
    assert (rollout.reward, rollout.stop, rollout.tampering) == (1, "submitted", ())
    assert rollout.turns[0].reply.content == "hello"


@pytest.mark.heavy
def test_a_python_script_runs_in_an_image_without_python(tiny_root, chat):
    Path("mine").mkdir()
    Path("mine/.env").write_text("KEY=1")
    Path("mine/agent.py").write_text(
        "import os, ssl, subprocess, sys, urllib.request as web\n"
        "assert os.listdir(sys.path[0]) == ['agent.py'] and 'shellcamp' not in os.environ['PATH']\n"
        "subprocess.run([sys.executable, '-c', 'import zlib'], check=True)\n"
        "assert b'shellcamp' in web.urlopen(os.environ['OPENAI_API_BASE'] + '/models').read()\n"
        "open('done', 'w')\n"
    )
    on = chat | {"sandbox__images": {"*": str(tiny_root)}}
    assert program('python3 "$SHELLCAMP_FILES/mine/agent.py"', on, files="mine").reward == 1


@pytest.mark.heavy
def test_the_official_client_works_with_and_without_streaming(chat, server):
    Path("agent.py").write_text(OFFICIAL_CLIENT)
    server.script = [call("ls")]
    hidden = f'[ ! -e {sys.prefix}/pyvenv.cfg ] && ! touch "${{SHELLCAMP_PYTHON%/*}}/../../packages/x"'
    rollout = program(
        f"{hidden} && python $SHELLCAMP_FILES/agent.py", chat, files=["agent.py"], python=sys.prefix
    )
    assert rollout.reward == 1, (rollout.error, rollout.scores)
    assert [turn.parent for turn in rollout.turns] == [None, 0]


@pytest.mark.heavy
@pytest.mark.parametrize(("limit", "most"), [("max_turns", 3), ("max_tokens", 30)])
def test_requests_at_once_cannot_overdraw_a_budget(chat, server, limit, most):
    command = f"touch done; for n in {{1..20}}; do {ASK} & done; wait; rm done"
    rollout = program(command, chat, **{limit: most})
    assert (rollout.stop, rollout.reward, len(rollout.turns), len(server.requests)) == (limit, 1, 3, 3)


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["native", pytest.param("docker", marks=pytest.mark.slow)], indirect=True)
def test_at_the_time_limit_its_command_ends_and_its_service_lives(backend, chat):
    service, busy = unique_sleep(), unique_sleep()
    command = f"{ASK}; {service} & echo $! > service; setsid -w bash -c 'echo $$ > busy; exec {busy}'; :"
    test = passes_if(
        "grep -q sleep /proc/$(<service)/cmdline && [ -s busy ] && ! grep -q sleep /proc/$(<busy)/cmdline"
    )
    rollout = program(command, backend | chat, {"test": test}, timeout=5)
    assert (rollout.stop, rollout.reward) == ("timeout", 1) and not running(f"{service}|{busy}")


@pytest.mark.heavy
def test_a_crash_is_graded_only_once_the_model_has_had_a_say(chat):
    late = program(f"{ASK}; echo oops; exit 3", chat)
    assert (late.stop, late.reward) == ("crashed", 0) and "oops" in late.scores[0].explanation
    assert program(f"{ASK}; touch done; kill -9 $PPID; sleep 600", chat).reward == 1
    early = program("no-such-agent", chat)
    assert early.reward is None and "no-such-agent: command not found" in early.error
    assert "messages" in program("curl -sf $OPENAI_BASE_URL/chat/completions -d {}", chat).error


@pytest.mark.heavy
def test_a_program_that_gets_no_reply_is_no_silent_zero(chat, caplog):
    stuck = program("sleep 600", chat, timeout=0.3)
    assert stuck.reward is None and "$OPENAI_BASE_URL" in stuck.error
    other_api = program("curl -s $OPENAI_BASE_URL/responses -d {}", chat)
    assert other_api.reward is None and "no POST /v1/responses" in other_api.error
    assert program(":", chat).reward == 0 and "without asking the model" in caplog.text


@pytest.mark.heavy
def test_a_failing_model_is_an_error(chat, server):
    server.script = [{"content": "hello"}, (500, "down")]
    rollout = program(f"touch done; {ASK}; {ASK}", chat)
    assert (rollout.reward, rollout.error_kind) == (None, "model")


@pytest.mark.heavy
def test_a_rollout_cannot_reach_the_endpoint_of_another(chat):
    write_task("t", test=passes_if("[ $(cat listening) = 1 ]"))
    command = f"{ASK}; sleep 0.3; grep -c ' 0A ' /proc/net/tcp > listening"
    assert evaluate("t", "command", agent__command=command, eval__attempts=3, **chat).passed == 3


@pytest.mark.heavy
def test_an_edited_agent_gets_no_old_results(chat):
    settings = chat | {"agent__command": ". $SHELLCAMP_FILES/agent.sh", "agent__files": "agent.sh"}
    Path("agent.sh").write_text(ASK)
    task = write_task("t")
    assert evaluate(task, "command", None, **settings).passed == 0
    (first,) = Path("runs").iterdir()
    Path("agent.sh").write_text(f"{ASK}; touch done")
    assert evaluate(task, "command", None, **settings).passed == 1
    with pytest.raises(InputError, match=r"agent\.files was"):
        evaluate(task, "command", first, **settings)


@pytest.mark.heavy
def test_breaks_are_reported(chat, capsys):
    report = evaluate(write_task("t"), "command", agent__command=f"{ASK}; {ASK}", **chat)
    print_report(report)
    assert (report.breaks, report.break_share) == (1, 1) and "History breaks: 1" in capsys.readouterr().out


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("agent", "said"),
    [
        ({"command": " "}, "needs a program"),
        ({"files": ["gone.py"]}, "gone.py is no file"),
        ({"python": "nowhere"}, "there is no .*nowhere"),
        ({"python": "/bin/true"}, "is no Python"),
        ({"python": "a", "packages": "b"}, "keep one"),
    ],
)
def test_bad_settings_are_named(chat, agent, said):
    with pytest.raises(InputError, match=said):
        grade("command", chat | {f"agent__{key}": value for key, value in ({"command": ":"} | agent).items()})


def test_a_command_may_be_a_list_of_words():
    for given in (["my agent", "$x"], parse_override('agent.command=["my agent", "$x"]')[1]):
        assert (
            load_recipe(None, {"agent.name": "command", "agent.command": given}).agent.command
            == "'my agent' '$x'"
        )


def test_solutions_are_not_replayed_through_an_outside_agent():
    write_recipe("m", agent={"name": "smolagents"}, sft={"epochs": 1})
    with pytest.raises(InputError, match="cannot replay"):
        run()


@pytest.fixture
def preset(peers_python, tiny_root, chat):
    """In an image that has neither Python nor most of its libraries."""
    on = chat | {"agent__python": str(peers_python), "sandbox__images": {"*": str(tiny_root)}}
    return lambda name: grade(name, on, test=passes_if("[ -f done ] && [ ! -s done ]"))


LEAKS = "for n in OPENAI SHELLCAMP MSWEA LITELLM PYTHON LD_; do compgen -e $n; done > done"


@pytest.mark.heavy
def test_mini_swe_agent_solves_a_task_without_a_break(preset, server):
    server.script = [call(LEAKS), call("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    rollout = preset("mini-swe-agent")
    assert (rollout.reward, rollout.stop, rollout.tampering) == (1, "submitted", ()), rollout.error
    assert [turn.parent for turn in rollout.turns] == [None, 0]
    assert "Create done." in rollout.turns[0].messages[1].content


@pytest.mark.heavy
def test_smolagents_solves_a_task(preset, server):
    server.script = [{"content": f"<code>\nprint(bash({LEAKS!r}))\n</code>\nObservation: made up"}]
    server.script.append({"content": "<code>\nfinal_answer('ok')\n</code>"})
    rollout = preset("smolagents")
    assert (rollout.reward, rollout.stop, rollout.tampering) == (1, "submitted", ()), rollout.error
    assert rollout.turns[0].stopped_at == "</code>" and "made up" not in str(server.requests[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mini-swe-agent", "smolagents"])
def test_rl_steps_on_a_preset_have_no_logprob_gap(name, peers_python, tiny):
    write_recipe(
        with_long_context(tiny()),
        test="echo 0.$RANDOM > /logs/verifier/reward.txt",
        agent={"name": name, "python": str(peers_python), "max_turns": 2},
        rl={"steps": 2, "groups": 1, "group_size": 2},
    )
    run(**{"model.context": 16384, "tasks.held_out": "held_out/left0"})
    steps = metrics("out/rl")
    assert len(steps) == 2 and all(
        each["trained_tokens"] and each["logprob_gap_max"] < 1e-3 for each in steps
    )
    assert all(each["turns"] == 4 and "break_share" in each for each in steps)

"""An agent compacts its history when the context fills, and such a rollout trains and reads correctly."""

import json
from pathlib import Path

import pytest

from shellcamp import AgentSettings, LimitReached, Message, Result, Rollout
from shellcamp.agents.bash import BashAgent
from shellcamp.core.records import Key, Sample
from shellcamp.core.tally import Tally
from shellcamp.environments.terminal.environment import BASH
from shellcamp.export.export import export
from shellcamp.factory.audit.terminal.review import replay_of
from shellcamp.formats.atif import read_trajectory, trajectory
from shellcamp.formats.conversations import Origin, from_rollout
from shellcamp.models.recorder import RecordingModel
from shellcamp.models.rendering.template import TemplateRenderer
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import SamplingSettings
from shellcamp.store.runs import Manifest
from shellcamp.train.examples import to_examples
from shellcamp.train.transcripts import transcribe
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.messages import calling
from tests.support.replies import completion
from tests.support.tasks import write_question, write_task
from tests.support.tiny_models import PLAIN, WITH_TOOLS, make_tokenizer

pytestmark = pytest.mark.heavy

CONTEXT = 2000
FULL = 400, "This exceeds the maximum context length."
ASKED = "replaced by your summary"
in_both_formats = pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS], ids=["fenced", "tools"])


class Printer:
    """An environment in which every command prints the same number of characters."""

    instruction, tools = "Count to twelve.", (BASH,)

    def __init__(self, length):
        self.length, self.commands = length, []

    async def call(self, tool, arguments, *, timeout=None):
        self.commands.append(arguments["command"].strip())
        return Result(output="x" * self.length)


class Counting:
    """A sampler that echoes twelve numbers and submits. Asked for a summary, it gives `summary`."""

    def __init__(self, renderer, summary):
        self.renderer, self.summary, self.count, self.sampled = renderer, summary, 0, []

    def command(self, text):
        fenced = Message(role="assistant", content=f"```bash\n{text}\n```")
        return calling(text) if self.renderer.native_tools else fenced

    async def sample(self, prompt, settings, *, stop, seed, rollout=0):
        if ASKED not in self.renderer.decode(prompt):
            self.count += 1
            reply = self.command(f"echo {self.count}" if self.count <= 12 else "submit")
        elif self.summary is None:
            reply = self.command("rm everything")
        else:
            reply = Message(role="assistant", content=self.summary.format(self.count))
        ids = self.renderer.write(prompt, reply)[: settings.max_tokens]
        self.sampled.append((*prompt, *ids))
        return Sample(ids=ids, logprobs=[-0.5] * len(ids), versions=(0, 0))


async def play(template, *, output=150, summary="I reached {}.", **agent):
    """Let the bash agent count to twelve with a local model, and return the rollout and the sampler."""
    renderer = TemplateRenderer(make_tokenizer(template))
    settings = AgentSettings(**{"compact": True, "system": "Be brief."} | agent)
    sampler, environment = Counting(renderer, summary), Printer(output)
    model = RecordingModel(TokenResponder(renderer, sampler, CONTEXT), SamplingSettings(), settings, 0)
    stop = await BashAgent(settings).run(environment, model)
    assert environment.commands == [f"echo {number}" for number in range(1, 13)]
    return Rollout(key=Key(task="t"), turns=model.turns, stop=stop, reward=1), sampler


def trained_with_prompts(examples):
    """Return each trained stretch of the examples, with all the ids before it."""
    found = []
    for example in examples:
        weights = (*example.weights, 0)
        found += [
            example.ids[:end] for end in range(1, len(weights)) if weights[end - 1] and not weights[end]
        ]
    return sorted(found)


async def test_without_the_setting_a_full_context_ends_the_episode():
    with pytest.raises(LimitReached, match="context"):
        await play(PLAIN, compact=False)


@in_both_formats
@pytest.mark.parametrize("output", [150, 5000], ids=["filling slowly", "flooded"])
async def test_rl_and_sft_train_each_reply_once_after_the_prompt_that_it_had(template, output):
    rollout, sampler = await play(template, output=output)
    assert rollout.stop == "submitted" and any(turn.aside for turn in rollout.turns)
    assert trained_with_prompts(to_examples(rollout, 1)) == sorted(sampler.sampled)
    exported = trajectory(rollout, Manifest(kind="eval", settings={}), "t", user_messages_are_output=True)
    for conversations in (from_rollout(rollout, Origin("")), read_trajectory(exported, Origin(""))):
        examples = []
        for conversation in conversations:
            examples += transcribe(conversation, sampler.renderer, CONTEXT, Tally())
        assert trained_with_prompts(examples) == sorted(sampler.sampled)


@in_both_formats
async def test_a_summary_ends_its_branch_and_opens_the_next(template):
    rollout, _ = await play(template)
    index = next(index for index, turn in enumerate(rollout.turns) if turn.aside)
    summary, after = rollout.turns[index : index + 2]
    assert (summary.parent, after.parent, after.tools) == (index - 1, None, rollout.turns[0].tools)
    system, asked = (message.content for message in after.messages)
    assert system == "Be brief."
    assert asked.startswith("Count to twelve.") and asked.endswith(f"\nI reached {index}.")


async def test_the_request_for_a_summary_is_not_learnt_as_output():
    rollout, sampler = await play(WITH_TOOLS)
    example = to_examples(rollout, 1, echo=1)[0]
    echoed = sampler.renderer.decode([id for id, echo in zip(example.ids, example.echo, strict=True) if echo])
    assert "xxx" in echoed and ASKED not in echoed


@in_both_formats
@pytest.mark.parametrize("summary", [None, ""], ids=["a command", "nothing"])
async def test_an_excerpt_stands_in_for_a_summary_that_the_model_does_not_give(template, summary):
    rollout, _ = await play(template, summary=summary)
    index = next(index for index, turn in enumerate(rollout.turns) if turn.aside)
    after = next(turn for turn in rollout.turns[index:] if not turn.aside)
    assert f"echo {index}" in after.messages[-1].content
    assert "rm everything" not in replay_of(rollout, "submit").script
    called = [message.tool_calls for row in from_rollout(rollout, Origin("")) for message in row.messages]
    assert "rm everything" not in str(called)


def served(server, *script, agent="bash", **settings):
    server.script = list(script)
    tasks = write_task("t") if agent == "bash" else write_question()
    evaluate(tasks, agent, model__name="m", model__base_url=server.url, agent__compact=True, **settings)
    (rollout,) = stored("out")
    return rollout


def test_a_server_of_unknown_context_is_asked_with_less_until_it_fits(server):
    script = call("name=done; seq 2000"), FULL, FULL, {"content": "Touch $name."}, call("touch $name\nsubmit")
    rollout = served(server, *script)
    assert (rollout.reward, rollout.submissions) == (1, (2,))
    sizes = [len(json.dumps(request["messages"])) for request in server.requests]
    assert sizes[1] > sizes[2] > sizes[3] > sizes[4] and "name=done" in str(server.requests[3])
    export("out", "sft", "rows.jsonl")
    rows = [json.loads(line)["messages"] for line in Path("rows.jsonl").read_text().splitlines()]
    assert [len(messages) for messages in rows] == [3, 2, 3]
    assert rows[2][1]["content"].endswith("Touch $name.")


@pytest.mark.parametrize("usage", [{"prompt_tokens": 100, "completion_tokens": 700}, None])
def test_a_server_of_known_context_is_asked_before_it_is_full(server, usage):
    first = completion("so " * 700, usage=usage, tool_calls=call("touch done")["tool_calls"])
    rollout = served(server, first, {"content": "Done."}, call("submit"), model__context=1000)
    assert [(turn.parent, turn.aside) for turn in rollout.turns] == [(None, False), (0, True), (None, False)]
    assert [message["role"] for message in server.requests[1]["messages"][-2:]] == ["tool", "user"]
    assert server.requests[1]["tools"] == server.requests[0]["tools"] and rollout.reward == 1


def test_a_context_that_stays_full_ends_the_episode_and_is_graded(server):
    rollout = served(server, call("touch done; seq 300"), FULL)
    assert (rollout.stop, rollout.reward) == ("context", 1) and len(server.requests) < 8


def test_the_code_agent_compacts_too(server):
    cells = [{"content": f"```python\n{code}\n```"} for code in ("x = 42", "final_answer(x)")]
    rollout = served(server, cells[0], FULL, {"content": "It is in x."}, cells[1], agent="code")
    assert (rollout.reward, [turn.aside for turn in rollout.turns]) == (1, [False, True, False])

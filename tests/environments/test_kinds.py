"""Shell tasks, tool tasks and questions in one set."""

import json
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, Message, generate_tasks, load_recipe, load_tasks
from shellcamp.agents.spec import solution_replies
from shellcamp.core.concurrency import gather
from shellcamp.core.records import Key, Turn
from shellcamp.evals.identity import default_folder, stored_settings
from shellcamp.evals.label import _departures
from shellcamp.factory.curriculum.generate import FAMILIES, KINDS, wanted_families
from shellcamp.models.recorder import ModelRequest
from shellcamp.rollout.runner import Runner
from shellcamp.runs.checks import check_recipe
from shellcamp.runs.recipes import load_for_evaluation, load_variant
from shellcamp.store.rollouts import RolloutStore
from tests.support.evaluation import HOST, evaluate, stored
from tests.support.processes import cli
from tests.support.tasks import BLANK_TASK

ONE_OF_EACH = ["copy-noted", "same-owner", "noted-product"]


class Scripted:
    native_tools = True

    def __init__(self, replies: list[Message]):
        self.replies = iter(replies)

    async def respond(self, request: ModelRequest) -> Turn:
        return Turn(reply=next(self.replies))


async def demonstrated(folder, recipe):
    runner, store = Runner(recipe), RolloutStore(Path("rollouts"))
    try:
        return await gather(
            runner.run(
                task,
                Key(task=task.name),
                Scripted(solution_replies(task, recipe.agent_for(task.kind), True)),
                store,
            )
            for task in runner.admit(load_tasks(folder))
        )
    finally:
        runner.close()


@pytest.mark.heavy
async def test_every_familys_demonstration_passes_under_the_mixed_recipe():
    generate_tasks("set", count=1, seed=3, families=["copy-noted"], kinds=["tools", "question"])
    rollouts = await demonstrated("set", load_recipe("mixed", {"agent.command_timeout": 60}))
    assert len(rollouts) == 1 + len(KINDS["tools"]) + len(KINDS["question"])
    assert [each for each in rollouts if (each.reward, each.stop) != (1, "submitted")] == []


@pytest.mark.heavy
@pytest.mark.parametrize("agent", ["tools", "code"])
async def test_one_agent_can_be_shown_every_kind(agent):
    from shellcamp.train.sft import without_summaries  # It imports torch.

    generate_tasks("set", count=1, families=ONE_OF_EACH)
    keys = {"agent.name": agent, "agent.compact_after": 1, "agent.kinds.tools.compact_after": 1}
    recipe = load_variant(None, HOST | keys)
    rollouts = await demonstrated("set", recipe.model_copy(update={"agent": without_summaries(recipe.agent)}))
    assert [(each.reward, each.stop) for each in rollouts] == [(1, "submitted")] * 3


@pytest.mark.heavy
def test_each_kind_is_reported_and_gated_apart():
    generate_tasks("set", count=6, families=ONE_OF_EACH)
    before = evaluate("set", "nop", "before")
    assert {kind: each.mean for kind, each in before.breakdown["kind"].items()} == dict.fromkeys(KINDS, 0)
    evaluate("set", "oracle", "after")
    store = RolloutStore(Path("after/rollouts"))
    for rollout in stored("after"):
        if rollout.key.task.startswith("same-owner"):
            store.put(rollout.model_copy(update={"reward": 0.0}))
    verdict = shellcamp.compare("before", "after")
    assert verdict.verdict == "pass"
    assert {
        kind: (each.delta, each.tasks, each.unpaired, each.verdict) for kind, each in verdict.kinds.items()
    } == {
        "terminal": (1, 6, 0, "pass"),
        "tools": (0, 6, 0, "inconclusive"),
        "question": (1, 6, 0, "pass"),
    }


@pytest.mark.heavy
def test_a_shell_agent_is_refused_tasks_without_a_shell(server):
    done = cli("tasks", "generate", "set", "--kind", "Tools", "--count", 1, "--tier", 3, "--json")
    assert json.loads(done.stdout)["families"] == ["same-owner", "same-size"]
    with pytest.raises(InputError, match="use --agent tools"):
        evaluate("set", "bash", model__name="m", model__base_url=server.url)


def test_families_are_chosen_by_name_and_by_kind():
    assert wanted_families([], []) == list(FAMILIES)
    assert wanted_families(["Copy_File"], ["terminal", "tools"]) == ["copy-file", *KINDS["tools"]]
    assert sum(map(len, KINDS.values())) == len(wanted_families([], KINDS))
    with pytest.raises(InputError, match="did you mean 'question'"):
        wanted_families([], ["questions"])


def test_the_keys_of_a_kind_count_wherever_those_of_the_agent_do():
    for key in ("agent.kinds.tools", "agent.kinds.Tools", "eval.agent.kinds.tools"):
        agent = load_for_evaluation("mixed", {f"{key}.max_turns": 99}).agent
        assert [agent.for_kind(kind).name for kind in KINDS] == ["bash", "code", "code"]
        assert agent.for_kind("tools").max_turns == 99
    with pytest.raises(InputError, match=r"agent\.kinds\.tools\.name = 'oracle' uses no model"):
        check_recipe(load_recipe("mixed", {"agent.kinds.tools.name": "oracle"}))
    keys = {
        "name": "code",
        "functions": ["web_search"],
        "timeout": 1,
        "search_url": "http://me:secret@127.0.0.1/",
    }
    recipe = load_recipe(None, {"agent.kinds.terminal": keys})
    assert "had their time cut" in "".join(_departures([BLANK_TASK], recipe.agent, recipe.rollout))
    assert "secret" not in str(stored_settings(recipe))


def test_new_keys_do_not_rename_the_default_folder_of_an_evaluation():
    def name(**agent):
        return default_folder(Path("set"), [], load_recipe(None, {"agent": agent}), {}).name

    assert name() == "eval-set-bash-1391876e" != name(system="")


def test_the_keys_of_a_kind_are_checked():
    agent = load_recipe("mixed", {"agent.kinds.tools.max_turns": 9}).agent
    assert [agent.for_kind(kind).max_turns for kind in KINDS] == [3, 9, 3]
    with pytest.raises(InputError, match=r"did you mean 'agent\.kinds\.tools\.max_turns'"):
        load_recipe(None, {"agent.kinds.tools.max_turn": 9})
    with pytest.raises(InputError, match=r"agent\.kinds\.tool\b.*'tools'"):
        load_recipe(None, {"agent.kinds.tool.name": "code"})

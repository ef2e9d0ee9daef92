"""Every agent with every kind of task, named in each of the three ways."""

from pathlib import Path

import pytest

import shellcamp
from shellcamp import AgentSettings, Recipe, generate_tasks, load_recipe, load_tasks
from shellcamp.agents.defaults import with_agent_defaults, with_agent_defaults_if_missing
from shellcamp.agents.spec import lacking_ability, solution_replies, spec_named
from shellcamp.agents.table import AGENTS
from shellcamp.core.openenv import Remote
from shellcamp.environments.kind import all_kinds
from shellcamp.models.wire import message_to_wire
from shellcamp.runs.recipes import load_for_evaluation
from tests.support.chat_server import call
from tests.support.evaluation import HOST, stored
from tests.support.tasks import BLANK_TASK, write_task

WAYS = ["agent.name", "agent.kinds.KIND.name", "eval.agent.name"]
EVERY_KIND = {"terminal", "tools", "question", "openenv"}
WORKS_ON = {
    "bash": {"terminal"},
    "tmax": {"terminal"},
    "tools": EVERY_KIND,
    "mcp": EVERY_KIND,
    "code": EVERY_KIND,
    "browser": {"openenv"},
    "terminus-2": {"terminal"},
    "command": {"terminal"},
    "mini-swe-agent": {"terminal"},
    "smolagents": {"terminal"},
    "oracle": EVERY_KIND,
    "nop": EVERY_KIND,
}
FAMILY = {"terminal": "copy-noted", "tools": "same-owner", "question": "noted-product"}
MARKER = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def named(agent, kind, way):
    return {way.replace("KIND", kind): agent}


def test_this_table_is_whole():
    assert WORKS_ON.keys() == AGENTS.keys() and all_kinds().keys() == EVERY_KIND


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", sorted(EVERY_KIND))
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_gets_the_same_settings_and_tasks_however_it_is_named(agent, kind, way):
    settings = load_recipe(None, named(agent, kind, way)).agent_for(kind, "eval")
    defaults = spec_named(agent).defaults
    assert settings == AgentSettings(name=agent, **{**defaults.agent, **defaults.eval_agent})
    task = BLANK_TASK.model_copy(update={"kind": kind, "remote": Remote(url="http://127.0.0.1:1")})
    refusal = lacking_ability(settings, task)
    assert (refusal is None) == (kind in WORKS_ON[agent])
    assert refusal is None or (repr(agent) in refusal and repr(kind) in refusal)


@pytest.mark.heavy
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("agent", "kind"),
    [
        (agent, kind)
        for agent in ("bash", "tmax", "tools", "mcp", "code", "oracle", "nop")
        for kind in FAMILY
        if kind in WORKS_ON[agent]
    ],
)
def test_an_agent_plays_each_kind_that_it_fits(agent, kind, way, server):
    generate_tasks("set", count=1, families=[FAMILY[kind]])
    keys = HOST | named(agent, kind, way)
    if spec_named(agent).uses_model:
        keys |= {"model.name": "m", "model.base_url": server.url}
    recipe = load_recipe(None, keys)
    (task,) = load_tasks("set")
    replies = solution_replies(task, recipe.agent_for(kind, "eval"), True)
    server.script = [message_to_wire(reply) for reply in replies]
    report = shellcamp.evaluate("set", recipe, "out")
    assert (report.errors, report.mean) == (0, 0 if agent == "nop" else 1)
    assert bool(server.requests) == bool(spec_named(agent).uses_model)


@pytest.mark.heavy
@pytest.mark.parametrize("way", WAYS)
def test_tmax_does_not_submit_on_the_word_submit(way, server):
    server.script = [call("echo submit"), call("touch done"), call(MARKER)]
    keys = HOST | named("tmax", "terminal", way) | {"model.name": "m", "model.base_url": server.url}
    shellcamp.evaluate(write_task("t"), load_recipe(None, keys), Path("out"))
    (rollout,) = stored("out")
    assert (rollout.reward, len(rollout.turns)) == (1, 3)


def test_what_a_recipe_sets_wins_over_the_defaults_of_a_kinds_agent():
    keys = {
        "agent.max_turns": 5,
        "agent.kinds.terminal": {"name": "tmax", "max_output": 99},
        "eval.agent.command_timeout": 7,
        "eval.sets.other": {"path": "x", "agent": {"max_format_errors": 2}},
    }
    recipe = load_recipe(None, keys)
    agents = [recipe.agent_for("terminal", phase) for phase in ("train", "eval", "other")]
    assert {(agent.submit, agent.max_turns, agent.max_output) for agent in agents} == {(MARKER, 5, 99)}
    assert [(agent.command_timeout, agent.max_format_errors) for agent in agents] == [
        (120, 1),
        (7, 64),
        (7, 2),
    ]
    assert recipe.agent_for("tools") == AgentSettings(max_turns=5)
    assert with_agent_defaults(recipe) == recipe


def test_a_recipe_that_was_built_in_python_gets_the_defaults_too():
    built = Recipe(agent=AgentSettings(name="tmax"))
    assert with_agent_defaults_if_missing(built) == load_recipe(None, {"agent.name": "tmax"})
    merged = load_for_evaluation(None, {"agent.name": "tmax", "agent.max_format_errors": 2})
    assert with_agent_defaults_if_missing(merged).agent_for("terminal", "eval").max_format_errors == 2

"""`--task` and `--limit`, and the recipe keys behind them."""

import json
from pathlib import Path

import pytest
import tomli_w
from typer.main import get_command
from typer.testing import CliRunner

from shellcamp import InputError, evaluate, load_recipe
from shellcamp.cli.main import app
from shellcamp.runs.recipes import load_for_evaluation
from tests.support.audits import audited
from tests.support.evaluation import HOST
from tests.support.task_sets import prepared, task

ORACLE = ["--agent", "oracle", "--image", "*=host"]


@pytest.fixture(autouse=True)
def tasks(own_folder):
    for name in ("git-a", "git-b", "git-c", "other", "odd[1]"):
        task(f"t/{name}")


def answer(*words):
    return json.loads(CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False).stdout)


def listed(*flags):
    return [row["task"] for row in answer("tasks", "list", "t", *flags)["tasks"]]


def test_every_command_that_takes_tasks_can_choose_among_them():
    root = get_command(app)
    commands = root.commands | root.commands["tasks"].commands
    takers = {
        name: command for name, command in commands.items() if "tasks" in [p.name for p in command.params]
    }
    flags = {
        name: {flag for option in command.params for flag in option.opts} for name, command in takers.items()
    }
    assert len(takers) >= 10
    assert [name for name in takers if not flags[name] >= {"--task", "--limit"}] == []


def test_globs_add_up_and_a_higher_limit_only_adds_tasks():
    assert listed("--task", "git-[ab]", "--task", "odd[1]") == ["git-a", "git-b", "odd[1]"]
    chosen = [set(listed("--task", "git-*", "--limit", str(limit))) for limit in (1, 2, 9)]
    assert chosen[0] < chosen[1] < chosen[2] == {"git-a", "git-b", "git-c"}
    with pytest.raises(InputError, match=r"'otter' matches no task of t; did you mean 'other'"):
        listed("--task", "git-*", "--task", "otter")


@pytest.mark.heavy
def test_commands_make_the_same_choice():
    choice = ["--task", "git-*", "--limit", "2"]
    chosen = listed(*choice)
    assert [
        row["task"] for row in answer("eval", "t", *ORACLE, *choice, "--out", "out")["rollouts"]
    ] == chosen
    assert answer("eval", "t", *ORACLE, "--task", "git-*", "--out", "out")["scored"] == 3
    assert answer("tasks", "build", "t", "--image", "*=host", *choice)["tasks"] == 2
    assert answer("tasks", "split", "t", "--shares", "a=1,b=1", *choice)["tasks"] == 2
    assert answer("tasks", "overlap", "t", "t", *choice)["tasks"] == 2
    audited("t/other")
    for command in (["label", "t", "--dry-run"], ["audit", "t", "--recheck", "--image", "*=host"]):
        assert [row["task"] for row in answer("tasks", *command, *choice)["tasks"]] == chosen


@pytest.mark.heavy
def test_a_recipes_keys_choose_for_eval_and_for_run():
    recipe = load_recipe(None, HOST | {"agent.name": "nop", "tasks.limit": 2})
    assert evaluate("t", recipe, "out").attempts == 2
    task("held/git-held")
    task("held/more")
    sets = prepared(tasks__train="t", tasks__select="git-*")
    assert (len(sets.train), len(sets.held_out)) == (3, 1)
    with pytest.raises(InputError, match="leaves no task of held"):
        prepared(tasks__train="t", tasks__select="other")


@pytest.mark.parametrize(
    "setting",
    [
        "tasks.audit=sound",
        "tasks.train_tiers=1",
        "tasks.held_out_share=0.5",
        "tasks.generate.train=1",
        "eval.sets.a.limit=1",
        "eval.sets.a.select=b",
    ],
)
def test_eval_refuses_keys_that_choose_only_for_run(setting):
    with pytest.raises(InputError, match=f"--set {setting.partition('=')[0]}: chooses tasks only for `run`"):
        answer("eval", "t", *ORACLE, "--set", setting)


def test_eval_takes_the_settings_of_the_set_with_its_path():
    named = {"path": "t", "attempts": 3, "agent": {"max_turns": 8, "max_output": 99}}
    Path("r.toml").write_text(tomli_w.dumps({"eval": {"sets": {"mine": named}}}))
    recipe = load_for_evaluation("r.toml", {"agent.max_turns": 5}, "./t/")
    assert (recipe.eval.attempts, recipe.agent.max_turns, recipe.agent.max_output) == (3, 5, 99)
    assert load_for_evaluation("r.toml", {"eval.attempts": 2}, "t").eval.attempts == 2
    assert load_for_evaluation("r.toml", {}, "t/other").agent.max_turns == 64

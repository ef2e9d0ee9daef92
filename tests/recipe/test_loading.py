"""Recipe files and overrides are read, and their faults are named."""

from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.recipe.loading import parse_override
from shellcamp.runs.recipes import load_for_evaluation


def test_recipe_files_and_overrides():
    Path("r.toml").write_bytes(b"\xef\xbb\xbf\r\n[rl]\r\nsteps = 5\r\n")
    sets = [
        "rl.learning_rate=1e-5",
        "model.name=360",
        "agent.system=Be brief.",
        "sandbox.images.ubuntu:24.04=host",
    ]
    recipe = load_recipe("r.toml", dict(map(parse_override, sets)))
    assert (recipe.rl.steps, recipe.rl.learning_rate, recipe.model.name) == (5, 1e-5, "360")
    assert (recipe.agent.system, recipe.sandbox.images) == ("Be brief.", {"ubuntu:24.04": "host"})
    Path("r.toml").write_text("[rl]\ntemperature = 1")
    with pytest.raises(InputError, match=r"r\.toml: unknown key 'rl\.temperature'.*'sampling\.temperature'"):
        load_recipe("r.toml")


def test_choices_take_any_letter_case():
    recipe = load_recipe(None, {"rl.loss": "GRPO", "agent.name": "Oracle", "model.device": "CPU"})
    assert (recipe.rl.loss, recipe.agent.name, recipe.model.device) == ("grpo", "oracle", "cpu")
    assert load_recipe(None, {"agent.name": "Mine:Agent"}).agent.name == "Mine:Agent"


def test_false_takes_a_table_away():
    recipe = load_recipe("tmax-2b", {"ray": False, "vllm": False, "rl": False})
    assert (recipe.ray, recipe.vllm, recipe.rl) == (None, None, None)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("eval.agent.max_turn", 1, "did you mean 'eval.agent.max_turns'"),
        ("eval.sampling.top_p", 2, "eval.sampling.top_p = 2"),
        ("eval.agent", "tmax", "eval.agent = 'tmax'"),
        ("sampling.top_p", 2, "^sampling.top_p = 2"),
    ],
)
def test_settings_for_evaluation_are_checked(key, value, message):
    with pytest.raises(InputError, match=message):
        load_for_evaluation(None, {key: value})

"""Losses are found by name and checked. The quick tier shows that none of this imports torch."""

import pickle
import sys
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.recipe import LearnerSettings, RlSettings
from shellcamp.runs.recipes import load_for
from shellcamp.train import losses

OWN = """
NORMALISE_ADVANTAGES = True
number = 1
def clipped(new, old, advantages, *, clip, power=2): ...
def short(new, old): ...
def needy(new, old, advantages, *, beta): ...
def unset(new, old, advantages, *, divergence): ...
"""


@pytest.fixture(autouse=True)
def own_losses(own_folder, monkeypatch):
    Path("own_losses.py").write_text(OWN)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("own_losses", None)


@pytest.mark.parametrize(
    ("settings", "options", "normalises"),
    [
        ({}, {}, False),
        ({"loss": "prime", "divergence": 0.3}, {"divergence": 0.3}, False),
        ({"loss": "GRPO", "divergence": 0.3}, {"clip": 0.2}, True),
        ({"loss": "own_losses:clipped", "clip": 0.5}, {"clip": 0.5}, True),
    ],
)
def test_a_loss_gets_the_keys_that_it_has_parameters_for(settings, options, normalises):
    loss = pickle.loads(pickle.dumps(losses.load_loss(RlSettings(**settings))))
    assert (loss.options, loss.normalises_advantages) == (options, normalises)


def test_every_built_in_loss_loads():
    names = losses.loss_names()
    assert {"dppo", "grpo", "prime"} <= set(names)
    assert [losses.load_loss(RlSettings(loss=name)).name for name in names] == names


def test_a_new_file_is_a_new_loss(monkeypatch):
    Path("more").mkdir()
    Path("more/fresh.py").write_text("def loss(new, old, advantages, *, clip): ...")
    monkeypatch.setattr(losses, "__path__", [*losses.__path__, str(Path("more").resolve())])
    assert losses.load_loss(load_recipe(None, {"rl.loss": "fresh", "rl.clip": 0.1}).rl).options == {
        "clip": 0.1
    }
    with pytest.raises(InputError, match=r"rl\.divergence = 0\.1: has no effect"):
        load_recipe(None, {"rl.loss": "fresh", "rl.divergence": 0.1})


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"rl\.loss = 'grop'.*did you mean 'grpo'"):
        load_recipe(None, {"rl.loss": "grop"})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("gone:loss", "cannot be loaded"),
        ("own_losses:number", "is not a function"),
        ("own_losses:short", "too many positional"),
        ("own_losses:needy", "beta"),
        ("own_losses:unset", "divergence"),
        ("__main__:loss", "move the loss into a module"),
    ],
)
def test_a_loss_that_cannot_work_is_refused_before_the_run(loss, message):
    with pytest.raises(InputError, match=message):
        losses.check_loss(RlSettings(loss=loss), LearnerSettings(ranks=2))


def test_only_a_run_imports_an_own_loss_to_see_its_keys():
    keys = {"rl.loss": "own_losses:clipped", "rl.divergence": 0.3}
    assert load_recipe(None, keys).rl.divergence == 0.3 and "own_losses" not in sys.modules
    with pytest.raises(InputError, match=r"rl\.divergence = 0\.3: has no effect"):
        load_for("run", None, keys, None)


def test_a_loss_that_needs_the_missing_torch_passes_a_dry_run():
    Path("own_losses.py").write_text("raise ModuleNotFoundError('No module named torch', name='torch')")
    recipe = load_for("run", None, {"rl.loss": "own_losses:loss", "rl.clip": 0.1}, None)
    losses.check_loss(recipe.rl, recipe.learner)
    with pytest.raises(InputError, match="torch"):
        losses.load_loss(recipe.rl)

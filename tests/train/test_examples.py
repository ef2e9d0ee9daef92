"""Rollouts become weighted training examples."""

import pytest

from shellcamp.train.examples import advantages, to_examples
from tests.support.rollouts import rollout_of, turn_of


def test_echo_falls_on_each_observation_once_and_never_on_the_prompt():
    root = turn_of(prompt_ids=(1, 2), sampled_ids=(3,))
    child = turn_of(parent=0, prompt_ids=(4, 5), sampled_ids=(6,))
    leaves = [turn_of(parent=1, prompt_ids=(n,), sampled_ids=(9,)) for n in (7, 8)]
    first, second = to_examples(rollout_of(1, root, child, *leaves), 2, echo=0.1)
    assert first.echo == (0, 0, 0, 0.1, 0.1, 0, 0.1, 0) and first.weights == (0, 0, 2, 0, 0, 2, 0, 2)
    assert second.echo == (0, 0, 0, 0, 0, 0, 0.1, 0)


def test_advantages():
    assert advantages([1, 0, 0, 0], normalise=False) == [0.75, -0.25, -0.25, -0.25]
    assert advantages([1, 0, 0, 0], normalise=True) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-4)

"""The keys of `[rl]` shape the training reward."""

import pytest

from tests.support.evaluation import paid
from tests.support.rollouts import rollout_of, turn_of


def test_the_length_penalty_grows_with_the_pass_rate():
    def pay(*rewards):
        group = [rollout_of(reward, turn_of(tokens=n)) for reward, n in zip(rewards, (10, 20), strict=True)]
        return paid([*group, rollout_of(None, turn_of(tokens=999))], length_penalty=0.2)

    assert pay(0, 0) == [0, 0]
    assert pay(0, 1) == pytest.approx([-0.05, 0.9])
    assert pay(1, 1) == pytest.approx([0.9, 0.8])


def test_a_pass_without_a_submission_can_train_as_zero():
    group = [rollout_of(1, stop="max_turns"), rollout_of(1), rollout_of(None, stop="error")]
    assert paid(group) == [1, 1]
    assert paid(group, unsubmitted="zero") == [0, 1]

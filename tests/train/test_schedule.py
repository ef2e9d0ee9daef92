"""The learning rate follows its schedule."""

import pytest

from shellcamp.recipe import RlSettings
from shellcamp.train.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, shares):
    settings = RlSettings(learning_rate=1, warmup=2, schedule=schedule)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *shares], 1e-3
    )

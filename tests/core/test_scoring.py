"""The scoring rule, on new rollouts and on those of the first release."""

import json
import random
from pathlib import Path

import pytest

from shellcamp import compare, report
from shellcamp.core.records import Key, Rollout
from shellcamp.core.scoring import ALL_STEPS, Score
from shellcamp.formats.atif import read_trajectory
from shellcamp.formats.conversations import Origin
from tests.support.evaluation import evaluate, stored
from tests.support.processes import cli
from tests.support.tasks import write_task


@pytest.mark.parametrize("seed", range(30))
def test_the_rule_never_raises_a_reward_and_survives_storing(seed):
    rng = random.Random(seed)
    given, share = rng.choice([None, -1, 0, 0.5, 1, 1000]), rng.choice([None, 0, 0.5, 1])
    scores = () if None in (given, share) else (Score(name=ALL_STEPS, value=given * share),)
    tampering = rng.choice([(), ("a finding",)])
    rollout = Rollout(key=Key(task="t"), stop="submitted", reward=given, scores=scores, tampering=tampering)
    assert rollout.verifier_reward == given
    assert Rollout.model_validate_json(rollout.model_dump_json()) == rollout
    if given is None or given < 0:
        assert rollout.reward == given
    else:
        assert rollout.reward == (0 if tampering else given * (1 if share is None else share))


def test_an_exported_trajectory_that_stopped_early_is_no_success():
    extra = {"reward": 1.0, "scores": [{"name": "reward", "value": 1.0}, {"name": "all_steps", "value": 0.5}]}
    (conversation,) = read_trajectory({"agent": {}, "steps": [], "extra": extra}, Origin("a file"))
    assert conversation.origin.reward == 0.5


def store_as_the_first_release_did(folder, **changes):
    """It wrote the verifier's number as `reward`, in the files and in lines of the index's first format."""
    lines = []
    for file in sorted(Path(folder, "rollouts").iterdir()):
        fields = json.loads(file.read_text()) | changes | {"reward": 1.0}
        del fields["verifier_reward"]
        file.write_text(json.dumps(fields))
        outcome = [fields["key"]["task"], 0, 1.0, "submitted", None, None, 0, 0, 0, fields["tampering"], None]
        lines.append([1, *outcome, None, [], [], file.name, file.stat().st_size, file.stat().st_mtime_ns])
    Path(folder, "rollouts.index").write_text("".join(f"\n{json.dumps(line)}" for line in lines))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("changes", "mean"),
    [
        ({"tampering": ["pytest hook /conftest.py"]}, 0),
        ({"scores": [{"name": "reward", "value": 1.0}, {"name": "all_steps", "value": 0.25}]}, 0.25),
    ],
)
def test_rollouts_of_the_first_release_are_counted_by_the_rule(changes, mean):
    for number in range(6):
        write_task(f"tasks/t{number}")
    evaluate("tasks", "nop", "before")
    evaluate("tasks", "nop", "after")
    store_as_the_first_release_did("after", **changes)
    found = report("after")
    assert (found.mean, found.passed, found.verifier.mean, found.verifier.passed) == (mean, 0, 1, 6)
    assert {(rollout.reward, rollout.verifier_reward) for rollout in stored("after")} == {(mean, 1)}
    assert compare("before", "after").delta == mean
    assert evaluate("tasks", "nop", "after").rollouts == found.rollouts  # It resumes, and runs nothing again.
    assert "By the verifiers' own numbers, 6 of 6 passed" in cli("report", "after").stdout

"""A step's rollouts are summed up in its metrics."""

from shellcamp import Message, ToolCall, Turn
from shellcamp.train.health import rollout_metrics
from tests.support.rollouts import rollout_of, turn_of


def test_health_counts_lag_by_token_and_repeats_by_command():
    call = ToolCall(id="1", name="bash", arguments={"command": "ls"})
    calls = [Turn(reply=Message(role="assistant", content=words, tool_calls=(call,))) for words in "ab"]
    fenced = [turn_of(f"{words}\n```bash\n{command}\n```") for words, command in ("ax", "bx", "by")]
    drawn = turn_of(sampled_ids=(1, 2, 3, 4), versions=(3, 5), switches=((1, 4), (2, 5)), truncated=True)
    health = rollout_metrics([rollout_of(1, *calls), rollout_of(0, *fenced), rollout_of(None, drawn)], 5)
    assert drawn.token_versions == [3, 4, 5, 5] and (health["lag"], health["lag_max"]) == (0.75, 2)
    assert (health["repeated_share"], health["truncated_share"]) == (2 / 6, 1 / 6)
    assert (health["error_rate"], health["pass_rate"]) == (1 / 3, 1 / 2)

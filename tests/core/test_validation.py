"""Validation errors read alike wherever they come from."""

import pytest
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from shellcamp.core.validation import explain


class Span(BaseModel):
    model_config = ConfigDict(extra="forbid")
    start: int
    end: int = 10

    @model_validator(mode="after")
    def ordered(self):
        if self.start > self.end:
            raise ValueError("start is after end")
        return self


class Plan(BaseModel):
    spans: list[Span]


def explained(data, limit=1):
    with pytest.raises(ValidationError) as caught:
        Plan.model_validate(data)
    return explain(caught.value, limit)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ({"start": None}, "spans.0.start = None: Input should be a valid integer"),
        ({}, "spans.0.start is required"),
        ({"strat": 1}, "unknown key 'spans.0.strat'"),
        ({"start": 11}, "spans.0: start is after end"),
    ],
)
def test_a_message_has_the_key_the_value_and_the_reason(span, message):
    assert explained({"spans": [span]}) == message


def test_input_that_is_wrong_as_a_whole_gets_only_the_reason():
    assert explained(3).startswith("Input should be a valid dictionary")


def test_several_faults_share_a_line_up_to_the_limit():
    assert explained({"spans": [{}] * 3}, limit=2) == "spans.0.start is required; spans.1.start is required"


def test_huge_keys_and_values_make_a_short_message():
    nested = []
    for _ in range(5000):
        nested = [nested]
    for span in ({"start": "x" * 100_000}, {"start": nested}, {"k" * 100_000: 1}):
        assert len(explained({"spans": [span]})) < 350

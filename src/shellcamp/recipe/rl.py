"""The RL stage."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from shellcamp.recipe.section import AnyCase, Count, Schedule, Section, Weight


class RlSettings(Section):
    steps: PositiveInt = 30
    groups: PositiveInt = 6
    group_size: Annotated[int, Field(ge=2)] = 8
    max_groups: PositiveInt = 96
    learning_rate: PositiveFloat = 2e-4
    loss: Annotated[Literal["dppo", "grpo", "prime"], AnyCase] = "dppo"
    divergence: PositiveFloat | None = None
    clip: PositiveFloat = 0.2
    reward: str = ""
    tampered: Annotated[Literal["zero", "keep"], AnyCase] = "zero"
    checkpoint_every: PositiveInt = 1
    lag: Count = 0
    schedule: Schedule = "constant"
    warmup: Count = 0
    order: Annotated[Literal["even", "signal"], AnyCase] = "even"
    flat_groups: Annotated[Literal["replace", "keep"], AnyCase] = "replace"
    unsubmitted: Annotated[Literal["zero", "keep"], AnyCase] = "keep"
    min_agent_seconds: Weight = 0
    min_verifier_seconds: Weight = 0
    length_penalty: Weight = 0
    echo: Weight = 0
    eval_every: Count = 0

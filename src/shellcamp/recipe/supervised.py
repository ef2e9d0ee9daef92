"""SFT and self-distillation."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from shellcamp.recipe.section import Count, Schedule, Section

Paths = Annotated[
    tuple[Annotated[str, Field(pattern=r"\S")], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class SupervisedSettings(Section):
    epochs: PositiveInt = 2
    batch: PositiveInt = 8
    learning_rate: PositiveFloat = 5e-4
    schedule: Schedule = "constant"
    warmup: Count = 0
    checkpoint_every: PositiveInt = 20


class SftSettings(SupervisedSettings):
    demonstrations: Count = 48
    data: Paths = ()
    min_reward: float = 1
    max_examples: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _data_replaces_solutions(cls, given: Any) -> Any:
        return {"demonstrations": 0} | given if isinstance(given, dict) and given.get("data") else given

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.demonstrations and not self.data:
            raise ValueError("nothing to train on; set sft.data, or raise sft.demonstrations")
        return self


class DistillSettings(SupervisedSettings):
    tasks: PositiveInt = 64
    attempts: PositiveInt = 8
    per_task: PositiveInt = 2
    min_reward: float = 1
    epochs: PositiveInt = 1
    learning_rate: PositiveFloat = 2e-4

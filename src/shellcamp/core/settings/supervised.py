"""SFT and self-distillation."""

from pydantic import PositiveFloat, PositiveInt

from shellcamp.core.settings.section import Count, Schedule, Section


class SftSettings(Section):
    demonstrations: PositiveInt = 48
    epochs: PositiveInt = 2
    batch: PositiveInt = 8
    learning_rate: PositiveFloat = 5e-4
    schedule: Schedule = "constant"
    warmup: Count = 0


class DistillSettings(Section):
    tasks: PositiveInt = 64
    attempts: PositiveInt = 8

"""The learning rate as a function of the step alone, so that a resumed run needs no state for it."""

import math

from shellcamp.recipe.training import StageSettings


def learning_rate(settings: StageSettings, step: int, steps: int) -> float:
    """Return the learning rate of optimizer step `step`, out of `steps` in all.

    Steps count from 1, and the last still has a rate above zero.
    """
    if step <= settings.warmup:
        return settings.learning_rate * step / settings.warmup
    progress = (step - settings.warmup - 1) / (steps - settings.warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * factors[settings.schedule]

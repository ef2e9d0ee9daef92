"""A batch of examples, and a learner that has been trained on it."""

import random
from functools import partial

from shellcamp.core.records import Example
from shellcamp.recipe import LearnerSettings
from shellcamp.train import losses
from shellcamp.train.learner import Learner
from shellcamp.train.losses import dppo
from tests.support.tiny_models import load

DPPO = partial(dppo.loss, divergence=0.1)


def batch():
    """Return examples with shared prompts, replies that part late, observations, and signed weights."""
    rng, examples = random.Random(0), []
    for prompt in ([5, 6, 7, 8], [5, 6, 9], [11]):
        for _ in range(5):
            rest = [rng.randrange(2, 4) for _ in range(rng.randrange(2, 30))]
            weight = rng.uniform(-1, 1)
            weights = [0.0] * len(prompt) + [weight * (index % 7 < 4) for index in range(len(rest))]
            examples.append(Example((*prompt, *rest), tuple(weights), (-6.0,) * len(weights)))
    return [*examples, examples[0]]


def trained_a_little(folder, rank, device="cpu", **options):
    """Return a model and its learner after one step. A fresh adapter is zero, which hides most faults."""
    model = load(folder, device)
    learner = Learner(model, LearnerSettings(lora_rank=rank, **options), 0)
    learner.step(batch(), losses.cross_entropy, tokens=10, learning_rate=3e-3)
    return model, learner

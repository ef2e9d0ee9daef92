"""Run fla's real kernels on a CPU, in Triton's interpreter, and save what a learner computes with them.

This is a program, since Triton must be told to interpret before anything imports it.

    python -m tests.support.interpreted_kernels MODEL EXAMPLES RESULT
"""

import os
import sys

os.environ |= {"TRITON_INTERPRET": "1", "FLA_CACHE_RESULTS": "0"}

import torch
from triton.runtime import autotuner

from shellcamp.engine import delta_rule
from shellcamp.engine.kernels import kernels_error
from shellcamp.recipe import LearnerSettings
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy
from tests.support.tiny_models import load


class Counter(int):
    """A kernel's loop counter. The interpreter would give a plain int, which cannot be cast."""

    def to(self, _):
        return self


def main(model, examples_file, result_file):
    # Without a GPU there is nothing to time, so each kernel takes its first configuration.
    autotuner.Autotuner._bench = lambda *_, **__: [0.0]
    assert not kernels_error()
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops.common"):
            module.range = lambda *bounds: map(Counter, range(*bounds))
    delta_rule.uses_kernels = lambda _: True
    delta_rule._run_chunks = delta_rule.conv1d = None  # The fallback must have no part in the result.
    examples = torch.load(examples_file, weights_only=False)
    learner = Learner(load(model), LearnerSettings(lora_rank=0, micro_batch_tokens=1000), 0)
    metrics = learner.backward(examples, cross_entropy, tokens=100)
    gradients = {name: parameter.grad for name, parameter in learner.parameters.items()}
    torch.save((metrics["loss"], gradients), result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])

# /// script
# requires-python = ">=3.11"
# dependencies = ["shellcamp", "trl>=1.20"]
# tool.uv.sources.shellcamp = { path = ".." }
# tool.shellcamp = { args = ["{model}"], timeout = 1800 }
# ///
"""TRL's GRPOTrainer on shellcamp's tasks. Optional arguments: MODEL (its template must call tools), STEPS."""

import os
import sys
from tempfile import TemporaryDirectory

from trl import GRPOConfig, GRPOTrainer

from shellcamp import TrlTasks, generate_tasks, load_recipe

model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 2
recipe = load_recipe(None, {"sandbox.images": {"*": "host"}})
sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 128}
with TemporaryDirectory() as folder:
    generate_tasks(folder, count=1)
    with TrlTasks(os.getenv("SHELLCAMP_TASKS", folder), recipe) as tasks:
        GRPOTrainer(
            model,
            args=GRPOConfig("runs/trl", max_steps=steps, logging_steps=1, bf16=False, **sizes),
            train_dataset=tasks.dataset,
            environment_factory=tasks.environment_factory,
            reward_funcs=tasks.reward,
        ).train()

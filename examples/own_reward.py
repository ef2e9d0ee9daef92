# /// script
# requires-python = ">=3.11"
# dependencies = ["shellcamp"]
# tool.uv.sources.shellcamp = { path = ".." }
# ///
"""Your own reward: a part of a rubric, tried on stored rollouts. `run` trains with the same keys."""

from pathlib import Path
from tempfile import TemporaryDirectory

from shellcamp import Environment, Model, Rollout, Task, evaluate, load_recipe, training_rewards


def few_calls(rollout: Rollout, task: Task) -> float | None:
    """Only for a pass, or doing nothing would pay best."""
    return 1 / max(1, len(rollout.calls)) if rollout.passed else None


class Counter:
    """Stands in for a model: it makes a needless call for each word, and always answers 4."""

    async def run(self, environment: Environment, model: Model) -> str:
        for word in environment.instruction.split()[1:]:
            await environment.call("look_up", {"word": word})
        await environment.call("final_answer", {"answer": 4})
        return "submitted"


if __name__ == "__main__":
    parts = {"correctness": 0.8, "few_calls": {"weight": 0.2, "function": "__main__:few_calls"}}
    recipe = load_recipe(None, {"agent.name": "__main__:Counter", "reward.parts": parts})
    with TemporaryDirectory() as folder:
        tasks, out = Path(folder, "sums.csv"), Path(folder, "out")
        tasks.write_text("id,question,answer\nshort,2+2?,4\nwordy,What is 2 squared?,4\nwrong,2+3?,5\n")
        print(f"evaluation: {evaluate(tasks, recipe, out).mean:.2f}")
        for payment in training_rewards(tasks, recipe, out):
            values = {name: part.value for name, part in payment.parts.items()}
            print(f"{payment.key.task}: {payment.total:.2f} {values}")

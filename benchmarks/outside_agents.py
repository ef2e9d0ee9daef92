"""The gap between sampler's and learner's log-probs in RL steps, for outside agents and the bash agent.

    python benchmarks/outside_agents.py [--python VENV] [--json]

The task pays at random, so that every group has a gradient whatever the model can do.
"""

import argparse
import json
import tempfile
from pathlib import Path

import shellcamp

TASK = {
    "task.toml": '[environment]\ndocker_image = "base"\nworkdir = "/app"\nnetwork_mode = "no-network"\n',
    "tests/test.sh": "#!/bin/bash\necho 0.$RANDOM > /logs/verifier/reward.txt\n",
}


def write_task(folder: Path, instruction: str) -> str:
    (folder / "tests").mkdir(parents=True)
    for name, text in (TASK | {"instruction.md": instruction}).items():
        (folder / name).write_text(text)
    return str(folder)


def measure(agent: str, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    settings = {
        "model.name": options.model,
        "agent.name": agent,
        "agent.python": options.python,
        "agent.max_turns": 2,
        "sampling.max_tokens": options.tokens,
        "sandbox.images": {"*": "host"},
        "tasks.train": write_task(folder / "train", "Print how many files /etc has."),
        "tasks.held_out": write_task(folder / "held_out", "Create an empty file named done."),
        "eval.agent": {"name": "bash", "max_turns": 1},  # Only the steps are of interest.
        "rl.steps": options.steps,
        "rl.groups": 1,
        "rl.group_size": 2,
    }
    shellcamp.run(shellcamp.load_recipe(None, settings), folder / "run")
    steps = [json.loads(line) for line in (folder / "run/rl/metrics.jsonl").read_text().splitlines()]
    means = {key: sum(step[key] for step in steps) / len(steps) for key in ("logprob_gap", "break_share")}
    sums = {key: sum(step[key] for step in steps) for key in ("turns", "trained_tokens", "errors")}
    return means | sums | {"logprob_gap_max": max(step["logprob_gap_max"] for step in steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--agents", nargs="+", default=["bash", "mini-swe-agent", "smolagents"])
    parser.add_argument("--python", default="", help="a virtual environment with the agents; else pip")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48, help="of a reply")
    parser.add_argument("--json", action="store_true")
    options, results = parser.parse_args(), {}
    for agent in options.agents:
        with tempfile.TemporaryDirectory() as folder:
            results[agent] = measure(agent, options, Path(folder))
        if not options.json:
            print(
                agent, *(f"{key} {value:.3g}" for key, value in results[agent].items()), sep=", ", flush=True
            )
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()

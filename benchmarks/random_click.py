"""What a click on a random listed element scores on the miniwob recipe's held-out seeds.

It has the format right and reads nothing, so only what a model scores above it comes from the page.
"""

import argparse
import random
import re

import shellcamp
from shellcamp.agents.browser import shorten


class RandomClick:
    def __init__(self) -> None:
        self._random = random.Random(0)

    async def run(self, environment: shellcamp.Environment, model: shellcamp.Model) -> str:
        listed = re.findall(r": (click\('\w+'\))$", shorten(environment.instruction), re.M)
        await environment.call("step", {"action_str": self._random.choice(listed)})
        return "submitted"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--attempts", type=int, default=2)
    parser.add_argument("--out", default="runs/random-click")
    options = parser.parse_args()
    keys = {"agent.name": "__main__:RandomClick", "model.name": "", "eval.attempts": options.attempts}
    report = shellcamp.evaluate(options.url, shellcamp.load_recipe("miniwob", keys), options.out)
    for family, part in report.breakdown["family"].items():
        print(f"{family}: {part.mean:.3f}")
    print(f"all: {report.mean:.3f}, with {report.errors} errors")

# /// script
# requires-python = ">=3.11"
# dependencies = ["shellcamp"]
# tool.uv.sources.shellcamp = { path = ".." }
# ///
"""Your own agent: it adds numbers itself, and asks a model the rest. Optional arguments: MODEL BASE_URL."""

import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from shellcamp import AgentSettings, Environment, Message, Model, evaluate, load_recipe


class Adder:
    def __init__(self, settings: AgentSettings) -> None:
        self.system = Message(role="system", content=settings.system or "Reply with the answer alone.")

    async def run(self, environment: Environment, model: Model) -> str:
        if found := re.search(r"(\d+) plus (\d+)", environment.instruction):
            answer = int(found[1]) + int(found[2])
        else:  # The turn is recorded, so this agent can be trained as it is.
            question = Message(role="user", content=environment.instruction)
            answer = (await model.reply([self.system, question])).content
        await environment.call("final_answer", {"answer": answer})
        return "submitted"


if __name__ == "__main__":
    given = sys.argv[1:] or filter(None, map(os.getenv, ("SHELLCAMP_MODEL", "SHELLCAMP_BASE_URL")))
    server = dict(zip(("model.name", "model.base_url"), given, strict=False))
    rows = ["question,answer", "What is 17 plus 25?,42", "What is 8 plus 9?,17"]
    rows += ["Which planet is the largest?,Jupiter"] if server else []
    with TemporaryDirectory() as folder:
        (tasks := Path(folder, "questions.csv")).write_text("\n".join(rows))
        recipe = load_recipe(None, {"agent.name": "__main__:Adder", **server})
        print("passed {0.passed} of {0.attempts}".format(evaluate(tasks, recipe, Path(folder, "out"))))

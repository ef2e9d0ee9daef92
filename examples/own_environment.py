# /// script
# requires-python = ">=3.11"
# dependencies = ["shellcamp"]
# tool.uv.sources.shellcamp = { path = ".." }
# ///
"""Your own environment: a game of higher or lower. To train on it, give a recipe the same key."""

from pathlib import Path
from tempfile import TemporaryDirectory

from shellcamp import PlainEnvironment, Result, Score, Tool, evaluate, load_recipe

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}}


class Game(PlainEnvironment):
    tools = (Tool(name="guess", description="Try a whole number.", parameters=NUMBER),)
    misses = ()

    async def call(self, tool: str, arguments: dict, *, timeout: float | None = None) -> Result:
        if not (guess := str(arguments.get("n"))).isdecimal():
            return Result(output="n must be a whole number", exit_code=1)
        self.misses += (miss := int(guess) - int(self.task.question.answer),)
        return Result(output="lower" if miss > 0 else "higher" if miss else "right")

    async def solve(self) -> Result:
        return await self.call("guess", {"n": self.task.question.answer})

    async def grade(self) -> list[Score]:
        return [Score(name="reward", value=0 in self.misses[:7])]


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        (tasks := Path(folder, "games.csv")).write_text("question,answer\nFind my number in 7 tries.,37\n")
        for agent in ("oracle", "nop"):  # With a model, "tools" plays it.
            recipe = load_recipe(None, {"rollout.environment": "__main__:Game", "agent.name": agent})
            print(agent, evaluate(tasks, recipe, Path(folder, agent)).mean)

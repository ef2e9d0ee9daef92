"""Servers built with the real `openenv` package, each below a path of one port. For the peers' Python."""

import socket
import time
from collections import Counter

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field, field_validator

counts = Counter()
"""Of the environments made, the resets, and each action."""


class Say(Action):
    text: str = Field(description="a number")

    @field_validator("text")
    @classmethod
    def polite(cls, text):
        if text == "rude":
            raise ValueError("be polite")
        return text


class Page(Observation):
    goal: str = ""
    page: str = ""
    screenshot: list[list[list[int]]] | None = None


class Guess(Environment):
    """Say the seed. Other words make it misbehave."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        super().__init__()
        counts["made"] += 1

    def reset(self, seed=None, episode_id=None, title="guess"):
        counts["reset"] += 1
        if title == "broken":
            raise RuntimeError("no such page")
        self.secret = {"left": "touch a\nsubmit", "right": "touch b\nsubmit"}.get(title, str(seed))
        return Page(
            goal=f"Say {seed}.", page=title, screenshot=[[[7, 7, 7]] * 30] * 30, metadata={"k": "hid"}
        )

    def step(self, action):
        word, _, rest = action.text.partition(" ")
        counts[word] += 1
        if word == "raise":
            raise ValueError("illegal move")
        if word == "wait":
            time.sleep(float(rest))
            return Page(page="waited", reward=1.0)
        if word in ("earn", "end"):
            reward = {"null": None, "true": True}.get(rest, rest)
            return Page(page="noted", done=word == "end", reward=float(rest) if reward is rest else reward)
        return Page(page="heard", done=True, reward=float(action.text == self.secret))


class Move(Action):
    x: int = Field(ge=0)
    y: int = 0


class Listed(Guess):
    def list_splits(self):
        return ["train", "test"]

    def list_tasks(self, split):
        return [
            {"id": f"{split}-{n}", "answer": f"secret {split}"} for n in range(3 if split == "test" else 4)
        ]

    def reset(self, split, index):
        self.target = index + 10 * (split == "test")
        return Page(goal=f"Go to {self.target}.")

    def step(self, action):
        return Page(page="moved", done=True, reward=float(action.x == self.target))


class Tbench2Action(Action):
    action_type: str = "exec"
    command: str = ""


class Output(Observation):
    instruction: str = ""
    output: str = ""
    success: bool = True
    task_path: str = "/secret"


class Shell(Guess):
    """Runs nothing."""

    def reset(self, seed=None):
        self.commands = []
        return Output(instruction="Create done.")

    def step(self, action):
        if action.action_type == "evaluate":
            return Output(
                done=True, reward=None if "wreck" in self.commands else "touch done" in self.commands
            )
        self.commands.append(action.command)
        time.sleep(2 * (action.command == "sleep"))
        return Output(output=f"ran {action.command}", success=action.command != "false")


class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        @tools.tool
        def submit(total: int) -> str:
            """Hand in the total."""
            self.given = total
            return "thanks"

        super().__init__(tools)

    def reset(self, seed=None, **_):
        self.total, self.given = seed + 2, None
        return Observation(metadata={"task": f"Submit {seed} plus 2."})

    def _step_impl(self, action, **_):
        return Observation(done=True, reward=float(self.given == self.total))

    async def step_async(self, action, **_):
        seen = await super().step_async(action)
        if self.given is not None:
            seen.done, seen.reward = True, float(self.given == self.total)
        return seen


app = FastAPI()
for path, (environment, action, observation, seats) in {
    "guess": (Guess, Say, Page, 64),
    "small": (Guess, Say, Page, 1),
    "listed": (Listed, Move, Page, 8),
    "shell": (Shell, Tbench2Action, Output, 8),
    "adder": (Adder, CallToolAction, CallToolObservation, 8),
    "both": (Adder, Say, Observation, 8),
}.items():
    app.mount(f"/{path}", create_fastapi_app(environment, action, observation, seats))


@app.get("/counts")
def take_counts():
    taken = dict(counts)
    counts.clear()
    return taken


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])

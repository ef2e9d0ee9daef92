"""Which agent works on which kind of task."""

from collections.abc import Callable
from typing import get_args

from shellcamp.agents.baselines import NopAgent, OracleAgent
from shellcamp.agents.bash import BashAgent
from shellcamp.agents.browser import BrowserAgent
from shellcamp.agents.code import CodeAgent
from shellcamp.agents.command import OUTSIDE, CommandAgent
from shellcamp.agents.mcp import McpAgent
from shellcamp.agents.terminus import TerminusAgent
from shellcamp.agents.tmax import TmaxAgent
from shellcamp.agents.tools import ToolsAgent
from shellcamp.core.errors import InputError, suggest
from shellcamp.core.plugins import build_object
from shellcamp.core.protocols import Agent
from shellcamp.core.task import Kind, Task
from shellcamp.recipe import AgentSettings

WITHOUT_MODEL = ("oracle", "nop")
_BUILT_IN: dict[str, Callable[[AgentSettings], Agent]] = {
    "bash": BashAgent,
    "browser": BrowserAgent,
    "code": CodeAgent,
    "tmax": TmaxAgent,
    "terminus-2": TerminusAgent,
    "tools": ToolsAgent,
    "mcp": McpAgent,
    **dict.fromkeys(OUTSIDE, CommandAgent),
    "oracle": lambda _: OracleAgent(),
    "nop": lambda _: NopAgent(),
}


def make_agent(settings: AgentSettings) -> Agent:
    if ":" in settings.name:
        agent: Agent = build_object("agent.name", settings.name, settings)
        return agent
    if settings.name not in _BUILT_IN:
        raise InputError(f"unknown agent {settings.name!r}; {suggest(settings.name, _BUILT_IN)}")
    return _BUILT_IN[settings.name](settings)


def make_agents(settings: AgentSettings) -> dict[Kind, Agent]:
    common = make_agent(settings)
    return {
        kind: make_agent(settings.for_kind(kind)) if kind in settings.kinds else common
        for kind in get_args(Kind)
    }


def needs_model(name: str) -> bool:
    """The user's own agent may or may not."""
    return name in _BUILT_IN and name not in WITHOUT_MODEL


def misfit(settings: AgentSettings, kind: Kind) -> str | None:
    """Why the agent for this kind cannot work on it."""
    name = settings.for_kind(kind).name
    if name == "browser" and kind != "openenv":
        return f"the agent 'browser' needs a BrowserGym server, not a task of the kind {kind!r}; use another"
    if kind == "terminal" or name not in ("bash", "tmax", "terminus-2", *OUTSIDE):
        return None
    better = "code" if kind == "question" else "tools"
    return (
        f"the agent {name!r} needs a shell, which a task of the kind {kind!r} has not; "
        f"use --agent {better}, or set agent.kinds.{kind}.name = {better!r}"
    )


def cannot_answer(settings: AgentSettings, task: Task) -> str | None:
    """Why the agent would fail a terminal task that is graded by its answer or by its output."""
    name = settings.for_kind(task.kind).name
    if task.wants_answer and name in ("tmax", "terminus-2", *OUTSIDE):
        return f"the agent {name!r} has no way to hand in an answer; use --agent bash"
    if any(step.references for step in task.steps) and name in ("code", "terminus-2", *OUTSIDE):
        return f"the task is graded by one command's output, which {name!r} does not give; use --agent bash"
    return None

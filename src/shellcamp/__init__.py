"""Turn a small open model into a better terminal agent, and show by how much."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shellcamp.agents.mcp import serve_mcp
    from shellcamp.bridges.trl.tasks import TrlTasks
    from shellcamp.core.errors import InputError, LimitReached, ServiceError, ShellcampError
    from shellcamp.core.protocols import Agent, Environment, Model
    from shellcamp.core.records import Message, Result, Rollout, Tool, ToolCall, Turn, Verdict
    from shellcamp.core.scoring import Score
    from shellcamp.core.task import Task
    from shellcamp.environments.own import PlainEnvironment
    from shellcamp.evals.command import evaluate
    from shellcamp.evals.gate import compare
    from shellcamp.evals.report import Report, report
    from shellcamp.factory.curriculum.generate import generate_tasks
    from shellcamp.recipe import AgentSettings, Recipe
    from shellcamp.rewards.payment import Payment
    from shellcamp.runs.outcome import Outcome
    from shellcamp.runs.recipes import load_recipe
    from shellcamp.runs.rescoring import training_rewards
    from shellcamp.runs.run import run
    from shellcamp.tasks.discover import load_tasks

__all__ = [
    "Agent",
    "AgentSettings",
    "Environment",
    "InputError",
    "LimitReached",
    "Message",
    "Model",
    "Outcome",
    "Payment",
    "PlainEnvironment",
    "Recipe",
    "Report",
    "Result",
    "Rollout",
    "Score",
    "ServiceError",
    "ShellcampError",
    "Task",
    "Tool",
    "ToolCall",
    "TrlTasks",
    "Turn",
    "Verdict",
    "compare",
    "evaluate",
    "generate_tasks",
    "load_recipe",
    "load_tasks",
    "report",
    "run",
    "serve_mcp",
    "training_rewards",
]

# A name is imported on first use, since importing any module of the package runs this file.
_MODULES = {
    "agents.mcp": "serve_mcp",
    "core.errors": "InputError LimitReached ServiceError ShellcampError",
    "core.protocols": "Agent Environment Model",
    "core.records": "Message Result Rollout Tool ToolCall Turn Verdict",
    "core.scoring": "Score",
    "core.task": "Task",
    "recipe": "AgentSettings Recipe",
    "environments.own": "PlainEnvironment",
    "evals.gate": "compare",
    "evals.report": "Report report",
    "factory.curriculum.generate": "generate_tasks",
    "evals.command": "evaluate",
    "runs.outcome": "Outcome",
    "runs.recipes": "load_recipe",
    "runs.rescoring": "training_rewards",
    "runs.run": "run",
    "bridges.trl.tasks": "TrlTasks",
    "rewards.payment": "Payment",
    "tasks.discover": "load_tasks",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"shellcamp.{module}"), name)
                return value
        raise AttributeError(f"module 'shellcamp' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

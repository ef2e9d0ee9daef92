"""Turn a small open model into a better terminal agent, and show by how much.

The names that this module exports are the public Python API. Importing any module of the package runs
this file, so each export is imported only when it is first used. To read the code, start at `core`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_EXPORTS = {
    "Agent": "shellcamp.core.protocols",
    "AgentSettings": "shellcamp.recipe",
    "Environment": "shellcamp.core.protocols",
    "InputError": "shellcamp.core.errors",
    "LimitReached": "shellcamp.core.errors",
    "Message": "shellcamp.core.records",
    "Model": "shellcamp.core.protocols",
    "Outcome": "shellcamp.runs.outcome",
    "Payment": "shellcamp.rewards.payment",
    "PlainEnvironment": "shellcamp.environments.own",
    "Recipe": "shellcamp.recipe",
    "Report": "shellcamp.evals.report",
    "Result": "shellcamp.core.records",
    "Rollout": "shellcamp.core.records",
    "Score": "shellcamp.core.scoring",
    "ServiceError": "shellcamp.core.errors",
    "ShellcampError": "shellcamp.core.errors",
    "Task": "shellcamp.core.task",
    "Tool": "shellcamp.core.records",
    "ToolCall": "shellcamp.core.records",
    "TrlTasks": "shellcamp.bridges.trl.tasks",
    "Turn": "shellcamp.core.records",
    "Verdict": "shellcamp.core.records",
    "compare": "shellcamp.evals.gate",
    "evaluate": "shellcamp.evals.command",
    "generate_tasks": "shellcamp.factory.curriculum.generate",
    "load_recipe": "shellcamp.runs.recipes",
    "load_tasks": "shellcamp.tasks.discover",
    "report": "shellcamp.evals.report",
    "run": "shellcamp.runs.run",
    "serve_mcp": "shellcamp.agents.mcp",
    "training_rewards": "shellcamp.runs.rescoring",
}
"""Each public name, and the module that defines it."""

if TYPE_CHECKING:
    # Type checkers and editors cannot follow the table, and take `X as X` for an export. A test keeps these
    # lines in step with the table.
    from shellcamp.agents.mcp import serve_mcp as serve_mcp
    from shellcamp.bridges.trl.tasks import TrlTasks as TrlTasks
    from shellcamp.core.errors import InputError as InputError
    from shellcamp.core.errors import LimitReached as LimitReached
    from shellcamp.core.errors import ServiceError as ServiceError
    from shellcamp.core.errors import ShellcampError as ShellcampError
    from shellcamp.core.protocols import Agent as Agent
    from shellcamp.core.protocols import Environment as Environment
    from shellcamp.core.protocols import Model as Model
    from shellcamp.core.records import Message as Message
    from shellcamp.core.records import Result as Result
    from shellcamp.core.records import Rollout as Rollout
    from shellcamp.core.records import Tool as Tool
    from shellcamp.core.records import ToolCall as ToolCall
    from shellcamp.core.records import Turn as Turn
    from shellcamp.core.records import Verdict as Verdict
    from shellcamp.core.scoring import Score as Score
    from shellcamp.core.task import Task as Task
    from shellcamp.environments.own import PlainEnvironment as PlainEnvironment
    from shellcamp.evals.command import evaluate as evaluate
    from shellcamp.evals.gate import compare as compare
    from shellcamp.evals.report import Report as Report
    from shellcamp.evals.report import report as report
    from shellcamp.factory.curriculum.generate import generate_tasks as generate_tasks
    from shellcamp.recipe import AgentSettings as AgentSettings
    from shellcamp.recipe import Recipe as Recipe
    from shellcamp.rewards.payment import Payment as Payment
    from shellcamp.runs.outcome import Outcome as Outcome
    from shellcamp.runs.recipes import load_recipe as load_recipe
    from shellcamp.runs.rescoring import training_rewards as training_rewards
    from shellcamp.runs.run import run as run
    from shellcamp.tasks.discover import load_tasks as load_tasks
else:  # A type checker that saw `__getattr__` would accept any name.
    __all__ = list(_EXPORTS)

    def __getattr__(name: str) -> object:
        """Import an export at its first use, and keep it for the next."""
        if name not in _EXPORTS:
            raise AttributeError(f"module 'shellcamp' has no attribute {name!r}")
        value = getattr(import_module(_EXPORTS[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        """List the exports too, whether or not they have been imported."""
        return sorted({*globals(), *_EXPORTS})

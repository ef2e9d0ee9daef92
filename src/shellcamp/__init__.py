"""Turn a small open model into a better terminal agent, and show by how much."""

from shellcamp.agents.mcp import serve_mcp
from shellcamp.core.errors import InputError, LimitReached, ServiceError, ShellcampError
from shellcamp.core.protocols import Agent, Environment, Model
from shellcamp.core.records import Message, Result, Rollout, Score, Task, Tool, ToolCall, Turn, Verdict
from shellcamp.core.settings import AgentSettings, Recipe
from shellcamp.environments.plain import PlainEnvironment
from shellcamp.evals.gate import compare
from shellcamp.evals.report import Report, report
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.pipeline.evaluation import evaluate
from shellcamp.pipeline.outcome import Outcome
from shellcamp.pipeline.recipe import load_recipe
from shellcamp.pipeline.rescoring import training_rewards
from shellcamp.pipeline.run import run
from shellcamp.pipeline.trl_tasks import TrlTasks
from shellcamp.rewards.payment import Payment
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

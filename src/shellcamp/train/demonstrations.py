"""A task's solution, as the replies that make an agent carry it out."""

from collections.abc import Sequence

from shellcamp.agents.bash import BashAgent
from shellcamp.agents.code import CodeAgent
from shellcamp.agents.tools import ToolsAgent
from shellcamp.core.records import Message, Task
from shellcamp.environments.session.signatures import python_name
from shellcamp.environments.terminal.solution import solution_calls, solution_turns
from shellcamp.environments.tools.reader import Call
from shellcamp.recipe import AgentSettings, Recipe

_USUAL_AGENT = {"terminal": "bash", "tools": "tools", "question": "code", "openenv": "tools"}


def solution_replies(task: Task, settings: AgentSettings, native_tools: bool) -> list[Message]:
    """Empty if it has no solution. A user's own agent gets those of the usual agent for the kind."""
    settings = settings.for_kind(task.kind)
    agent = _USUAL_AGENT[task.kind] if ":" in settings.name else settings.name
    if not (calls := _calls(task)):
        return []
    if agent == "code":
        return CodeAgent(settings).demonstrate(_cells(task, calls))
    if agent in ("tools", "mcp"):
        return ToolsAgent(settings).demonstrate(calls, native_tools)
    return BashAgent(settings).demonstrate([arguments["command"] for _, arguments in calls], native_tools)


def without_summaries(recipe: Recipe) -> Recipe:
    """A solution has no summary to give, so its next step would be taken for one."""
    never = {"compact_after": None}
    agent = recipe.agent.overridden(never | {"kinds": dict.fromkeys(recipe.agent.kinds, never)})
    return recipe.model_copy(update={"agent": agent})


def _calls(task: Task) -> list[Call]:
    if task.kind != "terminal":
        return solution_calls(task)
    return [("bash", {"command": turn}) for turn in solution_turns(task)]


def _cells(task: Task, calls: Sequence[Call]) -> Sequence[str]:
    if task.question:
        return task.question.solution
    return [
        f"{python_name(name)}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        for name, arguments in calls
    ]

"""`AgentSpec`, the description that each agent gives of itself, and the functions that read it.

No module outside this package compares an agent's name. It asks `spec_of(settings)` what the agent needs and
what it can do. To add an agent, write a module with its class and an `AgentSpec`, and add a line to
`table.py`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from shellcamp.agents.table import AGENTS
from shellcamp.core.errors import InputError, suggest
from shellcamp.core.plugins import build_object
from shellcamp.core.protocols import Agent
from shellcamp.core.records import Message, Rollout
from shellcamp.core.task import Task
from shellcamp.environments.kind import Offer, kind_of, offers
from shellcamp.recipe import AgentSettings

if TYPE_CHECKING:
    from shellcamp.sandbox.images.kit import Kit

LOOP_KEYS = frozenset({"system", "max_format_errors", "max_output", "command_timeout"})
"""The keys of `[agent]` that are read by every agent whose prompt and loop are shellcamp's own."""


@dataclass(frozen=True)
class Defaults:
    """The default settings that come with an agent, with a field for each table of the recipe.

    `eval_agent` stands for `[eval.agent]`, and `eval_sampling` for `[eval.sampling]`. What a recipe sets
    wins.
    """

    agent: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    eval_agent: Mapping[str, Any] = field(default_factory=dict)
    eval_sampling: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    rl: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentSpec:
    """All that the rest of shellcamp knows about an agent."""

    make: Callable[[AgentSettings], Agent]
    """Makes the agent, or raises InputError if its settings are wrong."""
    keys: frozenset[str] = frozenset()
    """The keys of `[agent]` that it reads. The budgets of turns, tokens and time act on every agent."""
    idle_keys: Callable[[AgentSettings], Mapping[str, str]] = lambda settings: {}
    """Returns those of its `keys` that have no effect under the given settings, each with what it needs.

    An example is `{"search_url": "'web_search' in agent.functions"}`.
    """
    needs: Offer | None = None
    """What a task must offer, such as "shell". With None, the agent works on every kind of task."""
    uses_model: bool | None = True
    """Whether it asks a model. This is None for the user's own agent, of which that is not known."""
    defaults: Defaults = Defaults()
    demonstrate: Callable[[AgentSettings, Task, bool], list[Message]] | None = None
    """Writes the model's replies that would make the agent carry out a task's solution, for SFT.

    Its third argument says whether the model has tool calls of its own.
    """
    hands_in_answers: bool = True
    """Whether it can end a terminal task with an answer."""
    runs_single_commands: bool = True
    """Whether its commands go through the tool `bash`, so that a task can grade the last one's output."""
    user_messages_are_output: bool = False
    """Whether each user message that it sends after a reply holds only the output of that reply's action."""
    unread_turns: Callable[[Rollout], Collection[int]] = lambda rollout: ()
    """Returns the indices of a rollout's turns in whose reply the agent found no action, if it can tell."""
    runs_python: bool = False
    """Whether it needs a Python session beside the environment."""
    asks_for_thought: Callable[[AgentSettings], bool] = lambda settings: False
    """Tells whether its prompt asks for a line "Thought:", which a rubric can pay for."""
    kit: Callable[[AgentSettings], "Kit"] | None = None
    """Returns its kit, which is the Python and the packages that it needs inside the task's sandbox."""


def turns_without_calls(rollout: Rollout) -> set[int]:
    """Return the turns that neither led to a call nor submitted.

    They are the `unread_turns` of an agent that does one of the two for each reply that it can read.
    """
    if rollout.calls is None:
        return set()
    acted_on = {call.turn for call in rollout.calls} | set(rollout.submissions)
    return {index for index in range(len(rollout.turns)) if index not in acted_on}


def _make_own(settings: AgentSettings) -> Agent:
    """Make the user's own agent, which `agent.name` gives as `module:attribute`."""
    agent: Agent = build_object("agent.name", settings.name, settings)
    return agent


def _demonstrate_for_own(settings: AgentSettings, task: Task, native_tools: bool) -> list[Message]:
    """Write a demonstration for the user's own agent, as the kind's usual agent would."""
    demonstrate = spec_named(kind_of(task).usual_agent).demonstrate
    return demonstrate(settings, task, native_tools) if demonstrate else []


_OWN = AgentSpec(
    _make_own, keys=frozenset(AgentSettings.model_fields), uses_model=None, demonstrate=_demonstrate_for_own
)
"""The spec of an agent that the user names as `module:attribute`."""


def spec_named(name: str) -> AgentSpec:
    """Return the spec of a built-in agent, or that of the user's own `module:attribute`."""
    if ":" in name:
        return _OWN
    if name not in AGENTS:
        raise InputError(f"unknown agent {name!r}; {suggest(name, AGENTS)}")
    spec: AgentSpec = resolve_name(AGENTS[name])
    return spec


def spec_of(settings: AgentSettings) -> AgentSpec:
    """Return the spec of the agent that these settings name."""
    return spec_named(settings.name)


def make_agent(settings: AgentSettings) -> Agent:
    """Make the agent that these settings name."""
    return spec_of(settings).make(settings)


def lacking_ability(settings: AgentSettings, task: Task) -> str | None:
    """Say what the agent needs that the task does not offer, if there is such a thing."""
    needs, name = spec_of(settings).needs, settings.name
    if needs is None or offers(task, needs):
        return None
    wanted = {"sandbox": "a shell", "browser": "a BrowserGym server"}.get(needs, f"a {needs}")
    better = kind_of(task).usual_agent
    return (
        f"the agent {name!r} needs {wanted}, which a task of the kind {task.kind!r} has not; "
        f"use --agent {better}, or set agent.kinds.{task.kind}.name = {better!r}"
    )


def cannot_answer(settings: AgentSettings, task: Task) -> str | None:
    """Say why the agent would fail a task that is graded by its answer or by its output, if it would."""
    spec, name = spec_of(settings), settings.name
    if task.wants_answer and not spec.hands_in_answers:
        return f"the agent {name!r} has no way to hand in an answer; use --agent bash"
    if any(step.references for step in task.steps) and not spec.runs_single_commands:
        return f"the task is graded by one command's output, which {name!r} does not give; use --agent bash"
    return None


def solution_replies(task: Task, agent: AgentSettings, native_tools: bool) -> list[Message]:
    """Write the replies that make the agent carry out the task's solution. Without one, there are none."""
    demonstrate = spec_of(agent).demonstrate
    return demonstrate(agent, task, native_tools) if demonstrate else []

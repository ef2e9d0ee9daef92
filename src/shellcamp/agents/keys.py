"""Find out whether any agent of a recipe reads a key of `[agent]`, or of a table that overrides it.

A recipe is refused if it sets a key that would have no effect. Its agents may differ by kind of task, and by
phase, which is "train", "eval", the name of a held-out set, or that of one of `distill.agents`.
"""

import re
from collections.abc import Sequence
from itertools import product

from shellcamp.agents.spec import spec_of
from shellcamp.environments.kind import all_kinds
from shellcamp.recipe import DISTILL_PHASE, AgentSettings, Recipe
from shellcamp.recipe.keys import code_references

_AGENT_KEY = re.compile(
    r"(?:(?:(?P<evaluated>eval)\.(?:sets\.(?P<set>[\w-]+)\.)?)?agent|distill\.agents\.(?P<distill>[\w-]+))"
    r"\.(?:kinds\.(?P<kind>\w+)\.)?(?P<name>\w+).*",
    re.DOTALL,
)
"""A key such as `agent.submit`, `eval.agent.submit` or `eval.sets.dev.agent.kinds.terminal.submit`."""
_FOR_EVERY_AGENT = frozenset({"name", "kinds", "max_turns", "max_tokens", "timeout"})
_FOR_CLIENTS = frozenset({"system", "submit", "command_timeout", "max_output"})
"""TRL, `serve`, `mcp` and the audit read these themselves, whichever agent the recipe names."""


def need_among_agents(recipe: Recipe, key: str, *, for_clients: bool = False) -> str:
    """Say what the recipe lacks for a dotted key to have an effect, such as "an agent that reads it".

    Return "" if an agent does read the key, or if the key is outside the agent's tables. Set `for_clients` if
    the recipe may be meant for a command such as `serve`, in which an outside client acts in the agent's
    place. The keys that such commands read themselves then count as read.
    """
    found = _AGENT_KEY.fullmatch(key)
    if not found:
        return ""
    name = found["name"]
    phase = found["set"] or found["evaluated"] or "train"
    if found["distill"]:
        phase = DISTILL_PHASE + found["distill"]
    if name in _FOR_EVERY_AGENT or name not in AgentSettings.model_fields or phase not in recipe.phases:
        return ""
    if for_clients and name in _FOR_CLIENTS:
        return ""
    # The user's own environment is given the whole recipe, and `files` also lists what their code reads.
    if recipe.rollout.environment or (name == "files" and code_references(recipe)):
        return ""
    agents = _inheriting(recipe, phase, found["kind"], name)
    readers = [agent for agent in agents if name in spec_of(agent).keys]
    if not readers:
        names = " or ".join(dict.fromkeys(repr(agent.name) for agent in agents))
        return f"an agent that reads it, not {names}" if names else "an agent that does not override it"
    needs = [spec_of(agent).idle_keys(agent).get(name, "") for agent in readers]
    return needs[0] if all(needs) else ""


def _inheriting(recipe: Recipe, phase: str, kind: str | None, name: str) -> list[AgentSettings]:
    """Return the settings of each agent that inherits the key `name` from one table.

    That table is the one of `phase`, or its table for `kind` if a kind is given. An agent that overrides the
    key with another value is left out.
    """
    table = recipe.agent_for(kind, phase) if kind else recipe.agent_table(phase)
    phases: Sequence[str] = [phase]
    if phase == "train":  # Every phase starts from `[agent]`.
        phases = recipe.phases
    elif phase == "eval":  # Every held-out set starts from `[eval.agent]`.
        phases = ["eval", *recipe.eval.sets]
    kinds = [kind] if kind else list(all_kinds())
    agents = [recipe.agent_for(its_kind, its_phase) for its_phase, its_kind in product(phases, kinds)]
    return [agent for agent in agents if getattr(agent, name) == getattr(table, name)]

"""Make the agents and the environments that a recipe names."""

from collections.abc import Sequence

from shellcamp.agents.spec import make_agent, spec_of
from shellcamp.core.protocols import Agent
from shellcamp.environments.kind import all_kinds
from shellcamp.environments.maker import EnvironmentMaker, Environments
from shellcamp.environments.own import OwnEnvironments
from shellcamp.recipe import Recipe
from shellcamp.sandbox.images.kit import Kit


def make_agents(recipe: Recipe, phase: str = "train") -> dict[str, Agent]:
    """Make the agent for each kind of task, and return them by kind, such as "terminal".

    `phase` is "train", "eval" or the name of a held-out set. The kinds that have no table in `agent.kinds`
    share one agent.
    """
    settings = recipe.agent_table(phase)
    common = make_agent(settings)
    return {
        kind: make_agent(settings.for_kind(kind)) if kind in settings.kinds else common
        for kind in all_kinds()
    }


def make_environments(recipe: Recipe, *, for_agents: bool = True) -> EnvironmentMaker:
    """Return the object that makes an environment for each of a recipe's tasks, on this machine.

    Pass `for_agents=False` if an outside client will act in place of the recipe's agents. The packages that
    those agents need are then not installed.
    """
    if recipe.rollout.environment:
        with_python = [
            kind
            for kind in all_kinds()
            if any(spec_of(recipe.agent_for(kind, phase)).runs_python for phase in recipe.phases)
        ]
        return OwnEnvironments(recipe, with_python)
    return Environments(recipe.sandbox, recipe.rollout.reward_key, kits=_kits(recipe) if for_agents else ())


def _kits(recipe: Recipe) -> Sequence[Kit]:
    """Collect the kits of all the recipe's agents, whether they train or evaluate.

    A kit is a Python with an outside agent's packages, which is mounted into the sandbox. A task's sandbox is
    prepared once for both training and evaluation, so it must have every kit.
    """
    kinds = [name for name, kind in all_kinds().items() if "sandbox" in kind.abilities]
    agents = [recipe.agent_for(kind, phase) for phase in recipe.phases for kind in kinds]
    kits = [make_kit(agent) for agent in agents if (make_kit := spec_of(agent).kit)]
    return list(dict.fromkeys(kits))

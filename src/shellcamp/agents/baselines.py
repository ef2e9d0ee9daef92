"""The two agents that use no model, and serve to check tasks.

`oracle` runs the task's reference solution, and `nop` does nothing. A sound task passes with the first and
fails with the second.
"""

from shellcamp.agents.spec import AgentSpec
from shellcamp.core.protocols import Environment, Model


class OracleAgent:
    """An `Agent` that applies the task's reference solution."""

    async def run(self, environment: Environment, model: Model) -> str:
        result = await environment.solve()
        return "submitted" if result.exit_code == 0 else "solution_failed"


class NopAgent:
    """An `Agent` that hands in without doing anything."""

    async def run(self, environment: Environment, model: Model) -> str:
        return "submitted"


ORACLE = AgentSpec(lambda settings: OracleAgent(), uses_model=False)
NOP = AgentSpec(lambda settings: NopAgent(), uses_model=False)

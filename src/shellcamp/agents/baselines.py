"""Agents without a model, which check tasks: a sound one passes with the first and fails with the second."""

from shellcamp.agents.spec import AgentSpec
from shellcamp.core.protocols import Environment, Model


class OracleAgent:
    async def run(self, environment: Environment, model: Model) -> str:
        result = await environment.solve()
        return "submitted" if result.exit_code == 0 else "solution_failed"


class NopAgent:
    async def run(self, environment: Environment, model: Model) -> str:
        return "submitted"


ORACLE = AgentSpec(lambda settings: OracleAgent(), uses_model=False)
NOP = AgentSpec(lambda settings: NopAgent(), uses_model=False)

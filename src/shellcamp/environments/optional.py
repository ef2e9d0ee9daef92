"""`Stepped` and `Inspected` for any environment, with what holds for one that is not."""

from shellcamp.core.protocols import Environment, Inspected, Stepped
from shellcamp.core.task import Task


def agent_seconds(environment: Environment, task: Task) -> float | None:
    return environment.agent_seconds if isinstance(environment, Stepped) else task.limits.agent_seconds


async def next_step(environment: Environment) -> bool:
    return isinstance(environment, Stepped) and await environment.next_step()


def tampering(environment: Environment) -> tuple[str, ...]:
    return tuple(environment.tampering) if isinstance(environment, Inspected) else ()


def notes(environment: Environment) -> tuple[str, ...]:
    return tuple(environment.notes) if isinstance(environment, Inspected) else ()

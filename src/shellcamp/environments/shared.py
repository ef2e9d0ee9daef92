"""What an environment asks of its maker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Container, Step, Task
from shellcamp.environments.terminal.offline.layers import Layer
from shellcamp.environments.terminal.witness.evidence import Evidence


@dataclass(frozen=True)
class Control:
    """What became of a step on the untouched task."""

    gives_verdict: bool
    failed_fetches: frozenset[str]
    evidence: Evidence
    """What the witness saw, which is empty if the verifier never started."""
    written: frozenset[str] = frozenset()
    """What the task and its tests put where tampering is looked for."""


class Shared(Protocol):
    """What the rollouts of a run have in common."""

    reward_key: str

    async def sandbox(self, task: Task, container: Container) -> Sandbox: ...

    def expand(self, env: Mapping[str, str]) -> dict[str, str]: ...

    def verifier_layer(self, task: Task, step: Step) -> Layer | None:
        """Return what stands in for the verifier's network, or None if it keeps its network."""

    async def untouched(self, task: Task, index: int, since: float | None = None) -> Control:
        """A recent one, or one begun after `since`."""

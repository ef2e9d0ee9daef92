"""Open terminal environments, and hold what they share: offline layers and runs of the untouched task.

An offline layer holds a verifier's downloads, fetched ahead so that it needs no network. The untouched task
is a new sandbox in which no agent has worked. Running the verifier there shows whether a failure was the
agent's fault.
"""

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path

from shellcamp.core.task import Step, Task
from shellcamp.environments.kind import Opener, Sandboxes
from shellcamp.environments.terminal.environment import TerminalEnvironment
from shellcamp.environments.terminal.grading import UntouchedRun
from shellcamp.environments.terminal.offline.layers import OfflineLayer, OfflineLayerCache
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.images.kit import mounts

REUSE_SECONDS = 60
"""How long a run of the untouched task is reused. After that, the host's state may have changed."""


@dataclass
class _LatestUntouchedRun:
    """The last run of one step on the untouched task. The lock makes rollouts wait for one shared run."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    began: float = 0
    ended: float = 0
    run: UntouchedRun | None = None


class TerminalOpener(Opener):
    """The `Opener` of terminal tasks. It also gives their environments the `RunResources`."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self.sandboxes = sandboxes
        self._offline = sandboxes.settings.offline_verifiers
        self._untouched_runs: dict[tuple[Path, int], _LatestUntouchedRun] = {}
        self._layer_cache = OfflineLayerCache(
            sandboxes.backend, sandboxes.settings, look_only=sandboxes.look_only
        )
        self._layers: dict[tuple[Path, str], OfflineLayer] = {}

    def open(self, task: Task) -> TerminalEnvironment:
        return TerminalEnvironment(task, self)

    def refusals(self, task: Task) -> list[str]:
        if self._offline and task.steps and self.sandboxes.backend.name.startswith("harbor:"):
            return ["--offline-verifiers needs --sandbox native or docker"]
        return []

    def prepare(self, task: Task, specs: list[SandboxSpec]) -> list[SandboxSpec]:
        """Prepare each offline layer, and mount the outside agents' kits into the agent's sandbox.

        A kit is a Python with an outside agent's packages. `specs` describes the sandbox of each of
        `task.containers`, of which the first is the agent's.
        """
        if self._offline:
            for step in task.steps:
                spec = specs[task.containers.index(step.separate or task.container)]
                layer = self._layer_cache.prepare(step, spec, self.sandboxes.expand(step.verifier.env))
                self._layers[task.path, step.name] = layer
        agents_spec, *verifiers_specs = specs
        for kit in self.sandboxes.kits:
            agents_spec = agents_spec.with_mounts(mounts(kit))
        return [agents_spec, *verifiers_specs]

    def verifier_layer(self, task: Task, step: Step) -> OfflineLayer | None:
        """Return the offline layer of one step of a task, or None if its verifier keeps its network."""
        return self._layers.get((task.path, step.name))

    async def untouched(self, task: Task, index: int, since: float | None = None) -> UntouchedRun:
        """Run the verifier of step `index` on the untouched task, or reuse a recent run.

        A run that began before `since`, a value of `time.monotonic()`, is not reused.
        """
        latest = self._untouched_runs.setdefault((task.path, index), _LatestUntouchedRun())
        async with latest.lock:
            expired = time.monotonic() >= latest.ended + REUSE_SECONDS
            began_too_early = since is not None and latest.began < since
            if latest.run is None or expired or began_too_early:
                began = time.monotonic()
                environment = self.open(task)
                try:
                    latest.run = await environment.run_untouched(index)
                finally:
                    await environment.close()
                latest.began, latest.ended = began, time.monotonic()
            return latest.run

    def close(self) -> None:
        self._layer_cache.close()

"""The kind of task `openenv`: an episode on a server that speaks OpenEnv, a protocol for RL environments."""

from collections.abc import Hashable, Sequence

from shellcamp.core.openenv import Remote
from shellcamp.core.protocols import Environment
from shellcamp.core.task import Task
from shellcamp.environments.kind import Offer, Opener, Sandboxes, TaskKind


class OpenEnvKind(TaskKind):
    """The `TaskKind` in which a server gives the instruction, takes the actions and grades them."""

    abilities = frozenset({"browser"})
    has_folder = False
    on_server = True

    def opener(self, sandboxes: Sandboxes) -> Opener:
        return _OpenEnvOpener()

    def offers(self, task: Task) -> frozenset[Offer]:
        if _server_of(task).dialect == "terminal":
            return self.abilities | {"shell"}
        return self.abilities

    def server(self, task: Task) -> Remote:
        return _server_of(task)

    def tool_group(self, task: Task) -> Hashable:
        dialect = _server_of(task).dialect
        group = task.name if dialect == "own_tools" else task.family
        return dialect, group


class _OpenEnvOpener(Opener):
    """Opens episodes on servers. It imports its parts late, because reading reports needs no HTTP client."""

    def __init__(self) -> None:
        from shellcamp.environments.openenv.pool import ConnectionPools

        self._pools = ConnectionPools()

    def open(self, task: Task) -> Environment:
        from shellcamp.environments.openenv.environment import OpenEnvEnvironment

        return OpenEnvEnvironment(_server_of(task), self._pools)

    def check_reachable(self, tasks: Sequence[Task]) -> None:
        from shellcamp.environments.openenv.client import check_reachable

        check_reachable(map(_server_of, tasks))


def _server_of(task: Task) -> Remote:
    assert task.remote, "the reader gives each task its server"
    return task.remote

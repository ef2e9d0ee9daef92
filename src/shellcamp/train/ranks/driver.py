"""The driver's side of the ranks: start them, call them, and say why if one is lost.

The driver is the run's own process. A rank is a process that holds one shard of the learner, and a node is
the ranks that one torchrun starts.

Under the usual torchrun job, every rank runs the whole training script. Here only the driver runs the recipe,
and the ranks wait for its calls. If one rank is lost, all are ended, and the run must be started again.
"""

import math
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from shellcamp.core.children import Child
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.nodes import start_on_node
from shellcamp.recipe import Recipe
from shellcamp.train.ranks.channel import accept, serve_store
from shellcamp.train.ranks.rank import DRIVER_VARIABLE, RankPlacement

_START_SECONDS = 900
_GRACE_SECONDS = 10
"""How long to wait after one rank's error, for the others' answers and for torchrun's report."""
_POLL_SECONDS = 0.2
_LOG_LINES_SHOWN = 60
"""The lines of a log that an error shows. They must reach past torchrun's long report to the rank's own."""


class Ranks:
    """All ranks of a learner. Each node writes its output to a file in `logs`.

    Every method blocks. `close` may come from another thread, and then ends a call that is waiting.
    """

    def __init__(self, recipe: Recipe, logs: Path) -> None:
        self._recipe = recipe
        self._logs = logs
        self._ranks_per_node = recipe.learner.ranks
        self.world_size = recipe.learner.world_size
        self._hosts = recipe.learner.hosts or ("",) * recipe.learner.nodes
        self._nodes: list[Child] = []
        self._links: dict[Connection, int] = {}
        """Each connection, with the rank at its other end."""
        self._lock = threading.Lock()
        self._end_reason = ""

    def start(self) -> None:
        """Launch the nodes, wait until every rank has connected, and have each make its learner."""
        host = self._recipe.cluster.host
        key = secrets.token_bytes(32)
        try:
            listener = socket.create_server((host, 0), backlog=max(128, self.world_size))
        except OSError as error:
            raise InputError(
                f"cluster.host = {host!r}: {error}; give an IPv4 address of this machine"
            ) from None
        with self._lock, listener:
            self._store = serve_store(listener.getsockname()[0])
            for node in range(len(self._hosts)):
                self._nodes.append(self._launch(node, listener.getsockname(), key))
            self._accept_ranks(listener, key)
        arguments = [(self._recipe, self._placement(rank), sys.path) for rank in range(self.world_size)]
        self.scatter("start", arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of every rank's learner with the same arguments, and return rank 0's result."""
        return self.scatter(method, [arguments] * self.world_size)[0]

    def scatter(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of every rank's learner with that rank's own arguments, and return their results.

        The first error to arrive is raised. The ranks live on only if all of them answered, and the error is
        one of ours or of the operating system, such as a full disk.
        """
        with self._lock:
            self._check_alive()
            for link, rank in self._links.items():
                try:
                    link.send((method, arguments[rank]))
                except OSError:
                    self._fail_for_lost_rank(rank)
            answers = self._collect_answers()
            errors = [(rank, answer) for rank, answer in answers.items() if isinstance(answer, Exception)]
            if not errors:
                return [answers[rank] for rank in range(self.world_size)]
            rank, error = errors[0]
            if not isinstance(error, ShellcampError | OSError):
                self._fail(f"the learner's rank {rank} failed: {error}")
            if len(answers) < self.world_size:
                self._end(f"the learner's ranks were stopped after this: {error}")
            raise error

    def close(self) -> None:
        """End all ranks."""
        # A waiting call sees the reason at its next check, raises, and so releases the lock.
        self._end_reason = self._end_reason or "the learner's ranks were stopped"
        with self._lock:
            self._end(self._end_reason)

    def _launch(self, node: int, driver: tuple[str, int], key: bytes) -> Child:
        """Start one node's torchrun, whose ranks will connect to the `driver` address."""
        address, port = driver
        env = {DRIVER_VARIABLE: f"{address} {port} {node * self._ranks_per_node} {key.hex()}"}
        if "PYTHONPATH" in os.environ:  # Unlike a vLLM server, a rank runs our own Python.
            env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        torchrun = [sys.executable, "-m", "shellcamp.train.ranks.torchrun"]
        return start_on_node(
            [*torchrun, f"--nproc-per-node={self._ranks_per_node}", "-m", "shellcamp.train.ranks.rank"],
            self._logs / f"learner-{node}.log",
            env=env,
            host=self._hosts[node],
            launcher=self._recipe.cluster.launcher,
        )

    def _accept_ranks(self, listener: socket.socket, key: bytes) -> None:
        listener.settimeout(_POLL_SECONDS)
        deadline = time.monotonic() + _START_SECONDS
        while len(self._links) < self.world_size:
            self._check_alive()
            if time.monotonic() > deadline:
                self._fail(f"the learner's ranks did not all start in {_START_SECONDS} s; see {self._logs}")
            if link := accept(listener, key):
                self._links[link] = link.recv()  # A rank's first message is its number.

    def _placement(self, rank: int) -> RankPlacement:
        host_of_rank = [self._hosts[other // self._ranks_per_node] for other in range(self.world_size)]
        host = host_of_rank[rank]
        return RankPlacement(
            rank=rank,
            index_on_machine=host_of_rank[:rank].count(host),
            ranks_on_machine=host_of_rank.count(host),
            store_host=self._store.host,
            store_port=self._store.port,
        )

    def _collect_answers(self) -> dict[int, Any]:
        """Return the answers by rank, in the order of their arrival. After an error, some may never come."""
        answers: dict[int, Any] = {}
        deadline = math.inf
        while len(answers) < self.world_size and time.monotonic() < deadline:
            ready = wait(list(self._links), _POLL_SECONDS)
            for link, rank in self._links.items():
                if link in ready:
                    try:
                        answers[rank] = link.recv()
                    except (EOFError, OSError):
                        self._fail_for_lost_rank(rank)
                    if isinstance(answers[rank], Exception):
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            self._check_alive()
        return answers

    def _check_alive(self) -> None:
        """Raise an error if the ranks have been ended, or if a node's process has exited."""
        if self._end_reason:
            raise ShellcampError(self._end_reason)
        for node, child in enumerate(self._nodes):
            if child.status is not None:
                self._fail_with_log(f"the learner's node {node} ended with status {child.status}", child)

    def _fail_for_lost_rank(self, rank: int) -> NoReturn:
        """Give the rank's torchrun time to write its report and exit, and then fail with that node's log."""
        child = self._nodes[rank // self._ranks_per_node]
        deadline = time.monotonic() + _GRACE_SECONDS
        while child.status is None and time.monotonic() < deadline:
            time.sleep(0.1)
        self._fail_with_log(f"the learner's rank {rank} died", child)

    def _fail_with_log(self, message: str, child: Child) -> NoReturn:
        self._fail(f"{message}. The end of {child.log}:\n{child.tail(_LOG_LINES_SHOWN)}")

    def _fail(self, message: str) -> NoReturn:
        self._end(message)
        raise ShellcampError(message)

    def _end(self, reason: str) -> None:
        """End all ranks. Every later call fails with this reason."""
        self._end_reason = reason
        for link in self._links:
            link.close()
        while self._nodes:
            self._nodes.pop().close()

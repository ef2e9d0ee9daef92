"""The driver's side of the ranks: start them, call them, and say why if one is lost."""

import ipaddress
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
from shellcamp.recipe import Recipe
from shellcamp.train.ranks.channel import accept, serve_store
from shellcamp.train.ranks.rank import Place

_START_SECONDS = 900
_GRACE_SECONDS = 10  # After one rank's error, for the others' answers and for torchrun's report.


class Ranks:
    """Every method blocks. `close` may come from another thread, and ends a call that is waiting."""

    def __init__(self, recipe: Recipe, logs: Path) -> None:
        self._recipe, self._logs, self._each = recipe, logs, recipe.learner.ranks
        self.size = recipe.learner.world_size
        self._hosts = recipe.learner.hosts or ("",) * recipe.learner.nodes
        self._nodes: list[Child] = []
        self._links: dict[Connection, int] = {}
        self._lock, self._ended = threading.Lock(), ""

    def start(self) -> None:
        host, key = self._recipe.cluster.host, secrets.token_bytes(32)
        try:
            listener = socket.create_server((host, 0), backlog=max(128, self.size))
        except OSError as error:
            raise InputError(
                f"cluster.host = {host!r}: {error}; give an IPv4 address of this machine"
            ) from None
        with self._lock, listener:
            self._store = serve_store(host)
            for node in range(len(self._hosts)):
                self._nodes.append(self._launch(node, listener.getsockname(), key))
            listener.settimeout(0.2)
            deadline = time.monotonic() + _START_SECONDS
            while len(self._links) < self.size:
                self._check()
                if time.monotonic() > deadline:
                    self._fail(
                        f"the learner's ranks did not all start in {_START_SECONDS} s; see {self._logs}"
                    )
                if link := accept(listener, key):
                    self._links[link] = link.recv()
        self.scatter("start", [(self._recipe, self._place(rank), sys.path) for rank in range(self.size)])

    def _launch(self, node: int, driver: tuple[str, int], key: bytes) -> Child:
        address, port = driver
        env = {"SHELLCAMP_DRIVER": f"{address} {port} {node * self._each} {key.hex()}"}
        if ipaddress.ip_address(address).is_loopback:
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        # A launcher such as ssh passes on no environment.
        env |= {
            name: os.environ[name]
            for name in ("PYTHONPATH", "HF_HOME", "HF_HUB_OFFLINE")
            if name in os.environ
        }
        argv = [sys.executable, "-m", "shellcamp.train.ranks.torchrun", f"--nproc-per-node={self._each}"]
        return Child(
            [*argv, "-m", "shellcamp.train.ranks.rank"],
            self._logs / f"learner-{node}.log",
            env=env,
            host=self._hosts[node],
            launcher=self._recipe.cluster.launcher,
        )

    def _place(self, rank: int) -> Place:
        hosts = [host for host in self._hosts for _ in range(self._each)]
        return Place(rank, hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]), self._store.port)

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls every rank's learner, and returns the first one's result."""
        return self.scatter(method, [arguments] * self.size)

    def scatter(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Any:
        with self._lock:
            self._check()
            for link, rank in self._links.items():
                try:
                    link.send((method, arguments[rank]))
                except OSError:
                    self._lost(rank)
            answers = self._collect()
            errors = {rank: each for rank, each in answers.items() if isinstance(each, Exception)}
            if not errors:
                return answers[0]
            rank, error = next(iter(errors.items()))
            if not isinstance(error, ShellcampError | OSError):
                self._fail(f"the learner's rank {rank} failed: {error}")
            if len(answers) < self.size:
                self._end(f"the learner's ranks were stopped after this: {error}")
            raise error

    def _collect(self) -> dict[int, Any]:
        """The answers in the order of their arrival. After an error, some may never come."""
        answers: dict[int, Any] = {}
        deadline = float("inf")
        while len(answers) < self.size and time.monotonic() < deadline:
            ready = wait(list(self._links), 0.2)
            for link, rank in self._links.items():
                if link in ready:
                    try:
                        answers[rank] = link.recv()
                    except (EOFError, OSError):
                        self._lost(rank)
                    if isinstance(answers[rank], Exception):
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            self._check()
        return answers

    def _check(self) -> None:
        if self._ended:
            raise ShellcampError(self._ended)
        for node, child in enumerate(self._nodes):
            if child.status is not None:
                self._died(f"the learner's node {node} ended with status {child.status}", child)

    def _lost(self, rank: int) -> NoReturn:
        child, deadline = self._nodes[rank // self._each], time.monotonic() + _GRACE_SECONDS
        while child.status is None and time.monotonic() < deadline:
            time.sleep(0.1)
        self._died(f"the learner's rank {rank} died", child)

    def _died(self, what: str, child: Child) -> NoReturn:
        # torchrun's report is long, and what a rank said last comes before it.
        self._fail(f"{what}. The end of {child.log}:\n{child.tail(60)}")

    def _fail(self, message: str) -> NoReturn:
        self._end(message)
        raise ShellcampError(message)

    def _end(self, reason: str) -> None:
        self._ended = reason
        for link in self._links:
            link.close()
        while self._nodes:
            self._nodes.pop().close()

    def close(self) -> None:
        self._ended = self._ended or "the learner's ranks were stopped"
        with self._lock:
            self._end(self._ended)

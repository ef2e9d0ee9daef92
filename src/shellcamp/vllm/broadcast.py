"""Send full weights to vLLM's workers by NCCL. This runs on the learner's first rank."""

import base64
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import httpx
from torch import Tensor

from shellcamp.core.errors import ShellcampError
from shellcamp.vllm import nccl

_groups: dict[str, nccl.Communicator] = {}  # The last one, kept while the same servers take part.


@dataclass(frozen=True)
class Broadcast:
    """For `Trainer.send_weights`. The servers are paused, and finish the update afterwards."""

    group: str
    """Changes whenever a server comes, goes or restarts."""
    workers: dict[str, int]
    """How many each URL has."""
    weights: Sequence[tuple[str, str, tuple[int, ...]]]
    timeout: float
    keys: dict[str, str] = field(repr=False)
    """The API key of each URL, or an empty string."""

    def __call__(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        group = _groups.pop(self.group, None)
        while _groups:
            _groups.popitem()[1].abort()
        try:
            first = next(tensors)
            if not group:
                group = nccl.Communicator(first[1].device)
                self._join(group)
            self._send(group, chain([first], tensors))
            _groups[self.group] = group
        except ShellcampError:
            if group:
                _in_background(group.abort)
            raise
        finally:
            for _ in tensors:  # The other ranks take part in gathering each one.
                pass

    def _join(self, group: nccl.Communicator) -> None:
        size, offset, calls = 1 + sum(self.workers.values()), 1, []
        shared = {"nccl_unique_id_b64": base64.b64encode(group.unique_id).decode(), "packed": False}
        for url, workers in self.workers.items():
            info = shared | {"rank_offset": offset, "world_size": size}
            calls.append(_in_background(self._post, url, "/init_weight_transfer_engine", {"init_info": info}))
            offset += workers
        self._await([_in_background(group.join, size), *calls])

    def _send(self, group: nccl.Communicator, tensors: Iterator[tuple[str, Tensor]]) -> None:
        names, dtypes, shapes = zip(*self.weights, strict=True)
        body = {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        self._await([_in_background(self._post, url, "/start_weight_update", {}) for url in self.workers])
        calls = [_in_background(self._post, url, "/update_weights", body) for url in self.workers]
        for (name, dtype, shape), (_, tensor) in zip(self.weights, tensors, strict=True):
            # NCCL would not notice, and the server would load garbage.
            if (str(tensor.dtype), tuple(tensor.shape)) != (f"torch.{dtype}", tuple(shape)):
                raise ShellcampError(f"{name} was announced as {dtype} {shape}, but is not")
            self._await([_in_background(group.broadcast, tensor)], calls)
        self._await(calls)

    def _await(self, needed: Sequence[Future[None]], watched: Sequence[Future[None]] = ()) -> None:
        """NCCL waits for ever for a worker that has failed, so its server's reply must end the wait."""
        pending = {*needed, *watched}
        while not pending.isdisjoint(needed):
            done, pending = wait(pending, self.timeout, FIRST_COMPLETED)
            if not done:
                raise ShellcampError("the broadcast of weights has stalled for model.timeout")
            for each in done:
                each.result()

    def _post(self, url: str, route: str, body: Any) -> None:
        headers = {"Authorization": f"Bearer {self.keys[url]}"} if self.keys[url] else {}
        try:
            reply = httpx.post(url + route, json=body, headers=headers, timeout=self.timeout, trust_env=False)
        except httpx.HTTPError as error:
            raise ShellcampError(f"vLLM at {url}{route}: {type(error).__name__} {error}") from error
        if not reply.is_success:
            raise ShellcampError(f"vLLM at {url}{route}: HTTP {reply.status_code} {reply.text[:500]}")


def _in_background(work: Callable[..., None], *arguments: Any) -> Future[None]:
    """On a thread that may never return, and so must not hold up the exit as a pool's would."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work(*arguments)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future

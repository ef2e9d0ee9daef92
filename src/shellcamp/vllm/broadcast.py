"""Send whole weights to vLLM's workers by NCCL. This runs on the learner's first rank.

That rank and all workers of all servers form one communicator. Each NCCL call blocks until the workers make
theirs, and an HTTP request that tells a server to do so blocks just as long. So both run on background
threads, and whichever fails first ends the wait.
"""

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

_communicators: dict[str, nccl.Communicator] = {}
"""The last broadcast's communicator, by its `Broadcast.group`. It is reused until the servers change."""


@dataclass(frozen=True)
class Broadcast:
    """One broadcast, as the function that `WeightSource.send_weights` takes. It pickles to the first rank.

    The caller pauses the servers before it, and has them finish the update afterwards.
    """

    group: str
    """The name of the communicator, which changes whenever a server comes, goes or restarts."""
    workers: dict[str, int]
    """The number of workers of the server at each URL."""
    weights: Sequence[tuple[str, str, tuple[int, ...]]]
    """The name, dtype and shape of each tensor, in the order in which they are sent."""
    timeout: float
    keys: dict[str, str] = field(repr=False)
    """The API key of each URL, or an empty string."""

    def __call__(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        communicator = _communicators.pop(self.group, None)
        while _communicators:
            _, outdated = _communicators.popitem()
            outdated.abort()
        try:
            first_name, first_tensor = next(tensors)
            if not communicator:
                communicator = nccl.Communicator(first_tensor.device)
                self._join(communicator)
            self._send(communicator, chain([(first_name, first_tensor)], tensors))
            _communicators[self.group] = communicator
        except ShellcampError:
            if communicator:
                _in_background(communicator.abort)
            raise
        finally:
            for _ in tensors:  # The other ranks take part in gathering each tensor, so none may be left out.
                pass

    def _join(self, communicator: nccl.Communicator) -> None:
        """Join a new communicator as rank 0, and have each server's workers join as the next ranks."""
        world_size = 1 + sum(self.workers.values())
        common = {"nccl_unique_id_b64": base64.b64encode(communicator.unique_id).decode(), "packed": False}
        next_rank = 1
        requests = []
        for url, workers in self.workers.items():
            body = {"init_info": common | {"rank_offset": next_rank, "world_size": world_size}}
            requests.append(_in_background(self._post, url, "/init_weight_transfer_engine", body))
            next_rank += workers
        self._wait_for([_in_background(communicator.join, world_size), *requests])

    def _send(self, communicator: nccl.Communicator, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """Announce the tensors to every server, and broadcast them one by one."""
        names, dtypes, shapes = zip(*self.weights, strict=True)
        body = {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}
        self._wait_for([_in_background(self._post, url, "/start_weight_update", {}) for url in self.workers])
        requests = [_in_background(self._post, url, "/update_weights", body) for url in self.workers]
        for (name, dtype, shape), (_, tensor) in zip(self.weights, tensors, strict=True):
            # NCCL would not notice a mismatch, and the server would load garbage.
            if (str(tensor.dtype), tuple(tensor.shape)) != (f"torch.{dtype}", tuple(shape)):
                raise ShellcampError(f"{name} was announced as {dtype} {shape}, but is not")
            self._wait_for([_in_background(communicator.broadcast, tensor)], watched=requests)
        self._wait_for(requests)

    def _wait_for(self, needed: Sequence[Future[None]], watched: Sequence[Future[None]] = ()) -> None:
        """Wait until all `needed` work is done, and raise as soon as any of it or of the `watched` fails.

        NCCL waits for ever for a worker that has failed, so the reply of its server must end the wait.
        """
        pending = {*needed, *watched}
        while not pending.isdisjoint(needed):
            done, pending = wait(pending, self.timeout, FIRST_COMPLETED)
            if not done:
                raise ShellcampError("the broadcast of weights has stalled for model.timeout")
            for future in done:
                future.result()

    def _post(self, url: str, route: str, body: Any) -> None:
        headers = {"Authorization": f"Bearer {self.keys[url]}"} if self.keys[url] else {}
        try:
            reply = httpx.post(url + route, json=body, headers=headers, timeout=self.timeout, trust_env=False)
        except httpx.HTTPError as error:
            raise ShellcampError(f"vLLM at {url}{route}: {type(error).__name__} {error}") from error
        if not reply.is_success:
            raise ShellcampError(f"vLLM at {url}{route}: HTTP {reply.status_code} {reply.text[:500]}")


def _in_background(work: Callable[..., None], *arguments: Any) -> Future[None]:
    """Run `work` on a daemon thread. It may never return, and a pool's thread would then block the exit."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work(*arguments)
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future

"""Send whole weights to vLLM's workers by NCCL. This runs on the learner's first rank.

That rank and all workers of all servers form one communicator. Each NCCL call blocks until the workers make
theirs, and an HTTP request that tells a server to do so blocks just as long. So both run on background
threads, and whichever fails first ends the wait.

The tensors travel in buckets (`buckets.py`), since a mixture of experts has tens of thousands of them.
"""

import base64
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import httpx
import torch
from torch import Tensor

from shellcamp.core.errors import ShellcampError
from shellcamp.vllm import nccl
from shellcamp.vllm.buckets import Bucket, WeightSpec, buffer_size, into_buckets
from shellcamp.vllm.server import tls_context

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
    weights: Sequence[WeightSpec]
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
            buckets = into_buckets(self.weights)
            device, values = _with_device(tensor for _, tensor in tensors)
            if not communicator:
                communicator = nccl.Communicator(device)
                self._join(communicator, buckets)
            self._send(communicator, buckets, values, device)
            _communicators[self.group] = communicator
        except ShellcampError:
            if communicator:
                _in_background(communicator.abort)
            raise
        finally:
            for _ in tensors:  # The other ranks take part in gathering each tensor, so none may be left out.
                pass

    def _join(self, communicator: nccl.Communicator, buckets: Sequence[Bucket]) -> None:
        """Join a new communicator as rank 0, and have each server's workers join as the next ranks."""
        world_size = 1 + sum(self.workers.values())
        common = {
            "nccl_unique_id_b64": base64.b64encode(communicator.unique_id).decode(),
            "packed": True,
            "packed_buffer_size_bytes": buffer_size(buckets),
        }
        next_rank = 1
        requests = []
        for url, workers in self.workers.items():
            body = {"init_info": common | {"rank_offset": next_rank, "world_size": world_size}}
            requests.append(_in_background(self._post, url, "/init_weight_transfer_engine", body))
            next_rank += workers
        self._wait_for([_in_background(communicator.join, world_size), *requests])

    def _send(
        self,
        communicator: nccl.Communicator,
        buckets: Sequence[Bucket],
        tensors: Iterator[Tensor],
        device: torch.device,
    ) -> None:
        """Announce each bucket to every server and broadcast it. The next is packed while they load it."""
        loading = self._post_to_all("/start_weight_update", {})
        for bucket in buckets:
            packed = bucket.pack(tensors, device)
            self._wait_for(loading)
            loading = self._post_to_all("/update_weights", {"update_info": bucket.announcement()})
            self._wait_for([_in_background(communicator.broadcast, packed)], watched=loading)
            del packed  # Otherwise two buckets would be held at once.
        self._wait_for(loading)
        if next(tensors, None) is not None:
            raise ShellcampError("the learner has more tensors than were announced")

    def _post_to_all(self, route: str, body: Any) -> list[Future[None]]:
        return [_in_background(self._post, url, route, body) for url in self.workers]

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
            reply = httpx.post(
                url + route,
                json=body,
                headers=headers,
                timeout=self.timeout,
                verify=tls_context(),
                trust_env=False,
            )
        except httpx.HTTPError as error:
            raise ShellcampError(f"vLLM at {url}{route}: {type(error).__name__} {error}") from error
        if not reply.is_success:
            raise ShellcampError(f"vLLM at {url}{route}: HTTP {reply.status_code} {reply.text[:500]}")


def _with_device(tensors: Iterator[Tensor]) -> tuple[torch.device, Iterator[Tensor]]:
    """Return the device of the first tensor, and an iterator that still has all of them."""
    first = next(tensors)
    return first.device, chain(iter([first]), tensors)  # The list's iterator lets go of it when it ends.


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

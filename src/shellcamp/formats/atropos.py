"""Atropos' scored groups, and an environment's side of its trajectory API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.records import Example

_IGNORED = -100
_NO_LOGPROB = 1.0
"""What Atropos puts where nothing was sampled."""


def scored_group(task: str, scored: Sequence[tuple[Example, float]], temperature: float) -> dict[str, Any]:
    """Labels and log-probs stand at their token's own position: the trainer shifts them."""

    def where_sampled(example: Example, values: Sequence[float], filler: float) -> list[float]:
        return [value if weight else filler for value, weight in zip(values, example.weights, strict=True)]

    return {
        "tokens": [list(each.ids) for each, _ in scored],
        "masks": [where_sampled(each, each.ids, _IGNORED) for each, _ in scored],
        "scores": [score for _, score in scored],
        "inference_logprobs": [where_sampled(each, each.logprobs, _NO_LOGPROB) for each, _ in scored],
        "generation_params": {"temperature": temperature},
        "group_overrides": {"task": task},
    }


class TrajectoryApi:
    """Nothing is sent twice, since the server would queue it twice."""

    def __init__(self, url: str, client: httpx.Client) -> None:
        self._url = url.strip().rstrip("/").removesuffix("/scored_data_list").removesuffix("/scored_data")
        self._client, self._identity = client, dict[str, Any]()
        self.name, self.accepted = public_url(self._url), 0
        info = self._ask("/info")
        sizes = info.get("batch_size"), info.get("max_token_len")
        if not (isinstance(sizes[0], int) and isinstance(sizes[1], int)):
            raise InputError(f"--out {self.name}: /info gives no batch size; give an Atropos API's address")
        self.batch_size, self.max_tokens = sizes[0], sizes[1]
        if self.batch_size < 1:  # Data that comes first makes the server ignore the trainer's registration.
            raise ShellcampError(
                f"{self.name}: no trainer has registered, so nothing was sent; start it, then export again"
            )

    @contextmanager
    def as_environment(self, group_size: int) -> Iterator[None]:
        """Until the trainer has asked for a batch, the server takes groups but registers no environment."""
        about = {"desired_name": "shellcamp", "weight": 1.0, "group_size": group_size}
        reply = self._ask("/register-env", about | {"max_token_length": self.max_tokens})
        self._identity = {"env_id": reply["env_id"]} if "env_id" in reply else {}
        try:
            yield
        finally:
            if self._identity:  # Or its weight would go on holding back the other environments.
                with suppress(ShellcampError):
                    self._ask("/disconnect-env", self._identity)

    def post(self, group: dict[str, Any]) -> None:
        if (status := self._ask("/scored_data", group | self._identity).get("status")) != "received":
            raise self._failure(f"/scored_data gave the status {status!r:.60}")
        self.accepted += 1

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            response = self._client.request("POST" if body else "GET", self._url + route, json=body)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError, OverflowError) as error:
            raise InputError(f"--out {self.name}: is no address; give one like http://HOST:8000") from error
        except httpx.HTTPError as error:
            raise self._failure(f"{route} got no answer ({error or type(error).__name__})") from error
        with suppress(ValueError):
            if response.is_success and isinstance(reply := response.json(), dict):
                return reply
        raise self._failure(f"{route} answered {response.status_code} with {response.text!r:.200}")

    def _failure(self, what: str) -> ShellcampError:
        sent = f"it had accepted {self.accepted} groups, which another export would send again"
        return ShellcampError(
            f"{self.name}: {what}; {sent if self.accepted else 'is Atropos running there?'}"
        )

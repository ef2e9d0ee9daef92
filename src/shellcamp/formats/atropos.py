"""Write scored groups for Atropos, and send them to its trajectory API as one of its environments would.

Atropos is a framework for RL in which environments send their data to a server, and a trainer fetches it from
there. A scored group is the attempts at one task, as token ids with a score for each attempt.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.records import Example

_IGNORED = -100
"""The label of a token that is not trained on."""
_NO_LOGPROB = 1.0
"""What Atropos puts where nothing was sampled."""


def scored_group(task: str, scored: Sequence[tuple[Example, float]], temperature: float) -> dict[str, Any]:
    """Write the attempts at one task, each an example with its score, as Atropos' scored group.

    Labels and log-probs stand at their token's own position: the trainer shifts them.
    """

    def where_sampled(example: Example, values: Sequence[float], filler: float) -> list[float]:
        return [value if weight else filler for value, weight in zip(values, example.weights, strict=True)]

    examples = [example for example, _ in scored]
    return {
        "tokens": [list(example.ids) for example in examples],
        "masks": [where_sampled(example, example.ids, _IGNORED) for example in examples],
        "scores": [score for _, score in scored],
        "inference_logprobs": [where_sampled(example, example.logprobs, _NO_LOGPROB) for example in examples],
        "generation_params": {"temperature": temperature},
        "group_overrides": {"task": task},
    }


class TrajectoryApi:
    """A client of an Atropos server. It never retries, since the server would queue a group twice."""

    def __init__(self, url: str, client: httpx.Client) -> None:
        self._url = url.strip().rstrip("/").removesuffix("/scored_data_list").removesuffix("/scored_data")
        self._client = client
        self._identity: dict[str, Any] = {}
        self.name = public_url(self._url)
        self.accepted = 0
        """How many groups the server has taken."""
        info = self._ask("/info")
        batch_size, max_tokens = info.get("batch_size"), info.get("max_token_len")
        if not (isinstance(batch_size, int) and isinstance(max_tokens, int)):
            raise InputError(f"--out {self.name}: /info gives no batch size; give an Atropos API's address")
        self.batch_size = batch_size
        self.max_tokens = max_tokens
        # If data arrives before the trainer has registered, the server ignores that registration.
        if self.batch_size < 1:
            raise ShellcampError(
                f"{self.name}: no trainer has registered, so nothing was sent; start it, then export again"
            )

    @contextmanager
    def as_environment(self, group_size: int) -> Iterator[None]:
        """Be registered with the server as an environment during the block.

        Until the trainer has asked for a batch, the server takes groups but registers no environment.
        """
        about = {"desired_name": "shellcamp", "weight": 1.0, "group_size": group_size}
        reply = self._ask("/register-env", about | {"max_token_length": self.max_tokens})
        self._identity = {"env_id": reply["env_id"]} if "env_id" in reply else {}
        try:
            yield
        finally:
            # If this environment stayed registered with its weight, it would hold back the other ones.
            if self._identity:
                with suppress(ShellcampError):
                    self._ask("/disconnect-env", self._identity)

    def post(self, group: dict[str, Any]) -> None:
        """Send one scored group, and check that the server took it."""
        status = self._ask("/scored_data", group | self._identity).get("status")
        if status != "received":
            raise self._failure(f"/scored_data gave the status {status!r:.60}")
        self.accepted += 1

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the JSON object that a route answers. With a body the request is a POST."""
        try:
            response = self._client.request("POST" if body else "GET", self._url + route, json=body)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError, OverflowError) as error:
            raise InputError(f"--out {self.name}: is no address; give one like http://HOST:8000") from error
        except httpx.HTTPError as error:
            raise self._failure(f"{route} got no answer ({error or type(error).__name__})") from error
        with suppress(ValueError):
            reply = response.json() if response.is_success else None
            if isinstance(reply, dict):
                return reply
        raise self._failure(f"{route} answered {response.status_code} with {response.text!r:.200}")

    def _failure(self, what: str) -> ShellcampError:
        """Make an error that also says whether the server has part of the data."""
        hint = "is Atropos running there?"
        if self.accepted:
            hint = f"it had accepted {self.accepted} groups, which another export would send again"
        return ShellcampError(f"{self.name}: {what}; {hint}")

"""Count the tokens of some rollouts, and work out their cost from the prices that the user gives."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.task import Record
from shellcamp.evals.results import Results
from shellcamp.store.index import Row

_ANY_MODEL = ""


class TokenCount(Record):
    """The tokens of some rollouts. Each turn counts its whole prompt again, as a chat server bills it."""

    prompts: int
    replies: int
    rollouts: int
    """How many rollouts counted their tokens. An agent without a model, and some servers, count none."""


class Price(NamedTuple):
    """What a million tokens cost, in any currency."""

    prompts: float
    replies: float


Prices = Mapping[str, Price]
"""The price of each model by its name. That under the empty name is for all other models."""


def count_tokens(rows: Sequence[Row]) -> TokenCount:
    """Add up the tokens of some rollouts."""
    return TokenCount(
        prompts=sum(row.prompt_tokens or 0 for row in rows),
        replies=sum(row.reply_tokens or 0 for row in rows),
        rollouts=sum(bool(row.prompt_tokens or row.reply_tokens) for row in rows),
    )


def read_prices(texts: Iterable[str]) -> Prices:
    """Read the values of `--price`, each of which is `IN,OUT` or `MODEL=IN,OUT`."""
    prices = {}
    for text in texts:
        model, _, pair = (part.strip() for part in text.rpartition("="))
        try:
            numbers = [float(number.strip().removeprefix("$")) for number in pair.split(",")]
        except ValueError:
            numbers = []
        if len(numbers) != 2 or not all(0 <= number < math.inf for number in numbers):
            raise InputError(
                f"--price {text!r}: give the prices of a million tokens of prompts and of replies, "
                "such as 0.15,0.60 or my-model=0.15,0.60"
            )
        if model in prices:
            raise InputError(f"--price {text!r}: {model or 'every model'} has a price already; give only one")
        prices[model] = Price(*numbers)
    return prices


def require_priced_models(prices: Prices, results: Sequence[Results]) -> None:
    """Refuse a price for a model that none of the results used."""
    models = sorted({_model_of(job) for part in results for job in _jobs_of(part)} - {""})
    for name in prices:
        if name != _ANY_MODEL and name not in models:
            hint = suggest(name, models) if models else "leave the name out"
            raise InputError(f"--price: no results are of the model {name!r}; {hint}")


def cost_of(results: Results, prices: Prices) -> float | None:
    """Return what the tokens cost, or None if none were counted or a model that used some has no price."""
    costs = []
    for job in _jobs_of(results):
        tokens = count_tokens(job.rows)
        if not tokens.rollouts:
            continue
        price = prices.get(_model_of(job), prices.get(_ANY_MODEL))
        if price is None:
            return None
        costs.append((tokens.prompts * price.prompts + tokens.replies * price.replies) / 1e6)
    return sum(costs) if costs else None


def _jobs_of(results: Results) -> list[Results]:
    return list(results.jobs.values()) or [results]


def _model_of(results: Results) -> str:
    return str(results.settings.get("model.name", ""))

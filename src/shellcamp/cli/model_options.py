"""The options that name a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.recipe import Recipe

AgentModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="A hub name, a checkpoint, or the model at --base-url.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="The model on the server at --base-url.")
]
BaseUrl = Annotated[
    str | None, typer.Option("--base-url", metavar="URL", help="An OpenAI-compatible chat server.")
]
Tokens = Annotated[
    int | None,
    typer.Option("--budget", min=1, metavar="TOKENS", help="Most tokens, in and out, over all resumes."),
]


def model_overrides(model: str | None, base_url: str | None) -> dict[str, Any]:
    """To join to `options.overrides`."""
    flags = {"model.name": model, "model.base_url": base_url, "vllm": False if base_url else None}
    return {key: value for key, value in flags.items() if value is not None}


def uses_model(recipe: Recipe, model: str | None, base_url: str | None, budget: int | None) -> bool:
    """Only an option turns the model on, since a recipe's `[model]` is mostly the one to train."""
    if model is None and base_url is None:
        if budget is not None:
            raise InputError(f"--budget {budget}: limits a model's tokens; add --model and --base-url")
        return False
    if not (recipe.model.name and recipe.model.base_url):
        raise InputError("give both --model NAME and --base-url http://HOST:PORT/v1")
    return True

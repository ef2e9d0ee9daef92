"""Open the model that an evaluation asks: on a chat server, on vLLM servers, or in this process."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import ShellcampError
from shellcamp.core.extras import require_extra
from shellcamp.models.budget import Budget, BudgetedResponder
from shellcamp.models.chat_parameters import WHOLE_DISTRIBUTION
from shellcamp.models.recorder import Responder
from shellcamp.recipe import AgentSettings, ModelSettings, Recipe
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, read_manifest

if TYPE_CHECKING:
    from shellcamp.models.chat_api import ChatResponder

_ASKS_FOR_A_BLOCK = re.compile(r"code ?block|fenced|```", re.I)


@asynccontextmanager
async def open_model(
    recipe: Recipe, folder: Path, *, one_episode: bool = False
) -> AsyncIterator[Responder | None]:
    """Yield the recipe's model, or None if it names none. Servers that are started log below `folder`.

    With `one_episode`, a local model loads sooner, but would be slower on many episodes at once.
    """
    settings = recipe.model
    if settings.base_url:
        client = chat_responder(settings, recipe.agent, trained=recipe.trains)
        try:
            yield client
        finally:
            await client.close()
    elif settings.name and recipe.vllm:
        require_torch()
        from shellcamp.vllm.policy import serve_on_vllm

        async with serve_on_vllm(recipe, folder / "logs") as responder:
            yield responder
    elif settings.name:
        require_torch()
        from shellcamp.engine.sampler import LocalPolicy

        yield (await LocalPolicy.load(settings, "one_episode" if one_episode else "sampling")).responder
    else:
        yield None


@asynccontextmanager
async def open_budgeted_model(recipe: Recipe, folder: Path, limit: int) -> AsyncIterator[Responder]:
    """Yield the recipe's model with a limit on its tokens, which holds over all starts in `folder`."""
    budget = Budget(limit, folder / "budget.json")
    # An earlier start without a budget kept no count, but its turns have theirs.
    turns = (turn for rollout in RolloutStore(folder / "rollouts") for turn in rollout.turns)
    budget.spent = max(budget.spent, sum(turn.prompt_tokens + turn.tokens for turn in turns))
    async with open_model(recipe, folder) as responder:
        assert responder
        yield BudgetedResponder(responder, budget)


def with_precision(recipe: Recipe, folder: Path, *, has_results: bool) -> Recipe:
    """Replace `model.dtype = "auto"` by the precision of the results in `folder`, if it has any."""
    is_stored = has_results and (folder / MANIFEST).exists()
    stored = read_manifest(folder).settings.get("model.dtype") if is_stored else None
    model = recipe.model.model_copy(update={"dtype": settle_dtype(recipe, stored)})
    return recipe.model_copy(update={"model": model})


def settle_dtype(recipe: Recipe, stored: str | None) -> str:
    """Resolve `auto` to the `stored` precision, or else to the hardware's. A chat server's stays `auto`."""
    model = recipe.model
    if model.dtype != "auto":
        return model.dtype
    if stored not in (None, "auto"):
        return str(stored)
    if not model.name or model.base_url:
        return "auto"
    require_torch()
    from shellcamp.engine.devices import choose_dtype

    # Other machines are taken to have GPUs, whatever this one has.
    is_remote = recipe.learner.hosts or (recipe.vllm and recipe.vllm.hosts)
    if is_remote and model.device == "auto":
        model = model.model_copy(update={"device": "cuda"})
    return choose_dtype(model)


def require_torch() -> None:
    """Raise an error unless the libraries that run a model in this process are installed."""
    require_extra("train", "a local model", "torch", "transformers", "peft")


def chat_responder(
    settings: ModelSettings, agent: AgentSettings, *, trained: bool = False
) -> "ChatResponder":
    """Return the client for a chat server, set up so that a checkpoint scores there as it does locally.

    `trained` says that a recipe trained the model. It is not needed if `model.name` is a checkpoint's folder.
    """
    from shellcamp.models.chat_api import ChatResponder  # httpx is slow to import.

    native_tools = None
    is_checkpoint = Path(settings.name, "rendering.json").expanduser().is_file()
    if is_checkpoint:
        with suppress(ShellcampError):  # Without transformers or the base model, the server has to show it.
            require_extra("train", "a checkpoint", "transformers")
            from shellcamp.engine.chat import load_chat

            chat = load_chat(settings)
            native_tools = chat.renderer.native_tools
            settings = settings.model_copy(update=chat.style.model_dump() | {"context": chat.context})
    if native_tools is None and _prompts_for_blocks(agent):
        native_tools = False
    trained_here = is_checkpoint or trained
    return ChatResponder(
        settings, native_tools=native_tools, defaults=WHOLE_DISTRIBUTION if trained_here else None
    )


def _prompts_for_blocks(settings: AgentSettings) -> bool:
    """Tell whether the recipe's own system prompt asks the shell agent for code blocks, and not for calls."""
    agent = settings.for_kind("terminal")
    formats = {agent.format, *(keys.get("format") for keys in settings.kinds.values())}
    if spec_of(agent).needs != "shell" or "tools" in formats or not agent.system:
        return False
    return bool(_ASKS_FOR_A_BLOCK.search(agent.system)) and not re.search(r"\btool\b", agent.system, re.I)

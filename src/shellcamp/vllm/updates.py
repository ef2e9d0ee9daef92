"""The HTTP calls that prepare one server for other weights, and that give them to it."""

from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError, ModelError
from shellcamp.vllm.fleet import LABEL_PREFIX
from shellcamp.vllm.server import Refused, VllmServer

_LORA_HINT = (
    "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it can read these files"
)
_DEV_MODE_HINT = "start it with VLLM_SERVER_DEV_MODE=1"


async def find_model(server: VllmServer, name: str, *, replaced: bool) -> None:
    """Set `server.model` to the name under which a user's server has its whole model.

    `replaced` says that the server's weights are about to be replaced. Otherwise it is refused unless it
    serves the model `name`, with no weights from a training run. A server that we started needs no such
    check.
    """
    if server.launch:
        return
    match await server.call("/v1/models"):
        case {"data": [dict(), *_] as cards}:
            whole_models = [card for card in cards if not card.get("parent")]  # An adapter has a parent.
        case _:
            raise InputError(f"vllm.urls: {server.url} lists no model; give the URL of a vLLM server")
    matching = [card for card in whole_models if name in (card["id"], str(card.get("root")).rstrip("/"))]
    if not (matching or replaced):
        raise InputError(
            f"vllm.urls: {server.url} serves {whole_models[0]['id']!r}, not {name!r}; "
            "serve that, or name it with --served-model-name"
        )
    server.model = (matching or whole_models)[0]["id"]
    with suppress(Refused):  # If the server lacks this route, nobody can have changed its weights.
        if not replaced and str(await weight_label(server)).startswith(LABEL_PREFIX):
            raise InputError(f"vllm.urls: {server.url} holds the weights of a training run; restart it")


async def refuse_vision_tower(server: VllmServer) -> None:
    """Refuse a user's server of a multimodal model that could not take the language model's weights alone.

    From 0.35, vLLM reloads directly, and then wants every weight that it started with. It would find the
    vision tower's missing only at the end of the update, and be left unable to sample.
    """
    info = None
    with suppress(Refused):  # Without this route, the update itself must tell.
        info = await server.call("/server_info?config_format=json")
    match info:
        case {
            "vllm_env": {"VLLM_RELOAD_MODE": "auto" | "direct"},
            "vllm_config": {"lora_config": None, "model_config": {"multimodal_config": dict(multimodal)}},
        }:
            limits = multimodal.get("limit_per_prompt") or {}
            takes_none = all((limits.get(kind) or {}).get("count") == 0 for kind in ("image", "video"))
            if not (multimodal.get("language_model_only") or takes_none):
                raise InputError(
                    f"vllm.urls: {server.url} has loaded the model's vision tower, and so would refuse the "
                    "language model's weights alone; start it with --language-model-only"
                )


async def weight_label(server: VllmServer) -> object:
    """Ask a server for the label of its whole weights, which `resume` sets."""
    info = await server.call("/weight_info")
    return info.get("weight_version") if info else None


async def wake(server: VllmServer, *, shares_gpu: bool) -> None:
    """Wake and resume a user's server. A run that was killed or lost touch may have left it stopped."""
    try:
        if shares_gpu:
            await server.call("/wake_up", {})
        await server.call("/resume", {})
    except Refused as error:
        raise InputError(
            f"vllm.urls: {server.url} cannot sleep or take full weights; {_DEV_MODE_HINT}"
        ) from error


async def load_adapter(server: VllmServer, name: str, folder: Path) -> None:
    """Have a server read the adapter in `folder`, and serve it as the model `name`."""
    try:
        await server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    except Refused as error:
        if error.status == 400 and "already been loaded" in str(error):
            return  # The server was only out of reach for a while, and has lost nothing.
        hint = "it must see the run's folder under the same path" if server.launch else _LORA_HINT
        raise ModelError(f"{error}; {hint}" if error.status == 404 else str(error)) from error


async def unload_adapter(server: VllmServer, name: str) -> None:
    """Have a server drop an adapter. It is no error if the server has restarted since, or is down."""
    with suppress(ModelError):
        await server.call("/v1/unload_lora_adapter", {"lora_name": name})


async def pause(server: VllmServer) -> None:
    """Stop a server's sampling. Requests in flight keep their place and their cache.

    The prefix cache need not be cleared. Requests for the new weights send another `cache_salt`, and so never
    use the old entries.
    """
    await server.call("/pause?mode=keep&clear_cache=false", {})


async def reload(server: VllmServer, folder: Path) -> None:
    """Have a paused server replace its whole weights with those in `folder`."""
    await server.call(
        "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    )


async def resume(server: VllmServer, label: str) -> None:
    """Give a paused server's weights their new label, and let it sample again."""
    await server.call("/update_weight_version", {"new_version": label})
    await server.call("/resume", {})

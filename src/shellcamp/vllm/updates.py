"""The calls that give a server other weights."""

from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError, ModelError
from shellcamp.vllm.fleet import LABEL
from shellcamp.vllm.server import Refused, VllmServer

_LORA = "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it can read these files"
_DEV = "start it with VLLM_SERVER_DEV_MODE=1"


async def find_model(server: VllmServer, name: str, *, replaced: bool) -> None:
    """Learn what a given server calls its model. Unless that will be `replaced`, it must be `name`."""
    if server.launch:
        return
    match await server.call("/v1/models"):
        case {"data": [dict(), *_] as cards}:
            whole = [card for card in cards if not card.get("parent")]
        case _:
            raise InputError(f"vllm.urls: {server.url} lists no model; give the URL of a vLLM server")
    named = [card for card in whole if name in (card["id"], str(card.get("root")).rstrip("/"))]
    if not (named or replaced):
        raise InputError(
            f"vllm.urls: {server.url} serves {whole[0]['id']!r}, not {name!r}; "
            "serve that, or name it with --served-model-name"
        )
    server.model = (named or whole)[0]["id"]
    with suppress(Refused):  # Without this route, nobody can have changed its weights.
        if not replaced and str(await weight_label(server)).startswith(LABEL):
            raise InputError(f"vllm.urls: {server.url} holds the weights of a training run; restart it")


async def weight_label(server: VllmServer) -> object:
    return ((await server.call("/weight_info")) or {}).get("weight_version")


async def rouse(server: VllmServer, *, shared: bool) -> None:
    """A run that was killed, or that lost touch with it, may have left it asleep or paused."""
    try:
        if shared:
            await server.call("/wake_up", {})
        await server.call("/resume", {})
    except Refused as error:
        raise InputError(f"vllm.urls: {server.url} cannot sleep or take full weights; {_DEV}") from error


async def load_adapter(server: VllmServer, name: str, folder: Path) -> None:
    try:
        await server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    except Refused as error:
        if error.status == 400 and "already been loaded" in str(error):  # It was only out of reach.
            return
        hint = "it must see the run's folder under the same path" if server.launch else _LORA
        raise ModelError(f"{error}; {hint}" if error.status == 404 else str(error)) from error


async def unload_adapter(server: VllmServer, name: str) -> None:
    with suppress(ModelError):  # It has restarted since, or is down.
        await server.call("/v1/unload_lora_adapter", {"lora_name": name})


async def pause(server: VllmServer) -> None:
    """Requests in flight keep their place and their cache. The salt keeps new ones out of it."""
    await server.call("/pause?mode=keep&clear_cache=false", {})


async def reload(server: VllmServer, folder: Path) -> None:
    await server.call(
        "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    )


async def resume(server: VllmServer, label: str) -> None:
    await server.call("/update_weight_version", {"new_version": label})
    await server.call("/resume", {})

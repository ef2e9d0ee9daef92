"""The vLLM servers."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from shellcamp.recipe.section import AnyCase, Section


class VllmSettings(Section):
    urls: tuple[str, ...] = ()
    """Servers that are running already. With these, none is started."""
    command: Annotated[tuple[str, ...], Field(min_length=1)] = ("vllm",)
    arguments: tuple[str, ...] = ()
    servers: PositiveInt = 1
    """On each node."""
    nodes: PositiveInt = 1
    hosts: tuple[str, ...] = ()
    """One for each node. Without them, every node's servers run on this machine."""
    tensor_parallel: PositiveInt = 1
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = 0.85
    share_gpu: bool = False
    transfer: Annotated[Literal["auto", "nccl", "files"], AnyCase] = "auto"
    """How full weights reach the servers. Adapters always go as files."""
    tolerance: PositiveFloat | None = None
    """The largest mean log-prob gap on the probe. Without it, the dtype decides."""

"""The vLLM servers."""

from typing import Annotated

from pydantic import Field, PositiveInt

from shellcamp.core.settings.section import Section


class VllmSettings(Section):
    urls: tuple[str, ...] = ()
    """Servers that are running already. With these, none is started."""
    command: tuple[str, ...] = ("vllm",)
    arguments: tuple[str, ...] = ()
    servers: PositiveInt = 1
    """On each node."""
    nodes: PositiveInt = 1
    hosts: tuple[str, ...] = ()
    """One for each node. Without them, every node's servers run on this machine."""
    tensor_parallel: PositiveInt = 1
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = 0.85
    share_gpu: bool = False

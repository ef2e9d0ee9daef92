"""The learner and its ranks."""

from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from shellcamp.recipe.section import Count, Section


class LearnerSettings(Section):
    lora_rank: Count = 16
    lora_alpha: PositiveFloat = 32
    micro_batch_tokens: PositiveInt = 1024
    max_grad_norm: PositiveFloat = 1.0
    activation_checkpointing: bool = False
    ranks: PositiveInt = 1
    """On each node."""
    nodes: PositiveInt = 1
    hosts: tuple[str, ...] = ()
    """One for each node. Without them, every node's ranks run on this machine."""

    @property
    def world_size(self) -> int:
        return self.ranks * self.nodes

    @model_validator(mode="after")
    def _one_host_for_each_node(self) -> Self:
        if self.hosts and len(self.hosts) != self.nodes:
            raise ValueError(f"{len(self.hosts)} hosts for nodes = {self.nodes}; give one for each node")
        return self

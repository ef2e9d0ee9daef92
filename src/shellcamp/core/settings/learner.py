"""The learner and its ranks."""

from pydantic import PositiveFloat, PositiveInt

from shellcamp.core.settings.section import Count, Section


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

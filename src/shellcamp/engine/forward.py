"""Run a network without its head on a row of tokens, by the fastest forward pass that suits it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shellcamp.core.errors import ShellcampError
from shellcamp.engine.attention import AttentionPlan, CausalAttention, without_cudnn
from shellcamp.engine.delta_rule import Sequences
from shellcamp.engine.fused import FusedBody
from shellcamp.engine.head import Head
from shellcamp.engine.hybrid import RowMixer, hybrid_body
from shellcamp.engine.joined import LearnerLinear
from shellcamp.engine.loading import is_hybrid, packing_of
from shellcamp.engine.sequence_parallel import SequenceGroup


@dataclass(frozen=True)
class RowPlan:
    """Says how the tokens of a row belong together, where they are more than one plain sequence."""

    positions: Tensor
    """As [tokens], the position of each of this rank's tokens in its sequence."""
    attention: AttentionPlan
    lengths: list[int]
    """The sizes of the whole row's trees. For a hybrid model, each tree is one sequence."""
    group: SequenceGroup


def fuse_for_training(network: Any, checkpoint_from: int) -> None:
    """Make `hidden_states` run the fused forward pass. The network takes trees, and is frozen on a CPU."""
    network.fused_body = FusedBody(network, LearnerLinear, checkpoint_from)


def hidden_states(
    network: Any, ids: Tensor, plan: RowPlan | None = None, rows: Tensor | None = None
) -> Tensor:
    """Run the network without its head on `ids` [tokens], and return the states as [tokens, hidden].

    Without a `plan`, the ids are one plain sequence. With `rows`, only those tokens' states are returned.
    """
    options = {"position_ids": plan.positions[None], "tree": plan.attention} if plan else {}
    if plan is None:
        positions = torch.arange(len(ids), device=ids.device)
        plan = RowPlan(positions, CausalAttention(), [len(ids)], SequenceGroup())
    if body := getattr(network, "fused_body", None):
        fused: Tensor = body(ids, plan.positions, lambda _, *inputs: plan.attention.attend(*inputs), rows)
        return fused
    with without_cudnn():
        if is_hybrid(network):
            mixer = RowMixer(plan.attention, Sequences.of(plan.lengths, ids.device), plan.group)
            return hybrid_body(network, ids, plan.positions, mixer, rows)
        states: Tensor = network.base_model(input_ids=ids[None], use_cache=False, **options).last_hidden_state
    return states[0] if rows is None else states[0, rows]


@torch.no_grad()
def check_head(network: Any) -> None:
    """Refuse a model that does more to its logits than `Head` does, since the learner applies `Head`."""
    if packing_of(network) != "alone":  # The architectures that have a fast path here have plain heads.
        return
    ids = torch.arange(4, device=network.device)
    theirs = network(input_ids=ids[None], use_cache=False).logits[0].float()
    ours = torch.cat(list(Head(network, temperature=1).logits(hidden_states(network, ids))), 1)
    if not torch.allclose(ours, theirs, rtol=0.02, atol=1e-3):
        raise ShellcampError(f"cannot train a {network.config.model_type!r} model: it rescales its logits")

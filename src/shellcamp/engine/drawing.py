"""Draw tokens from logits, each with its exact log-prob."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256


def draw(
    logits: Tensor, rows: Sequence[int], uniforms: Sequence[float], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Inverts the CDF of each row at a number in (0, 1], so no draw depends on the rest of the batch.

    The log-probs are those of the distribution that is really drawn from.
    """
    probabilities = _distribution(logits, temperature, top_p)
    if spare := -probabilities.shape[1] % _BLOCK:
        probabilities = pad(probabilities, (0, spare))
    # First the block, then the token in it, which spares a running sum over the whole vocabulary.
    blocks = probabilities.view(len(probabilities), -1, _BLOCK)
    masses = blocks.sum(-1).cpu().numpy()[list(rows)].astype(np.float64)
    if not (masses.sum(1) > 0).all():
        raise FloatingPointError("the model's logits are not finite")
    block, rest = _invert(masses, np.asarray(uniforms))
    inside = blocks[list(rows), block.tolist()].cpu().numpy().astype(np.float64)
    offset, _ = _invert(inside, rest)
    return (block * _BLOCK + offset).tolist(), np.log(inside[np.arange(len(rows)), offset]).tolist()


def _invert(masses: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bin that each number falls in, which is never an empty one, and how far into it."""
    edges, rows = masses.cumsum(1), np.arange(len(masses))
    points = uniforms * edges[:, -1]
    bins = (edges < points[:, None]).sum(1)
    return bins, np.clip(1 - (edges[rows, bins] - points) / masses[rows, bins], 1e-12, 1)


def _distribution(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    if temperature == 0:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if top_p == 1:
        return probabilities
    ranked, order = probabilities.sort(-1, descending=True)
    beyond = ranked.cumsum(-1) - ranked >= top_p
    kept = probabilities.masked_fill(beyond.scatter(-1, order, beyond), 0)
    return kept / kept.sum(-1, keepdim=True)

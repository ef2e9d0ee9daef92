"""Draw tokens from logits, each with its exact log-prob.

The usual way is `torch.multinomial`, with one generator for the whole batch. Here each request brings a
uniform number from its own generator, and its row's CDF is inverted at that number. So no draw depends on
the rest of the batch. The inversion finds a block of the vocabulary first and then the token in that block,
which spares a running sum over the whole vocabulary.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK_SIZE = 256


def draw(
    logits: Tensor, rows: Sequence[int], uniforms: Sequence[float], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Draw a token for each of `rows` at its uniform number in (0, 1], and return the ids and log-probs.

    `logits` is [rows, vocabulary], and several draws may name the same row. The log-probs are those of the
    distribution that is really drawn from, after the temperature and top-p.
    """
    probabilities = _distribution(logits, temperature, top_p)
    if padding := -probabilities.shape[1] % _BLOCK_SIZE:
        probabilities = pad(probabilities, (0, padding))
    blocks = probabilities.view(len(probabilities), -1, _BLOCK_SIZE)  # [rows, blocks, block size]
    block_masses = blocks.sum(-1).cpu().numpy()[list(rows)].astype(np.float64)  # [draws, blocks]
    if not (block_masses.sum(1) > 0).all():
        raise FloatingPointError("the model's logits are not finite")
    block, fraction = _invert_cdf(block_masses, np.asarray(uniforms))
    token_masses = blocks[list(rows), block.tolist()].cpu().numpy().astype(np.float64)  # [draws, block size]
    offset, _ = _invert_cdf(token_masses, fraction)
    ids = block * _BLOCK_SIZE + offset
    logprobs = np.log(token_masses[np.arange(len(rows)), offset])
    return ids.tolist(), logprobs.tolist()


def _invert_cdf(masses: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin that each uniform number falls in, and how far into that bin it lies, in (0, 1].

    `masses` is [draws, bins], and its rows need not add up to 1. A bin without mass is never chosen.
    """
    upper_edges = masses.cumsum(1)
    points = uniforms * upper_edges[:, -1]  # [draws]
    bins = (upper_edges < points[:, None]).sum(1)
    rows = np.arange(len(masses))
    fractions = 1 - (upper_edges[rows, bins] - points) / masses[rows, bins]
    return bins, np.clip(fractions, 1e-12, 1)


def _distribution(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Return the probabilities after the temperature and top-p. A temperature of 0 is greedy."""
    if temperature == 0:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if top_p == 1:
        return probabilities
    ranked, order = probabilities.sort(-1, descending=True)
    beyond_top_p = ranked.cumsum(-1) - ranked >= top_p
    # The scatter takes the mask from the ranked order back to that of the vocabulary.
    kept = probabilities.masked_fill(beyond_top_p.scatter(-1, order, beyond_top_p), 0)
    return kept / kept.sum(-1, keepdim=True)

"""One optimizer step on a batch of examples."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor

from shellcamp.core.errors import ShellcampError
from shellcamp.core.records import Example
from shellcamp.core.settings import LearnerSettings
from shellcamp.engine.attention import Tiles
from shellcamp.engine.linear import speed_up_training
from shellcamp.engine.loading import LocalModel, check_head, hidden_states, logits_of, takes_trees
from shellcamp.train.losses import Loss
from shellcamp.train.packing import Pack, pack

CHUNK_LOGITS = 1 << 22  # Logits held at one time.
_GPU_CHUNKS = 32  # A GPU holds this many chunks as one, since it would idle between small ones.
_TILE = 32


class Learner:
    """Trains `model.network` in place. It stays in eval mode: dropout would part it from the sampler."""

    def __init__(self, model: LocalModel, settings: LearnerSettings, seed: int) -> None:
        self.model, self._network, self._settings = model, model.network, settings
        check_head(self._network)
        self._adapted: Any = None
        if settings.lora_rank:
            torch.manual_seed(seed)
            config = peft.LoraConfig(
                r=settings.lora_rank,
                lora_alpha=settings.lora_alpha,
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            )
            self._adapted = peft.get_peft_model(self._network, config).eval()
        else:
            self._network.requires_grad_(True)
        speed_up_training(self._network)
        self.parameters = {
            name: each for name, each in self._network.named_parameters() if each.requires_grad
        }
        self.reset_optimizer()

    def reset_optimizer(self) -> None:
        self._optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=0, fused=True)

    def step(
        self,
        examples: Sequence[Example],
        loss: Loss,
        *,
        tokens: int,
        learning_rate: float,
        temperature: float = 1,
    ) -> dict[str, float]:
        """The loss is summed over the batch and divided by `tokens`."""
        metrics = self.backward(examples, loss, tokens=tokens, temperature=temperature)
        norm = float(torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._settings.max_grad_norm))
        if not math.isfinite(norm):
            raise ShellcampError("the gradient is not finite; lower the learning rate, or use float32")
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics | {"grad_norm": norm}

    def backward(
        self, examples: Sequence[Example], loss: Loss, *, tokens: int, temperature: float = 1
    ) -> dict[str, float]:
        packs = list(pack(examples, self._settings.micro_batch_tokens, tree=takes_trees(self._network)))
        if not packs:
            raise ShellcampError("the batch has no token to train on")
        losses, masked, gaps = torch.cat(
            [self._backward(each, loss, tokens, temperature) for each in packs], 1
        )
        return {
            "loss": float(losses.sum()) / tokens,
            "masked_share": float(masked.mean()),
            "logprob_gap": float(gaps.abs().mean()),
            "logprob_gap_max": float(gaps.abs().max()),
            "ratio_max": float(gaps.max().exp()),
            "trained_tokens": len(losses),
            "packed_tokens": sum(len(each.ids) for each in packs),
            "unpacked_tokens": sum(len(example.ids) for example in examples),
        }

    def _hidden(self, batch: Pack) -> Tensor:
        device = self._network.device
        ids = torch.tensor(batch.ids, device=device)
        if not batch.branches:
            return hidden_states(self._network, ids)
        positions = torch.tensor([[len(path) - 1 for path in batch.paths]], device=device)
        tiles = Tiles.plan(batch.paths, max(_TILE, max(map(len, batch.paths)) // 4), self._network)
        return hidden_states(self._network, ids, position_ids=positions, tiles=tiles)

    def _backward(self, batch: Pack, loss: Loss, tokens: int, temperature: float) -> Tensor:
        """Returns [3, predictions]: the loss, whether it was masked, and the log-prob gap."""
        device = self._network.device
        rows, row_of = torch.tensor(batch.rows, device=device).unique(return_inverse=True)
        targets = torch.tensor(batch.targets, device=device)
        weights, sampled = torch.tensor([batch.weights, batch.logprobs], device=device)
        hidden = self._hidden(batch)[rows]
        # The head goes forward and back a chunk at a time, so the whole logits never exist.
        held = CHUNK_LOGITS * (_GPU_CHUNKS if hidden.is_cuda else 1)
        size = max(16, held // self._network.config.get_text_config().vocab_size)
        chunks = [chunk.requires_grad_() for chunk in hidden.detach().split(size)]
        report = []
        for index, chunk in enumerate(chunks):
            here = row_of // size == index
            logits = logits_of(self._network, chunk)
            logits = logits if temperature == 1 else logits / temperature
            logprobs = logits.log_softmax(-1)[row_of[here] % size, targets[here]]
            values, masked = loss(logprobs, sampled[here], weights[here])
            (values.sum() / tokens).backward()
            report.append(torch.stack((values, masked, logprobs - sampled[here])).detach())
        hidden.backward(torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None]))
        return torch.cat(report, 1)

    @torch.no_grad()
    def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        row = torch.tensor(ids, device=self._network.device)
        logits = logits_of(self._network, hidden_states(self._network, row[:-1])) / temperature
        return logits.log_softmax(-1).gather(1, row[1:, None])[:, 0].tolist()

    def export(self, folder: Path) -> None:
        """As peft or transformers would save it."""
        if self._adapted is None:
            self._network.save_pretrained(folder)
        else:
            self._adapted.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # An empty model card.

    def save(self, folder: Path) -> None:
        self.export(folder)
        self.model.chat.save(folder)
        torch.save(self._optimizer.state_dict(), folder / "optimizer.pt")

    def load_weights(self, folder: Path) -> None:
        if self._adapted is None:
            saved = type(self._network).from_pretrained(folder, dtype=self._network.dtype)
            self._network.load_state_dict(saved.state_dict())
        else:
            peft.set_peft_model_state_dict(self._adapted, load_file(folder / "adapter_model.safetensors"))

    def load(self, folder: Path) -> None:
        self.load_weights(folder)
        self._optimizer.load_state_dict(torch.load(folder / "optimizer.pt", map_location="cpu"))

"""One optimizer step on a batch of examples."""

import math
from collections.abc import Callable, Iterator, Sequence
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
from shellcamp.engine.head import pick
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
        self._home = self._network.device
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
        if finite := math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics | {"grad_norm": norm, "skipped": int(not finite)}

    def backward(
        self, examples: Sequence[Example], loss: Loss, *, tokens: int, temperature: float = 1
    ) -> dict[str, float]:
        packs = list(pack(examples, self._settings.micro_batch_tokens, tree=takes_trees(self._network)))
        if not packs:
            raise ShellcampError("the batch has no token to train on")
        reports, echoes = zip(
            *(self._backward(each, loss, tokens, temperature) for each in packs), strict=True
        )
        report, echo = torch.cat(reports, 1), float(sum(echoes)) / tokens
        losses, masked, gaps, entropy = report if report.numel() else torch.zeros(4, 1)
        return {
            "loss": float(losses.sum()) / tokens + echo,
            "echo_loss": echo,
            "entropy": float(entropy.mean()),
            "masked_share": float(masked.mean()),
            "logprob_gap": float(gaps.abs().mean()),
            "logprob_gap_max": float(gaps.abs().max()),
            "ratio_max": float(gaps.max().exp()),
            "trained_tokens": report.shape[1],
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

    def _backward(self, batch: Pack, loss: Loss, tokens: int, temperature: float) -> tuple[Tensor, Tensor]:
        """Returns each trained token's loss, mask, log-prob gap and entropy; and the echo's loss."""
        device = self._network.device
        rows, row_of = torch.tensor(batch.rows, device=device).unique(return_inverse=True)
        targets = torch.tensor(batch.targets, device=device)
        weights, sampled, echo = torch.tensor([batch.weights, batch.logprobs, batch.echo], device=device)
        hidden = self._hidden(batch)[rows]
        # The head goes forward and back a chunk at a time, so the whole logits never exist.
        held = CHUNK_LOGITS * (_GPU_CHUNKS if hidden.is_cuda else 1)
        size = max(16, held // self._network.config.get_text_config().vocab_size)
        chunks = [chunk.requires_grad_() for chunk in hidden.detach().split(size)]
        report, echoed = [], torch.zeros((), device=device)
        for index, chunk in enumerate(chunks):
            here = row_of // size == index
            logits = logits_of(self._network, chunk)
            logits = logits if temperature == 1 else logits / temperature
            logprobs, entropy = pick(logits, row_of[here] % size, targets[here])
            own = weights[here] != 0
            values, masked = loss(logprobs[own], sampled[here][own], weights[here][own])
            extra = -(echo[here] * logprobs).sum()
            ((values.sum() + extra) / tokens).backward()
            echoed += extra.detach()
            report.append(
                torch.stack((values, masked, (logprobs - sampled[here])[own], entropy[own])).detach()
            )
        hidden.backward(torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None]))
        return torch.cat(report, 1), echoed

    @torch.no_grad()
    def logprobs(self, ids: Sequence[int], temperature: float = 1) -> list[float]:
        row = torch.tensor(ids, device=self._network.device)
        size = max(16, CHUNK_LOGITS // self._network.config.get_text_config().vocab_size)
        found: list[float] = []
        for hidden, targets in zip(
            hidden_states(self._network, row[:-1]).split(size), row[1:].split(size), strict=True
        ):
            logits = logits_of(self._network, hidden) / temperature
            found += logits.log_softmax(-1).gather(1, targets[:, None])[:, 0].tolist()
        return found

    def describe_weights(self) -> list[tuple[str, str, tuple[int, ...]]]:
        return [
            (name, str(each.dtype).removeprefix("torch."), tuple(each.shape))
            for name, each in self.parameters.items()
        ]

    def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], None]) -> None:
        send((name, each.detach()) for name, each in self.parameters.items())

    def set_resident(self, resident: bool) -> None:
        device = self._home if resident else torch.device("cpu")
        self._network.to(device)
        for state in self._optimizer.state.values():
            state.update({key: value.to(device) for key, value in state.items()})
        torch.cuda.empty_cache()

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

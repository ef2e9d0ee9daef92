"""Read a rank's part of each weight from a model's files, so that no rank ever holds the whole model.

The network is first built on PyTorch's meta device, where a tensor has a shape and no data. Once it has been
sharded, each rank fills its own rows of each weight.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from shellcamp.core.files import read_json
from shellcamp.engine.weights import MODEL_INDEX, MODEL_WEIGHTS, as_in_checkpoint

_HEAD = "lm_head.weight"
_Listing = dict[str, tuple[Path, tuple[int, ...]]]
"""The file and the shape of each stored tensor, by its name."""


@dataclass(frozen=True)
class _Piece:
    """A tensor in the files that is a whole weight, or some rows of one of its experts."""

    file: Path
    name: str
    expert: int | None = None
    first_row: int = 0


class UnknownLayout(Exception):
    """The files do not hold the named weight, or not in the shape that it needs."""


class WeightFiles:
    """The safetensors files of a model. Making this checks that they hold all of the network's weights."""

    def __init__(self, folder: Path, network: Any) -> None:
        self._stored = _list_tensors(folder)
        self._pieces = {
            weight: self._find_pieces(network, weight, tuple(parameter.shape))
            for weight, parameter in network.named_parameters()
        }

    def _find_pieces(self, network: Any, weight: str, shape: tuple[int, ...]) -> list[_Piece]:
        # transformers fuses a layer's experts into [experts, rows, columns]. If it splits the numbers of the
        # rows as it would split the weight, each piece says where it belongs.
        is_stack = ".experts." in weight and len(shape) == 3
        probe = torch.arange(shape[0] * shape[1]).view(*shape[:2], 1) if is_stack else torch.empty(0)
        parts = as_in_checkpoint(network, {weight: probe})
        pieces = []
        for name, part in parts.items():
            is_whole = part.shape == probe.shape
            file, stored_shape = self._stored.get(name, (None, None))
            if file is None or stored_shape != (shape if is_whole else (len(part), shape[-1])):
                raise UnknownLayout(weight)
            place = () if is_whole else divmod(int(part.min()), shape[1])
            pieces.append(_Piece(file, name, *place))
        return pieces

    def fill(self, weight: str, part: Tensor, start: int) -> None:
        """Read into `part` as much of a weight as it holds, from the index `start` of the first axis on."""
        for piece in self._pieces[weight] if len(part) else ():
            if piece.expert is not None and not start <= piece.expert < start + len(part):
                continue
            # The file is mapped into memory. It is closed each time, so that what was read does not stay.
            with safe_open(piece.file, "pt") as file:
                if piece.expert is None:
                    part.copy_(file.get_slice(piece.name)[start : start + len(part)])
                else:
                    rows = file.get_tensor(piece.name)
                    part[piece.expert - start, piece.first_row : piece.first_row + len(rows)] = rows


def build_on_meta(name: str, config: Any, dtype: torch.dtype) -> tuple[Any, WeightFiles]:
    """Build the network of a folder or of a model on the hub, and read nothing but its tensors' shapes."""
    folder = Path(
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns="model*.safetensors*")
    )
    with torch.device("meta"):
        blank = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        stored = _list_tensors(folder)
        # Qwen3.5's unused layer for drafting tokens may store its experts unlike the other layers.
        shapes = {key: torch.empty(shape) for key, (_, shape) in stored.items() if not key.startswith("mtp.")}
    if not shapes:
        raise UnknownLayout(MODEL_WEIGHTS)
    if blank.config.tie_word_embeddings and _head_repeats_embedding(stored):
        del shapes[_HEAD]  # On the meta device transformers cannot see that, and would leave the two untied.
    # By loading these, transformers learns how the names in the files differ from its own.
    network = type(blank).from_pretrained(
        None, config=blank.config, state_dict=shapes, dtype=dtype, device_map="meta", use_kernels=False
    )
    with suppress(OSError):
        network.generation_config = transformers.GenerationConfig.from_pretrained(name)
    # Only the rotary embedding has buffers, which it computes from the config.
    network.base_model.rotary_emb = type(network.base_model.rotary_emb)(network.config)
    return network, WeightFiles(folder, network)


def _head_repeats_embedding(stored: _Listing) -> bool:
    """Tell whether the files hold the embedding a second time as the head, as those of Qwen3-0.6B do."""
    names = [name for name in stored if name == _HEAD or name.endswith("embed_tokens.weight")]
    if len(names) != 2:
        return False
    with safe_open(stored[names[0]][0], "pt") as first, safe_open(stored[names[1]][0], "pt") as second:
        return torch.equal(first.get_tensor(names[0]), second.get_tensor(names[1]))


def _list_tensors(folder: Path) -> _Listing:
    """Return the file and the shape of each tensor in a model's folder."""
    if (folder / MODEL_WEIGHTS).is_file():
        names = {MODEL_WEIGHTS}
    elif (folder / MODEL_INDEX).is_file():
        names = set(read_json(folder / MODEL_INDEX)["weight_map"].values())
    else:
        names = set()
    stored: _Listing = {}
    for name in names:
        with safe_open(folder / name, "pt") as file:
            keys = file.keys()
            stored |= {key: (folder / name, tuple(file.get_slice(key).get_shape())) for key in keys}
    return stored

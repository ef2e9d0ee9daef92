"""Make a model's configs readable for programs that expect those of transformers 4.

transformers 5 renamed some keys. llama.cpp's converter pins version 4, and fails on the tokenizer's new
config. Other programs miss the new place of RoPE's base frequency, and silently take a default. The older
spellings that are written here mean the same to version 5.
"""

import json
from pathlib import Path
from typing import Any

from shellcamp.core.files import read_json


def add_older_spellings(folder: Path) -> None:
    """Rewrite the two configs in a model's folder."""
    for name, respell in (("config.json", _respell_model), ("tokenizer_config.json", _respell_tokenizer)):
        config = read_json(folder / name)
        respell(config)
        (folder / name).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _respell_model(config: dict[str, Any]) -> None:
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:  # Otherwise there is one table for each type of layer, which has no older form.
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope


def _respell_tokenizer(config: dict[str, Any]) -> None:
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"

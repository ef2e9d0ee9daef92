"""A model's side of a conversation, which needs none of its weights."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Renderer
from shellcamp.models.rendering.choice import Style, choose_renderer
from shellcamp.recipe import ModelSettings
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.lineage import base_of, layers_of, locate

_STYLE = "rendering.json"


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    renderer: Renderer
    context: int
    style: Style

    def save(self, folder: Path) -> None:
        """Beside a checkpoint's weights, so that it is rendered as it was trained."""
        self.tokenizer.save_pretrained(folder)
        write_document(folder / _STYLE, self.style.model_dump())


def unloadable(name: str, error: Exception) -> InputError:
    reason = str(error).strip().splitlines()[0]
    return InputError(f"model {name!r}: cannot be loaded ({reason}); give a hub name or a folder")


def _style(settings: ModelSettings, name: str) -> Style:
    """What the recipe says, else what the checkpoint stored, or the one that it is an adapter of."""
    folder: str | None = name
    while folder and not Path(folder, _STYLE).is_file():
        folder = base_of(folder)
    if not Path(name).is_dir():
        with suppress(OSError):  # Only a model that was exported and then uploaded has the file.
            folder = str(Path(transformers.utils.cached_file(name, _STYLE)).parent)
    try:
        stored = Style.model_validate(read_document(Path(folder, _STYLE))) if folder else Style()
    except (Corrupt, ValidationError) as error:
        raise InputError(f"{folder}/{_STYLE}: damaged; restore it, or delete it to use defaults") from error
    given = settings.model_dump(include=set(Style.model_fields), exclude_defaults=True)
    return stored.model_copy(update=given)


def load_chat(settings: ModelSettings) -> Chat:
    name = locate(settings.name)
    whole, _ = layers_of(name)
    try:
        config = transformers.AutoConfig.from_pretrained(whole).get_text_config()
        has_tokenizer = Path(name, "tokenizer_config.json").exists()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name if has_tokenizer else whole)
    except (OSError, ValueError) as error:
        raise unloadable(name, error) from error
    ends = getattr(config, "eos_token_id", None)
    with suppress(OSError):
        ends = transformers.GenerationConfig.from_pretrained(whole).eos_token_id
    stop_ids = [ends] if isinstance(ends, int) else ends or []
    longest = getattr(config, "max_position_embeddings", None) or 32768
    if settings.context and settings.context > longest:
        raise InputError(f"model.context = {settings.context}, but {name} takes at most {longest}; lower it")
    renderer, style = choose_renderer(tokenizer, config.model_type, stop_ids, _style(settings, name))
    return Chat(tokenizer, renderer, settings.context or min(longest, 32768), style)

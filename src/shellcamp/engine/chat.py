"""Load what a model needs to hold a conversation, apart from its weights."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Renderer
from shellcamp.core.text import one_line
from shellcamp.models.rendering.choice import Style, choose_renderer
from shellcamp.recipe import ModelSettings
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.lineage import base_of, layers_of, locate

_STYLE_FILE = "rendering.json"
_DEFAULT_CONTEXT = 32768


@dataclass(frozen=True)
class Chat:
    """A model's tokenizer, with the renderer that turns messages into its ids and back."""

    tokenizer: Any
    renderer: Renderer
    context: int
    """The most tokens that a prompt and its reply may have together."""
    style: Style
    """The choices with which the renderer was made, such as the model's family and whether it thinks."""

    def save(self, folder: Path) -> None:
        """Write the tokenizer and the style beside a checkpoint, so that it is rendered as it was trained."""
        self.tokenizer.save_pretrained(folder)
        write_document(folder / _STYLE_FILE, self.style.model_dump())


def load_chat(settings: ModelSettings) -> Chat:
    """Load a model's tokenizer and choose its renderer. An adapter without a tokenizer takes its base's."""
    name = locate(settings.name)
    base, _ = layers_of(name)
    try:
        config = from_pretrained(transformers.AutoConfig, base, settings).get_text_config()
        has_tokenizer = Path(name, "tokenizer_config.json").exists()
        tokenizer = from_pretrained(transformers.AutoTokenizer, name if has_tokenizer else base, settings)
    except (OSError, ValueError) as error:
        raise load_error(name, error) from error
    if _has_its_own_network(config) and not settings.trust_remote_code:
        raise _not_trusted(base)
    stop_ids = _stop_ids(base, config)
    longest = getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT
    if settings.context and settings.context > longest:
        raise InputError(f"model.context = {settings.context}, but {name} takes at most {longest}; lower it")
    renderer, style = choose_renderer(tokenizer, config.model_type, stop_ids, _style(settings, name))
    return Chat(tokenizer, renderer, settings.context or min(longest, _DEFAULT_CONTEXT), style)


def from_pretrained(auto_class: Any, name: str, settings: ModelSettings, **options: Any) -> Any:
    """Load a config, a tokenizer or weights with one of transformers' auto classes.

    The model's own code runs only under `model.trust_remote_code`. transformers is always given the answer,
    since it would otherwise ask on the terminal.
    """
    try:
        return auto_class.from_pretrained(name, trust_remote_code=settings.trust_remote_code, **options)
    except ValueError as error:
        if settings.trust_remote_code or "trust_remote_code" not in str(error):
            raise
        raise _not_trusted(name) from error
    except ImportError as error:
        if not settings.trust_remote_code:
            raise
        raise InputError(
            f"model {name!r}: its code cannot be imported ({one_line(str(error))}); install what it needs"
        ) from error


def _has_its_own_network(config: Any) -> bool:
    """Tell whether a config names a class for its network that transformers does not have.

    If the config also claims a known architecture, transformers would silently run that in its place.
    """
    own_class = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    return isinstance(own_class, str) and own_class.rpartition(".")[2] not in dir(transformers)


def _not_trusted(name: str) -> InputError:
    return InputError(
        f"model {name!r}: needs its own Python code, which would run outside any sandbox; if you trust "
        "it, set model.trust_remote_code = true, or give `export` --trust-remote-code"
    )


def load_error(name: str, error: Exception) -> InputError:
    """Turn a library's failure to load a model into an error of one line for the user."""
    reason = str(error).strip().splitlines()[0]
    return InputError(f"model {name!r}: cannot be loaded ({reason}); give a hub name or a folder")


def _stop_ids(base: str, config: Any) -> list[int]:
    """Return the end-of-sequence ids of the generation config, or of the model's config if it has none."""
    ids = getattr(config, "eos_token_id", None)
    with suppress(OSError):
        ids = transformers.GenerationConfig.from_pretrained(base).eos_token_id
    if isinstance(ids, int):
        return [ids]
    return ids or []


def _style(settings: ModelSettings, name: str) -> Style:
    """Return the style that the checkpoint or a model under it stored, with the recipe's keys on top."""
    folder: str | None = name
    while folder and not Path(folder, _STYLE_FILE).is_file():
        folder = base_of(folder)
    if not Path(name).is_dir():
        with suppress(OSError):  # Only a model that was exported and then uploaded has the file.
            folder = str(Path(transformers.utils.cached_file(name, _STYLE_FILE)).parent)
    try:
        stored = Style.model_validate(read_document(Path(folder, _STYLE_FILE))) if folder else Style()
    except (Corrupt, ValidationError) as error:
        raise InputError(
            f"{folder}/{_STYLE_FILE}: damaged; restore it, or delete it to use defaults"
        ) from error
    given = settings.model_dump(include=set(Style.model_fields), exclude_defaults=True)
    return stored.model_copy(update=given)

"""Find the checkpoint that a run stands for, and the models that it was trained from, also after a move.

Runs and adapters name the model under them by an absolute path. A run also records a digest of that
model's weights. So a model that moved together with the run can be looked for nearby, and recognised.

An adapter is a set of LoRA weights that applies to a base model. A run that starts from an adapter stacks the
old and the new one into a single adapter, whose rank is the sum of theirs.
"""

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import hash_file, read_text
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.folder import WEIGHTS
from shellcamp.store.runs import MANIFEST, read_manifest

ADAPTER_CONFIG = "adapter_config.json"
TRAINING_STAGES = ("sft", "distill", "rl")
"""The stages of a run that train, in their order."""


def read_model_config(name: str, *, download: bool) -> dict[str, Any]:
    """Read a model's config.json from its folder, the cache or the hub. It is empty if that fails."""
    with suppress(ImportError, OSError, ValueError):
        path: object = Path(name, "config.json").expanduser()
        if not Path(name).expanduser().is_dir():
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            path = try_to_load_from_cache(name, "config.json")
            if path is None and download:
                path = hf_hub_download(name, "config.json")
        if isinstance(path, str | Path):
            config = json.loads(Path(path).read_bytes())
            if isinstance(config, dict):
                return config
    return {}


def weights_digest(folder: Path) -> str:
    """Return a digest of the weights in a model's folder."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        status = path.stat()
        digest.update(bytes.fromhex(_hash_once(path, status.st_ino, status.st_size, status.st_ctime_ns)))
    return digest.hexdigest()


@functools.cache
def _hash_once(path: Path, *version: int) -> str:
    """Hash a file. `version` is only a key of the cache, so that a file that has changed is hashed again."""
    return hash_file(path)


def locate(name: str) -> str:
    """Return a model's name in a form that holds from any working directory."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if name and folder.is_dir() else name


def run_of(stage: Path) -> Path | None:
    """Return the run's folder if `stage` is the folder of one of its training stages, and otherwise None."""
    resolved = stage.resolve()
    if resolved.name not in TRAINING_STAGES or (stage / MANIFEST).exists():
        return None
    return resolved.parent if (resolved.parent / MANIFEST).exists() else None


def find_checkpoint(source: Path) -> Path:
    """Return the checkpoint that the folder of a checkpoint, of a stage or of a run stands for."""
    if source.is_dir() and source.resolve().name.startswith("step-") and run_of(source.resolve().parent):
        return source
    if not run_of(source) and read_manifest(source).kind != "run":
        raise InputError(f"{source}: an evaluation trains nothing; give a folder that `run` wrote")
    stages = [source] if run_of(source) else [source / stage for stage in reversed(TRAINING_STAGES)]
    for stage in stages:
        if checkpoint := StageStore(stage).result():
            return checkpoint
    raise InputError(f"{source}: holds no checkpoint yet; start the run again to go on")


def checkpoint_named_by(model: str) -> str:
    """Replace the folder of a run or of a stage by its checkpoint. Any other name stays as it is."""
    folder = Path(model).expanduser()
    is_run_or_stage = model and (os.path.isfile(folder / MANIFEST) or run_of(folder))
    return str(find_checkpoint(folder)) if is_run_or_stage else model


def run_of_checkpoint(model: str) -> Path | None:
    """Return the run that `model` lies in, if it is a checkpoint of the form RUN/STAGE/step-N."""
    folder = Path(model).expanduser().resolve()
    run = folder.parent.parent
    return run if folder.name.startswith("step-") and (run / MANIFEST).exists() else None


def ancestors(model: str) -> list[str]:
    """Return the model that a checkpoint's run started from, then the one that its run did, and so on."""
    found: list[str] = []
    while run := run_of_checkpoint(model):
        model = _starting_model(run)
        if model in found:
            break
        found.append(model)
    return found


def _starting_model(run: Path) -> str:
    """Return where the run's model lies now. If it is found nowhere, return the recorded name."""
    settings = read_manifest(run).settings
    name, digest = str(settings.get("model.name", "")), settings.get(WEIGHTS)
    if not digest:  # The model is named by its name on the hub.
        return name
    places = [place for place in dict.fromkeys(_places(Path(name), run)) if os.path.isdir(place)]
    if places == [Path(name)]:
        return name
    return next((str(place) for place in places if weights_digest(place) == digest), name)


def _places(recorded: Path, run: Path) -> Iterator[Path]:
    """Yield the paths at which a model may lie that `run` recorded as `recorded`.

    Each tail of `recorded` is tried below each folder above the run. `recorded` itself comes last.
    """
    for start in range(1, len(recorded.parts)):
        for folder in run.parents:
            yield folder.joinpath(*recorded.parts[start:])
    yield recorded


def base_of(name: str) -> str | None:
    """Return the model that an adapter applies to, or None if `name` is a whole model."""
    if not (file := Path(name, ADAPTER_CONFIG)).is_file():
        return None
    try:
        config = json.loads(read_text(file))
        base = str(config["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file}: names no base_model_name_or_path; restore the file") from error
    if not os.path.isabs(base):
        return base
    if run := run_of_checkpoint(name):
        start = _starting_model(run)
        if os.path.isdir(start) and run != run_of_checkpoint(start):
            # If this adapter's LoRA rank is not the one that the run trained, the adapters of `start` are
            # stacked into it. Its base is then the whole model under `start`.
            stacked = config.get("r") != read_manifest(run).settings.get("learner.lora_rank")
            return layers_of(start)[0] if stacked else start
    if not os.path.isdir(base):
        raise InputError(f"{file}: its base {base} is gone; restore that, or correct base_model_name_or_path")
    return base


def layers_of(name: str) -> tuple[str, list[Path]]:
    """Return the whole model under `name`, and the adapters that lie on it, the topmost first."""
    adapters: list[Path] = []
    name = locate(name)
    while base := base_of(name):
        if (folder := Path(name)) in adapters:
            raise InputError(
                f"{folder / ADAPTER_CONFIG} names itself as its base; correct base_model_name_or_path"
            )
        adapters.append(folder)
        name = locate(base)
    return name, adapters

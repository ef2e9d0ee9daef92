"""`model`: a checkpoint as plain weights, with its tokenizer and a card."""

import filecmp
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record
from shellcamp.evals.model import require_torch
from shellcamp.export.card import model_card
from shellcamp.export.drafts import draft_for, holds_files, publish
from shellcamp.export.source import TRAINING, run_of
from shellcamp.recipe import ModelSettings
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.runs import read_manifest

_CARD = "README.md"


class ModelExport(Record):
    format: str = "model"
    source: Path
    path: Path
    files: tuple[str, ...]


def export_model(source: Path, out: Path) -> ModelExport:
    """Of a run's result, of a stage's, or of one checkpoint."""
    checkpoint, target = _checkpoint(source), out.resolve()
    run = checkpoint.resolve().parent.parent
    if any(target.is_relative_to(run / stage) for stage in TRAINING):
        raise InputError(f"--out {out}: training keeps its own files there; pick another folder")
    card = model_card(checkpoint.resolve()).encode(errors="replace")
    taken = InputError(f"--out {out}: exists, and differs from this export; give a new or empty folder")
    if target.exists() and not target.is_dir():
        raise taken
    require_torch()
    from shellcamp.engine.loading import write_merged

    with draft_for(target) as draft:
        again = holds_files(target)
        if again and not ((target / _CARD).is_file() and (target / _CARD).read_bytes() == card):
            raise taken
        dtype = read_manifest(run).settings.get("model.dtype", "float32")
        write_merged(ModelSettings(name=str(checkpoint), dtype=dtype), draft)
        (draft / _CARD).write_bytes(card)
        files = sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())
        if not again:
            publish(draft, target)
        elif filecmp.cmpfiles(draft, target, files, shallow=False)[0] != files:
            raise taken
    return ModelExport(source=checkpoint, path=out, files=tuple(files))


def _checkpoint(source: Path) -> Path:
    if source.is_dir() and source.resolve().name.startswith("step-") and run_of(source.resolve().parent):
        return source
    if not run_of(source) and read_manifest(source).kind != "run":
        raise InputError(f"{source}: an evaluation trains nothing; give a folder that `run` wrote")
    stages = [source] if run_of(source) else [source / stage for stage in TRAINING[::-1]]
    if not (found := next(filter(None, (StageStore(stage).result() for stage in stages)), None)):
        raise InputError(f"{source}: holds no checkpoint yet; start the run again to go on")
    return found

"""The format `model`: a checkpoint as plain weights, with its tokenizer, its prompt and a model card."""

import filecmp
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record
from shellcamp.evals.model import require_torch
from shellcamp.export.agent_settings import trained_settings
from shellcamp.export.card import may_be_same_card, model_card, with_usage
from shellcamp.export.drafts import draft_for, holds_files, publish
from shellcamp.export.older_readers import add_older_spellings
from shellcamp.export.usage import describe_usage
from shellcamp.recipe import ModelSettings
from shellcamp.store.lineage import TRAINING_STAGES, find_checkpoint
from shellcamp.store.runs import read_manifest

_CARD = "README.md"


class ModelExport(Record):
    """The folder that an export of weights wrote, and the files in it."""

    format: str = "model"
    source: Path
    """The checkpoint that was exported."""
    path: Path
    files: tuple[str, ...]


def export_model(source: Path, out: Path, trust_remote_code: bool = False) -> ModelExport:
    """Export the last weights of a run or of a stage, or one checkpoint, with any adapter merged in.

    Nothing is overwritten. A folder that holds files is accepted only if it holds this very export.

    `source` is the folder of the run, the stage or the checkpoint, and `out` is the folder to write.
    `trust_remote_code` lets the model's own code run. That the run was allowed to run it does not count.
    """
    checkpoint = find_checkpoint(source)
    target = out.resolve()
    run = checkpoint.resolve().parent.parent
    if any(target.is_relative_to(run / stage) for stage in TRAINING_STAGES):
        raise InputError(f"--out {out}: training keeps its own files there; pick another folder")
    card = model_card(checkpoint.resolve())
    in_the_way = InputError(f"--out {out}: exists, and differs from this export; give a new or empty folder")
    if target.exists() and not target.is_dir():
        raise in_the_way
    require_torch()
    from shellcamp.engine.chat import load_chat
    from shellcamp.engine.loading import write_merged

    with draft_for(target) as draft:
        is_repeat = holds_files(target)
        # Loading the model is slow, so a folder with another model card is refused before that.
        old_card = (target / _CARD).read_bytes() if (target / _CARD).is_file() else b""
        if is_repeat and not may_be_same_card(old_card, card):
            raise in_the_way
        manifest = read_manifest(run)
        trained = trained_settings(manifest)
        settings = ModelSettings(
            name=str(checkpoint),
            dtype=manifest.settings.get("model.dtype", "float32"),
            context=trained.get("model.context"),
            trust_remote_code=trust_remote_code,
        )
        write_merged(settings, draft)
        add_older_spellings(draft)
        usage = describe_usage(trained, load_chat(settings))
        for name, text in (usage.files | {_CARD: with_usage(card, usage.card_section)}).items():
            (draft / name).write_bytes(text.encode(errors="replace"))
        files = sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())
        if is_repeat:
            same_files, _, _ = filecmp.cmpfiles(draft, target, files, shallow=False)
            if same_files != files:
                raise in_the_way
        else:
            publish(draft, target)
    return ModelExport(source=checkpoint, path=out, files=tuple(files))

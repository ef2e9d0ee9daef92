"""The formats of `export`, and the options that each takes."""

import math
from pathlib import Path
from typing import Any

from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, suggest
from shellcamp.export.chat import export_dpo, export_sft
from shellcamp.export.groups import export_groups, post_groups
from shellcamp.export.model import ModelExport, export_model
from shellcamp.export.source import DataExport, Source
from shellcamp.export.trajectories import TrajectoryExport, export_trajectories
from shellcamp.store.runs import MANIFEST

OPTIONS = {
    "sft": ("per_task", "min_reward"),
    "dpo": ("per_task", "min_reward", "margin"),
    "atropos": ("group_size", "keep_flat"),
    "model": (),
    "atif": (),
}
_LEAST = {"per_task": 1, "group_size": 2, "margin": 0}


def export(
    run: str | Path, format: str, out: str | Path, **options: Any
) -> DataExport | ModelExport | TrajectoryExport:
    """An option that is None was not given."""
    name, options = format.strip().lower(), {key: each for key, each in options.items() if each is not None}
    _check(name, options)
    run = Path(run).expanduser()
    run = run.parent if run.name == MANIFEST else run
    if "://" in str(out):
        if name != "atropos":
            raise InputError(f"--out {public_url(str(out))}: only --format atropos is posted; give a path")
        return post_groups(Source(run, sampled=True), str(out), **options)
    if not str(out).strip():
        raise InputError("--out is empty; give a path")
    path = Path(out).expanduser()
    if name == "model":
        return export_model(run, path)
    if name == "atif":
        return export_trajectories(run, path)
    if name == "atropos":
        return export_groups(Source(run, sampled=True), path, **options)
    return (
        export_sft(Source(run), path, **options)
        if name == "sft"
        else export_dpo(Source(run), path, **options)
    )


def _check(format: str, options: dict[str, Any]) -> None:
    if format not in OPTIONS:
        raise InputError(f"--format {format!r} is unknown; {suggest(format, OPTIONS)}")
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if key not in OPTIONS[format]:
            owners = " and ".join(name for name, keys in OPTIONS.items() if key in keys)
            raise InputError(f"{flag} is for --format {owners}, not {format}; leave it out")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{flag} {value}: give a finite number")
        if value < _LEAST.get(key, value):
            raise InputError(f"{flag} {value}: give {_LEAST[key]} or more")

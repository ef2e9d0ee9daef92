"""The entry point of `export`: check the format and its options, and call the format's writer.

`sft` and `dpo` are chat data for supervised and preference training. `atropos` is scored groups of token ids
for the RL framework Atropos. `model` is a checkpoint's weights. `atif` is the Agent Trajectory Interchange
Format of Harbor, a framework for evaluating agents.
"""

import math
from pathlib import Path
from typing import Any

from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, suggest
from shellcamp.export.chat import export_dpo, export_sft
from shellcamp.export.groups import export_groups, post_groups
from shellcamp.export.model import ModelExport, export_model
from shellcamp.export.source import DataExport, RolloutSource
from shellcamp.export.trajectories import TrajectoryExport, export_trajectories
from shellcamp.store.runs import MANIFEST

OPTIONS = {
    "sft": ("per_task", "min_reward"),
    "dpo": ("per_task", "min_reward", "margin"),
    "atropos": ("group_size", "keep_flat"),
    "model": ("trust_remote_code",),
    "atif": (),
}
"""The formats, each with the options that it takes."""
_MINIMUMS = {"per_task": 1, "group_size": 2, "margin": 0}


def export(
    run: str | Path, format: str, out: str | Path, **options: Any
) -> DataExport | ModelExport | TrajectoryExport:
    """Export the folder of a run or an evaluation to `out`, and return an account of what was written.

    `format` is a key of `OPTIONS`, which also lists the `options` that it takes. An option whose value is
    None counts as not given. For `atropos`, `out` may be the URL of a server.
    """
    format = format.strip().lower()
    options = {key: value for key, value in options.items() if value is not None}
    _check_options(format, options)
    run = Path(run).expanduser()
    if run.name == MANIFEST:
        run = run.parent
    if "://" in str(out):
        if format != "atropos":
            raise InputError(f"--out {public_url(str(out))}: only --format atropos is posted; give a path")
        return post_groups(RolloutSource(run, sampled_only=True), str(out), **options)
    if not str(out).strip():
        raise InputError("--out is empty; give a path")
    path = Path(out).expanduser()
    if format == "model":
        return export_model(run, path, **options)
    if format == "atif":
        return export_trajectories(run, path)
    if format == "atropos":
        return export_groups(RolloutSource(run, sampled_only=True), path, **options)
    if format == "sft":
        return export_sft(RolloutSource(run), path, **options)
    return export_dpo(RolloutSource(run), path, **options)


def _check_options(format: str, options: dict[str, Any]) -> None:
    if format not in OPTIONS:
        raise InputError(f"--format {format!r} is unknown; {suggest(format, OPTIONS)}")
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if key not in OPTIONS[format]:
            owners = " and ".join(name for name, keys in OPTIONS.items() if key in keys)
            raise InputError(f"{flag} is for --format {owners}, not {format}; leave it out")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{flag} {value}: give a finite number")
        if key in _MINIMUMS and value < _MINIMUMS[key]:
            raise InputError(f"{flag} {value}: give {_MINIMUMS[key]} or more")

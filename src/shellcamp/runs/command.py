"""`shellcamp run`: load a recipe, and then run it, plan it, or write a SLURM job for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import write_atomic
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.runs.outcome import Outcome
from shellcamp.runs.plan import RunPlan, plan
from shellcamp.runs.recipes import load_for
from shellcamp.runs.run import run
from shellcamp.runs.slurm import slurm_script
from shellcamp.runs.smoke import cut_down


def run_or_plan(
    source: str,
    overrides: Mapping[str, Any],
    out: Path | None = None,
    *,
    smoke: bool = False,
    dry_run: bool = False,
    slurm: Path | None = None,
    progress: Progress = no_progress,
) -> Outcome | RunPlan:
    """Run the recipe that `source` names. With `dry_run` or `slurm`, return its plan and start nothing.

    `source` is a TOML file or the name of a shipped recipe, and `overrides` maps dotted keys to values. `out`
    is the run's folder, by default below runs/. `smoke` cuts the recipe down to two optimizer steps per
    stage. `slurm` is the file that gets a script for sbatch. A dry run checks that script, but does not write
    it.
    """
    name = Path(source).stem
    folder = out or Path("runs", f"{name}-smoke" if smoke else name)
    recipe = load_for("run", source, overrides, resuming=folder)
    if smoke:
        recipe = cut_down(recipe)
    if not (dry_run or slurm):
        return run(recipe, folder, progress=progress)
    planned = plan(recipe, scheduled=bool(slurm))
    if slurm:
        script = slurm_script(recipe, source, overrides, folder, smoke=smoke)
        if not dry_run:
            _write_job(slurm, script)
    return planned


def _write_job(file: Path, script: str) -> None:
    """Write the script, but never over another kind of file, since `--slurm my.toml` is an easy slip."""
    if file.exists() and not (file.is_file() and b"\n#SBATCH " in file.read_bytes()):
        raise InputError(f"--slurm {file}: exists, and is not a script for sbatch; give another name")
    write_atomic(file, script)

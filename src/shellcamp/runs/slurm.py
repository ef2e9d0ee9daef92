"""One sbatch script for a whole run: its GPU nodes, its Ray cluster and `shellcamp run`."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe

_SRUN = "srun --overlap --nodes=1 --ntasks=1 --cpu-bind=none"
_HOSTS = r"""
mapfile -t hosts < <(scontrol show hostnames "${SLURM_JOB_NODELIST_HET_GROUP_0:-$SLURM_JOB_NODELIST}")
list() { local IFS=,; set -- "${@/#/\"}"; echo "[${*/%/\"}]"; }
# A machine may know its own name as a loopback address, which the others cannot reach.
address=$(getent ahostsv4 "${SLURMD_NODENAME:-$HOSTNAME}" | awk '$1 !~ /^127\./ { print $1; exit }') || true
[ -n "$address" ] || address=$(hostname -I | awk '{ print $1 }')
"""
_RAY = r"""
# Without the second, the head still reports that usage stats are off.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n'); export RAY_AUTH_TOKEN
# Give up a silent node after about 20 s.
export RAY_health_check_period_ms=2000 RAY_health_check_timeout_ms=5000 RAY_health_check_failure_threshold=3
ray=("$python" -m ray.scripts.scripts start --block --num-gpus=0 --disable-usage-stats)
# The head takes no rollouts. The file and the variable keep it from probing cloud metadata and public DNS.
home=$(mktemp -d /tmp/ray-XXXXXX); echo '{}' > "$home/ray_bootstrap_config.yaml"
HOME=$home PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 \
  "${ray[@]}" --head --num-cpus=0 --include-dashboard=false --node-ip-address="$address" --port=6379 \
  --temp-dir="$home" & head=$!
# Ray's logs stay if the run fails.
trap 'status=$?; kill $(jobs -p) 2>/dev/null || true; wait; [ $status != 0 ] || rm -rf "$home"' EXIT
for _ in {1..600}; do [ -e "$home/ray_current_cluster" ] && break; kill -0 $head; sleep 0.2; done
# A step for each node, so that one node's end is not the others'. Caches stay off the shared disk.
for host in $(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1"); do
  SHELLCAMP_CACHE=${SHELLCAMP_NODE_CACHE:-/var/tmp/shellcamp-$UID} \
    SRUN --het-group=1 --nodelist="$host" --chdir=/ "${ray[@]}" --address="$address:6379" </dev/null &
done
""".replace("SRUN", _SRUN)


@dataclass(frozen=True)
class _Layout:
    learner: int
    vllm: int
    """Nodes of its own."""
    gpus: int
    """On each node."""


def slurm_script(
    recipe: Recipe, source: str, overrides: Mapping[str, Any], out: Path, *, smoke: bool = False
) -> str:
    """`recipe` is what `source` and `overrides` load as. The job runs in this folder, with this Python."""
    layout = _layout(recipe)
    words = ["--out", str(out), *["--smoke"] * smoke]
    words += [word for key, value in overrides.items() for word in ("--set", f"{key}={_toml(value)}")]
    launcher = [*_SRUN.split(), *["--het-group=0"] * bool(recipe.ray), "--nodelist={host}"]
    apart = layout.learner + layout.vllm > 1
    learner = f'$(list "${{hosts[@]:0:{layout.learner}}}")' if apart else "[]"
    vllm = f'$(list "${{hosts[@]:{layout.learner}}}")' if layout.vllm else "[]"
    placed = [f'"learner.hosts={learner}"', *[f'"vllm.hosts={vllm}"'] * bool(recipe.vllm)]
    placed += ['"cluster.host=${address:-127.0.0.1}"', shlex.quote(f"cluster.launcher={_toml(launcher)}")]
    placed += ['"ray.address=$address:6379"'] * bool(recipe.ray)
    command = [f'"$python" -m shellcamp run {shlex.join(words)}', *(f"--set {each}" for each in placed)]
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {option}" for option in _options(recipe, layout, out)),
            # sbatch reads no option after the first command, so none can come from the user's text.
            "set -euo pipefail",
            f"cd {shlex.quote(os.getcwd())}",
            f"python={shlex.quote(sys.executable)}",
            _HOSTS + _RAY * bool(recipe.ray),
            " \\\n  ".join([*command, f"-- {shlex.quote(source)}\n"]),
        ]
    )


def _layout(recipe: Recipe) -> _Layout:
    most, learner = recipe.cluster.gpus_per_node, recipe.learner
    vllm = recipe.vllm if recipe.vllm and not recipe.vllm.urls else None
    serving = vllm.servers * vllm.tensor_parallel if vllm else 0
    on_gpus = recipe.model.device != "cpu"
    for keys, count in (("learner.ranks", learner.ranks), ("vllm.servers x vllm.tensor_parallel", serving)):
        if on_gpus and count > most:
            raise InputError(
                f"{keys} = {count} is more than cluster.gpus_per_node = {most}; raise that, or use more nodes"
            )
    nodes, gpus = 0, max(learner.ranks, serving)
    if vllm and not vllm.share_gpu:
        if learner.nodes == vllm.nodes == 1 and learner.ranks + serving <= most:
            gpus = learner.ranks + serving
        else:
            nodes = vllm.nodes
    return _Layout(learner.nodes, nodes, gpus * on_gpus)


def _options(recipe: Recipe, layout: _Layout, out: Path) -> list[str]:
    name = re.sub(r"[^\w.-]+", "-", f"shellcamp-{out.name}", flags=re.A)[:60]
    whole = ["--ntasks-per-node=1", "--exclusive", "--mem=0"]
    options = [f"--job-name={name}", "--requeue", "--open-mode=append"]
    options += [f"--nodes={layout.learner + layout.vllm}", *whole]
    options += [f"--gpus-per-node={layout.gpus}"] * bool(layout.gpus)
    if recipe.ray:
        options += ["hetjob", f"--nodes={recipe.ray.nodes}", *whole, "--no-kill"]
    return options


def _toml(value: object) -> str:
    """On one line, as `--set` reads it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")

"""Write one sbatch script for a whole run: its GPU nodes, its Ray cluster and `shellcamp run`.

The hosts are known only once the job starts, so the script finds them and passes them on with `--set`. With
`[ray]` the job is heterogeneous: its first group has the GPU nodes, and its second the nodes for sandboxes.
"""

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
from shellcamp.recipe.loading import teacher_servers

_SRUN = "srun --overlap --nodes=1 --ntasks=1 --cpu-bind=none"
_HOSTS = r"""
mapfile -t hosts < <(scontrol show hostnames "${SLURM_JOB_NODELIST_HET_GROUP_0:-$SLURM_JOB_NODELIST}")
list() { local IFS=,; set -- "${@/#/\"}"; echo "[${*/%/\"}]"; }
resolve() { getent ahostsv4 "$1" | awk '$1 !~ /^127\./ { print $1; exit }' || true; }
address=$(resolve "${SLURMD_NODENAME:-$HOSTNAME}")
# A machine may know its own name as a loopback address. Then take the one that leads to another node.
if [ -z "$address" ]; then
  last=$(scontrol show hostnames "${SLURM_JOB_NODELIST_HET_GROUP_1:-${hosts[-1]}}" | tail -n 1)
  address=$(ip -4 route get "$(resolve "$last")" 2>/dev/null | sed -n 's/.* src \([0-9.]*\).*/\1/p') || true
fi
[ -n "$address" ] || address=$(hostname -I | tr ' ' '\n' | grep -m 1 -F .) || true
"""
"""Bash that sets `hosts` and this machine's `address`, and defines `list`, which prints a TOML list."""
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
"""Bash that starts Ray's head on this machine, and a Ray node on each host of the second group."""


@dataclass(frozen=True)
class _GpuAllocation:
    """The GPU nodes that a job asks for."""

    learner_nodes: int
    vllm_nodes: int
    """The nodes that only run vLLM. There are none if the servers run on the learner's."""
    gpus_per_node: int


def slurm_script(
    recipe: Recipe, source: str, overrides: Mapping[str, Any], out: Path, *, smoke: bool = False
) -> str:
    """Return the script of a job that runs in the current folder, with this Python.

    `recipe` must be what `source` and `overrides` load as, since the job loads them again.

    `out` and `smoke` become the options `--out` and `--smoke` of the job's `shellcamp run`.
    """
    allocation = _allocate(recipe)
    words = ["--out", str(out)]
    if smoke:
        words.append("--smoke")
    for key, value in overrides.items():
        words += ["--set", f"{key}={_toml(value)}"]
    command = [f'"$python" -m shellcamp run {shlex.join(words)}']
    command += [f"--set {setting}" for setting in _host_settings(recipe, allocation)]
    command.append(f"-- {shlex.quote(source)}\n")
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {option}" for option in _sbatch_options(recipe, allocation, out)),
            # sbatch reads no option after the first command, so none can come from the user's text.
            "set -euo pipefail",
            f"cd {shlex.quote(os.getcwd())}",
            f"python={shlex.quote(sys.executable)}",
            _HOSTS + _RAY if recipe.ray else _HOSTS,
            " \\\n  ".join(command),
        ]
    )


def _host_settings(recipe: Recipe, allocation: _GpuAllocation) -> list[str]:
    """Return the overrides that put the run on the job's hosts, as shell words.

    They use the variables of `_HOSTS`, which bash expands once the job has started.
    """
    learner_hosts = vllm_hosts = "[]"
    if allocation.learner_nodes + allocation.vllm_nodes > 1:
        learner_hosts = f'$(list "${{hosts[@]:0:{allocation.learner_nodes}}}")'
    if allocation.vllm_nodes:
        vllm_hosts = f'$(list "${{hosts[@]:{allocation.learner_nodes}}}")'
    launcher = _SRUN.split()
    if recipe.ray:
        launcher.append("--het-group=0")
    launcher.append("--nodelist={host}")

    settings = [f'"learner.hosts={learner_hosts}"']
    if recipe.vllm:
        settings.append(f'"vllm.hosts={vllm_hosts}"')
    settings += ['"cluster.host=${address:-127.0.0.1}"', shlex.quote(f"cluster.launcher={_toml(launcher)}")]
    if recipe.ray:
        settings.append('"ray.address=$address:6379"')
    return settings


def _allocate(recipe: Recipe) -> _GpuAllocation:
    """Lay the learner and the vLLM servers out on nodes. They share one node if both fit on it.

    A teacher's servers run on the learner's first node, unless they have hosts of their own.
    """
    most = recipe.cluster.gpus_per_node
    learner = recipe.learner
    vllm = recipe.vllm if recipe.vllm and not recipe.vllm.urls else None
    serving = vllm.servers * vllm.tensor_parallel if vllm else 0
    on_gpus = recipe.model.device != "cpu"
    own = teacher_servers(recipe)
    teaching = own.servers * own.nodes * own.tensor_parallel if own and not (own.urls or own.hosts) else 0
    on_first_node = "learner.ranks + the GPUs of [teacher.vllm]" if teaching else "learner.ranks"
    needs = {on_first_node: learner.ranks + teaching, "vllm.servers x vllm.tensor_parallel": serving}
    for keys, count in needs.items():
        if on_gpus and count > most:
            raise InputError(
                f"{keys} = {count} is more than cluster.gpus_per_node = {most}; raise that, or use more nodes"
            )
    vllm_nodes = 0
    gpus = max(learner.ranks, serving) + teaching
    if vllm and not vllm.share_gpu:
        if learner.nodes == vllm.nodes == 1 and learner.ranks + serving + teaching <= most:
            gpus = learner.ranks + serving + teaching
        else:
            gpus = max(learner.ranks + teaching, serving)
            vllm_nodes = vllm.nodes
    return _GpuAllocation(learner.nodes, vllm_nodes, gpus if on_gpus else 0)


def _sbatch_options(recipe: Recipe, allocation: _GpuAllocation, out: Path) -> list[str]:
    name = re.sub(r"[^\w.-]+", "-", f"shellcamp-{out.name}", flags=re.A)[:60]
    whole_nodes = ["--ntasks-per-node=1", "--exclusive", "--mem=0"]
    options = [f"--job-name={name}", "--requeue", "--open-mode=append"]
    options += [f"--nodes={allocation.learner_nodes + allocation.vllm_nodes}", *whole_nodes]
    if allocation.gpus_per_node:
        options.append(f"--gpus-per-node={allocation.gpus_per_node}")
    if recipe.ray:
        options += ["hetjob", f"--nodes={recipe.ray.nodes}", *whole_nodes, "--no-kill"]
    return options


def _toml(value: object) -> str:
    """Write a value as TOML on one line, as `--set` reads it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    # JSON's strings are TOML's too, except that TOML wants the character DEL escaped.
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")

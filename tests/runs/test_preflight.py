"""What is checked before the first image is built: by `run`, by the dry runs and by `doctor`."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.campaign.dry_run import plan_campaign
from shellcamp.campaign.settings import load_campaign
from shellcamp.runs import doctor, preflight
from shellcamp.runs.checks import learning_rate_warnings
from shellcamp.runs.plan import plan
from shellcamp.runs.run import run
from shellcamp.sandbox.backend import Backend, native_obstacle
from shellcamp.sandbox.native import gpus
from shellcamp.vllm import installs
from tests.support.evaluation import HOST, dotted
from tests.support.files import write_files
from tests.support.installs import make_python, make_vllm, write_program
from tests.support.processes import cli
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy

OURS, THEIRS = "2.29.7", "2.30.7"
FLA = {"fla/modules/causal_conv1d.py": "", "fla/ops/gated_delta_rule.py": ""}
ONE_NODE = {"learner.ranks": 4, "vllm.servers": 4}


@pytest.fixture(autouse=True)
def offline_hub(monkeypatch):
    """Keep a check that may ask the hub for a model's type from doing so."""
    find_shape = preflight.find_shape
    monkeypatch.setattr(preflight, "find_shape", lambda name, download: find_shape(name))


@pytest.fixture
def learner(monkeypatch):
    """Give this machine eight GPUs, and give a function that sets what the learner's Python has."""
    native_obstacle()  # It remembers its answer, for which it needs the real Python.
    monkeypatch.setattr(gpus, "cards", lambda: [gpus.GpuCard("H100", "/dev/null")] * 8)

    def install(name, fla="0.6.2", modules=FLA, triton="3.7.1"):
        packages = {"nvidia-nccl-cu13": OURS, "triton": triton} | ({"fla-core": fla} if fla else {})
        monkeypatch.setattr(sys, "executable", make_python(name, packages, modules))

    install("learner")
    return install


def recipe_with(program, **settings):
    return load_recipe("tmax-2b-node", ONE_NODE | {"vllm.command": [program]} | dotted(settings))


def shortfalls(program, other_hosts=True, **settings):
    """Return each shortfall's text, and whether it stops a run."""
    found = preflight.machine_shortfalls(recipe_with(program, **settings), other_hosts=other_hosts)
    return [(str(shortfall), shortfall.stops_run) for shortfall in found]


def test_auto_sends_files_unless_the_versions_of_nccl_are_seen_to_be_equal(learner, monkeypatch):
    import torch

    from shellcamp.vllm.policy import _uses_nccl

    def uses_nccl(program, **settings):
        recipe = recipe_with(program, **settings)
        return _uses_nccl(recipe, recipe.vllm)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    same, other = make_vllm("same", OURS), make_vllm("other", THEIRS)
    wrapper = write_program("wrapper", "#!/bin/sh\ntouch started\n")
    assert [uses_nccl(program) for program in (same, other, wrapper)] == [True, False, False]
    assert uses_nccl(wrapper, vllm__transfer="nccl") and not uses_nccl(same, vllm__transfer="files")
    assert shortfalls(same) == shortfalls(wrapper, vllm__transfer="nccl") == []
    ((text, stops),) = shortfalls(other)
    assert f"NCCL {OURS}, and vLLM here has {THEIRS}, so weights will go as files" in text and not stops
    ((text, stops),) = shortfalls(other, vllm__transfer="nccl")
    assert OURS in text and THEIRS in text and stops
    assert "cannot be seen" in shortfalls(wrapper)[0][0] and not Path("started").exists()


def test_vllms_python_is_found_however_it_is_started(monkeypatch):
    program = make_vllm("my env", OURS)
    python = program.removesuffix("vllm") + "python"
    long_path = write_program("long", f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n")
    by_env = write_program("by-env", "#!/usr/bin/env python3\n")
    monkeypatch.setenv("PATH", f"{Path(program).parent}:{os.environ['PATH']}")
    here = installs.Machine()
    for command in ([program], ["vllm"], [long_path], [by_env], [python, "-m", "vllm.entrypoints.cli.main"]):
        assert here.vllm_install(command) == installs.Install(vllm="0.36.0", nccl=OURS), command
    assert here.vllm_install(["/bin/true"]) == installs.Install()
    assert (
        here.vllm_install(["./nowhere"]) is here.vllm_install([make_python("bare", {}), "-m", "vllm"]) is None
    )


@pytest.mark.parametrize(
    ("install", "message"),
    [
        ({"fla": ""}, "is not installed"),
        ({"fla": "0.5.9"}, "0.6.2 or later"),
        ({"triton": "3.6.0"}, "3.7.1 or later"),
        (
            {"modules": FLA | {"fla/ops/__init__.py": "raise RuntimeError('no driver')"}},
            "RuntimeError: no driver",
        ),
    ],
)
def test_a_long_run_of_qwen35_on_gpus_needs_fla(learner, install, message):
    learner("lacking", **install)
    program = make_vllm("vllm", OURS)
    ((text, stops),) = shortfalls(program)
    assert message in text and "shellcamp[train,gpu]" in text and stops


def test_other_runs_do_without_fla(learner):
    learner("lacking", fla="")
    program = make_vllm("vllm", OURS)
    assert [stops for _, stops in shortfalls(program, model__context=4096)] == [False]
    assert shortfalls(program, model__device="cpu") == []
    assert shortfalls(program, other_hosts=False, model__name="Qwen/Qwen3-0.6B", model__context=8192) == []


def test_each_host_is_asked_through_the_launcher_and_none_by_a_dry_run(learner):
    make_vllm("good", OURS), make_vllm("newer", THEIRS), make_vllm("small", OURS)
    for host, count in {"good": 4, "newer": 4, "small": 2, "bare": 4}.items():
        write_program(f"{host}/bin/nvidia-smi", "#!/bin/sh\n" + "echo 'GPU 0: H100'\n" * count)
    script = (
        'echo "$1" >> asked; echo Welcome; [ -d "$1" ] || exit 255; PATH=$PWD/$1/bin:/usr/bin:/bin exec "$2"'
    )
    launcher = [write_program("launcher", f"#!/bin/sh\n{script}\n"), "{host}"]

    def on(*hosts, other_hosts=True):
        layout = {"vllm__hosts": hosts, "vllm__nodes": len(hosts), "cluster__host": "192.0.2.1"}
        return shortfalls("vllm", other_hosts, cluster__launcher=launcher, **layout)

    assert on("good", "bare", other_hosts=False) == [] and not Path("asked").exists()
    assert on("good") == []
    ((text, stops),) = shortfalls("vllm", vllm__hosts=["good"], cluster__launcher=launcher)
    assert "NCCL on loopback, which the vLLM server on good cannot reach" in text and stops
    assert f"vLLM on newer has {THEIRS}" in on("good", "newer")[0][0]
    (few, stops), (missing, _), (gone, _) = on("small", "bare", "gone")
    assert "needs 4 NVIDIA GPUs on small, and nvidia-smi shows 2" in few and stops
    assert "'vllm' was not found on bare" in missing and "on gone ended with status 255" in gone


def test_a_server_given_by_url_must_answer():
    with socket.socket() as closed:  # Ours, and bound without listening.
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        recipe = load_recipe(None, {"model.name": "m", "model.device": "cpu", "vllm.urls": [url]})
        assert preflight.machine_shortfalls(recipe, other_hosts=False) == []
        with pytest.raises(InputError, match=r"cannot connect.*correct vllm\.urls"):
            preflight.require_machines(recipe)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vllm.command": ["no-such-vllm"]}, "'no-such-vllm' was not found here"),
        ({"sft.data": "empty.jsonl"}, "sft.data"),
        ({"model.name": "./no-tokenizer"}, "no-tokenizer"),
        ({"model.context": 10**6}, "takes at most"),
    ],
)
def test_a_run_is_refused_before_any_image_is_built(tiny, monkeypatch, settings, message):
    prepared = []
    monkeypatch.setattr(Backend, "prepare", lambda backend, container: prepared.append(container))
    write_task("held/a")
    write_files(".", {"empty.jsonl": "", "no-tokenizer/config.json": "{}"})
    base = {"model.name": str(tiny()), "model.device": "cpu", "tasks.held_out": "held"}
    with pytest.raises(InputError, match=message):
        run(load_recipe(None, HOST | base | settings), "out")
    assert prepared == []


def test_doctor_compares_the_two_installs(learner):
    def details(program):
        return {check.name: (check.ok, check.detail) for check in doctor._vllm_and_nccl(program)}

    assert doctor._fla().ok
    assert details(make_vllm("same", OURS))["NCCL"] == (True, f"version {OURS}, for the learner and for vLLM")
    old = details(make_vllm("old", THEIRS, version="0.9.2"))
    assert old["vLLM"] == (False, "version 0.9.2; install 0.32 or later") and THEIRS in old["NCCL"][1]
    assert "--vllm" in details("no-such-vllm")["vLLM"][1]


def test_a_dry_run_warns_of_more_gpus_than_a_node_has(learner):
    program = make_vllm("vllm", OURS)
    assert (
        plan(recipe_with(program, cluster__gpus_per_node=4)).warnings == []
    )  # This machine is seen to have 8.
    crowded = plan(recipe_with(program, vllm__servers=5))
    assert "9 GPUs would be used here" in crowded.warnings[0] and "nvidia-smi shows 8" in crowded.missing[0]
    (remote,) = plan(
        recipe_with(program, vllm__servers=9, vllm__hosts=["a"], cluster__host="192.0.2.1")
    ).warnings
    assert "9 GPUs would be used on a, more than cluster.gpus_per_node = 8" in remote
    assert plan(recipe_with(program, vllm__servers=8, vllm__share_gpu=True, rl__lag=0)).warnings == []


def test_an_adapters_learning_rate_on_whole_weights_is_warned_of():
    def warned(**settings):
        recipe = load_recipe(None, {"sft": {}, "rl": {}} | dotted(settings))
        return [warning.partition(" ")[0] for warning in learning_rate_warnings(recipe)]

    assert warned() == []
    assert warned(learner__lora_rank=0) == ["sft.learning_rate", "rl.learning_rate"]
    assert warned(learner__lora_rank=0, sft__learning_rate=2e-5) == ["rl.learning_rate"]


def test_a_dry_run_reads_the_data_and_prints_the_plan_first():
    chat = {"messages": [{"role": "user", "content": "List it."}, {"role": "assistant", "content": "ls"}]}
    write_files(".", {"chats.jsonl": f"{json.dumps(chat)}\n{{broken\n", "broken.jsonl": "{broken\n"})
    with pytest.raises(InputError, match=r"sft\.data"):
        plan(load_recipe("tmax-2b-node", {"sft.data": "broken.jsonl"}))
    done = cli(
        "run", "tmax-2b-node", "--dry-run", "--set", "sft.data=chats.jsonl", "--set", "vllm.command=['no']"
    )
    assert done.returncode == 0 and done.stdout.startswith("Stages: base, sft, rl\n")
    assert "1 usable conversations, of 2 read" in done.stdout and "36% of its peak" in done.stdout
    keys = [line.split()[0] for line in done.stdout.partition("differ from the defaults")[2].splitlines()]
    assert {"sft.data", "rl.lag"} <= set(keys) and not {"rl.loss", "sandbox.pull", "teacher"} & set(keys)
    assert "warning: sft.learning_rate" in done.stderr and "'no' was not found" in done.stderr
    assert "warning" not in done.stdout


def test_the_hours_follow_from_the_assumptions():
    def hours(**settings):
        layout = ONE_NODE | {"rollout.concurrency": 128}
        return plan(load_recipe("tmax-2b-node", layout | dotted(settings)), scheduled=True).hours

    episode = 16896 * 0.01 + 32 * 5
    learning = 256 * 33792 * (6 * 1.881e9 + 6 * 6 * 2048 * 33792) / (4 * 0.36 * 989e12)
    assert hours().parts["rl"] == pytest.approx(500 * 512 / 128 * episode / 3600)
    assert hours(rl__lag=0).parts["rl"] - hours().parts["rl"] == pytest.approx(
        500 * learning / 3600, rel=0.01
    )
    assert hours(rl__flat_groups="keep").parts["rl"] == pytest.approx(hours().parts["rl"] / 2)
    assert hours(model__device="cpu") is None


def test_a_campaigns_dry_run_plans_each_stage_and_leaves_nothing():
    done = cli("loop", "terminal-bench-2b", "--dry-run", "--json", "--set", "set.vllm.command=['no']")
    found = json.loads(done.stdout)
    assert done.returncode == 0 and not Path("runs").exists() and done.stderr.count("'no' was not found") == 1
    assert found["hours"] == [20 * found["stages"][stage]["hours"]["total"] for stage in ("distill", "rl")]
    assert found["gates"]["held_out"] == "openthoughts-tblite@2.0"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gates.held_out.tasks": "nowhere"}, "no such folder"),
        ({"goal.benchmark": "terminal-bnch@2.0"}, "did you mean"),
        ({"goal.model_size": "1B"}, "goal.model_size"),
        ({"set.model.cache_tokens": 5}, "has no effect"),
    ],
)
def test_a_campaigns_dry_run_finds_mistakes(overrides, message):
    with pytest.raises(InputError, match=message):
        plan_campaign(load_campaign("terminal-bench-2b", overrides), "out")

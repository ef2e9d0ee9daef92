"""The sbatch script, run with stand-ins for SLURM's programs and for the Python that it starts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.core.children import Child
from shellcamp.recipe.loading import parse_override
from shellcamp.runs.slurm import slurm_script
from tests.support.processes import wait_until

RECORD = f"""#!{sys.executable} -IS
import json, os, sys, time
with open(os.environ["CALLS"], "a") as file:
    file.write(json.dumps({{"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}}) + "\\n")
if "--head" in sys.argv:
    open(os.environ["HOME"] + "/ray_current_cluster", "w").close()
    time.sleep(600)
while "run" in sys.argv and open(file.name).read().count("--address=") < int(os.environ.get("WORKERS", 0)):
    time.sleep(0.01)
"""
STAND_INS = {
    "python": RECORD,
    "scontrol": '#!/bin/bash\ntr , "\\n" <<< "$3"',
    "getent": "#!/bin/bash\necho '127.0.1.1 STREAM g1'; echo '192.0.2.1 STREAM g1'",
    "srun": '#!/bin/bash\nwhile [[ $1 = --* ]]; do export STEP="$STEP $1"; shift; done; exec "$@"',
}
ODD = "a'b\" $(touch hit) `touch hit` \\ \x7f é😀\n#SBATCH --nodes=99\ntouch hit"


@pytest.fixture
def submit(tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setattr(sys, "executable", str(programs / "python"))

    def submit(overrides, source="recipe.toml", out="out", **nodes):
        """The script's options, the recipe as `shellcamp run` would load it, and Python's calls."""
        Path(source).touch()
        script = slurm_script(load_recipe(source, overrides), source, overrides, Path(out))
        header = script[: script.index("\nset -e")].splitlines()[1:]
        nodes = nodes or {"SLURM_JOB_NODELIST": "g1,g2,g3,g4"}
        (tmp_path / "job").write_text(script)
        subprocess.run(["bash", tmp_path / "job"], env=os.environ | nodes, cwd="/", check=True, timeout=120)
        calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
        (run,) = (each for each in calls if each["argv"][:3] == ["-m", "shellcamp", "run"])
        words = run["argv"][3:]
        assert (words[:2], words[-2:], run["cwd"]) == (["--out", out], ["--", source], os.getcwd())
        assert set(words[2:-2:2]) == {"--set"}
        recipe = load_recipe(source, dict(map(parse_override, words[3:-2:2])))
        return [line.removeprefix("#SBATCH ") for line in header], recipe, calls

    return submit


@pytest.mark.parametrize(
    ("overrides", "nodes", "gpus"),
    [
        ({}, 1, 1),
        ({"model.device": "cpu"}, 1, None),
        ({"learner.ranks": 4, "vllm.servers": 2, "vllm.tensor_parallel": 2}, 1, 8),
        ({"vllm.share_gpu": True}, 1, 1),
        ({"learner.ranks": 8, "vllm.urls": ["http://127.0.0.1:1"]}, 1, 8),
        ({"learner.ranks": 4, "vllm.servers": 2, "cluster.gpus_per_node": 4}, 2, 4),
    ],
)
def test_it_asks_for_what_the_recipe_needs(submit, overrides, nodes, gpus):
    options, recipe, _ = submit(overrides, SLURM_JOB_NODELIST=",".join(["g1", "g2"][:nodes]))
    assert {f"--nodes={nodes}", "--requeue"} <= set(options) and "hetjob" not in options
    assert [each for each in options if "gpus" in each] == [f"--gpus-per-node={gpus}"] * bool(gpus)
    hosts = (recipe.learner.hosts, recipe.vllm.hosts if recipe.vllm else ())
    assert hosts == ((("g1",), ("g2",)) if nodes == 2 else ((), ())) and recipe.ray is None


@pytest.mark.heavy
def test_a_whole_job_starts_ray_and_places_every_part(submit):
    overrides = {"learner.nodes": 2, "learner.ranks": 8, "vllm.nodes": 2, "vllm.servers": 8, "ray.nodes": 3}
    groups = {"SLURM_JOB_NODELIST_HET_GROUP_0": "g1,g2,g3,g4", "SLURM_JOB_NODELIST_HET_GROUP_1": "c1,c2,c3"}
    options, recipe, calls = submit(overrides, **groups, WORKERS="3")
    gpu, cpu = options[: options.index("hetjob")], options[options.index("hetjob") :]
    assert {"--nodes=4", "--gpus-per-node=8"} <= set(gpu) and {"--nodes=3", "--no-kill"} <= set(cpu)
    assert (recipe.learner.hosts, recipe.vllm.hosts) == (("g1", "g2"), ("g3", "g4"))
    assert (recipe.cluster.host, recipe.ray.address) == ("192.0.2.1", "192.0.2.1:6379")
    assert {"--head", "--num-cpus=0", "--node-ip-address=192.0.2.1"} <= set(calls[0]["argv"])
    steps = [each["env"]["STEP"].split() for each in calls if "--address=192.0.2.1:6379" in each["argv"]]
    assert sorted(step[-2] for step in steps) == ["--nodelist=c1", "--nodelist=c2", "--nodelist=c3"]
    ((token, mode),) = {(each["env"]["RAY_AUTH_TOKEN"], each["env"]["RAY_AUTH_MODE"]) for each in calls}
    assert (len(token), mode) == (64, "token") and token not in Path("job").read_text()
    child = Child(["sh", "-c", "echo $STEP"], Path("log"), host="g3", launcher=recipe.cluster.launcher)
    wait_until(lambda: child.status is not None)
    child.close()
    assert child.tail().endswith("--het-group=0 --nodelist=g3")


@pytest.mark.parametrize(("nodes", "address"), [("g1,g2", "192.0.2.1"), ("g1", "172.17.0.1")])
def test_a_driver_whose_name_is_loopback_takes_the_address_that_leads_to_a_node(submit, nodes, address):
    answers = {
        "getent": "[ $2 = g2 ] && echo 192.0.2.2 STREAM || echo 127.0.1.1 STREAM",
        "ip": '[ "$4" = 192.0.2.2 ] && echo 192.0.2.2 dev eth1 src 192.0.2.1 uid 0',
        "hostname": "echo fd00::1 172.17.0.1 192.0.2.1",
    }
    for name, script in answers.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{script}")
        Path("bin", name).chmod(0o755)
    _, recipe, _ = submit({"learner.nodes": len(nodes.split(","))}, SLURM_JOB_NODELIST=nodes)
    assert recipe.cluster.host == address


def test_the_users_text_stays_text(submit, monkeypatch):
    Path(ODD).mkdir()
    monkeypatch.chdir(ODD)
    overrides = {
        "agent.system": ODD,
        "sandbox.images": {ODD: ODD},
        "sandbox.allow_env": [ODD],
        "agent.submit": "1",
    }
    options, recipe, _ = submit(overrides, source=f"-{ODD}", out=ODD)
    assert (recipe.agent, recipe.sandbox) == ((given := load_recipe(None, overrides)).agent, given.sandbox)
    assert "--nodes=99" not in options and all(each.startswith("--") and " " not in each for each in options)
    assert not Path("hit").exists()


def test_more_gpus_than_a_node_has_are_refused():
    with pytest.raises(InputError, match=r"learner.ranks = 9 is more than cluster.gpus_per_node = 8"):
        slurm_script(load_recipe(None, {"learner.ranks": 9}), "quickstart", {}, Path("out"))

"""No test runs the benchmarks and scripts whole, so a move in the package could break them unseen."""

import ast
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.evaluation import evaluate
from tests.support.files import ROOT
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy


def test_their_imports_from_the_package_exist():
    files = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("scripts/*.py")]
    nodes = [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]
    ours = [(f, n) for f, n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("shellcamp")]
    assert len(ours) > 50
    for file, node in ours:
        exec(compile(ast.Module([node], []), str(file), "exec"), {})


def test_the_figures_of_several_seeds_are_read_from_a_runs_folder():
    write_task(Path("task"))
    for stage, agent in (("base", "nop"), ("sft", "nop"), ("rl", "oracle")):
        evaluate("task", agent, out=f"run/eval/{stage}")
    figures = runpy.run_path(str(ROOT / "benchmarks/seeds.py"))["figures"]
    found = figures([Path("run")], "eval", lambda _: True)
    assert [found[key] for key in ("tasks", "base", "sft", "rl", "rl_gain", "errors")] == [1, 0, 0, 1, 1, 0]


def test_the_benchmark_of_all_commands_times_a_case_on_two_sizes():
    argv = [sys.executable, ROOT / "benchmarks/commands.py", "tasks list, questions: api", "--scale=0.001"]
    figures = json.loads(subprocess.run([*argv, "--json"], stdout=subprocess.PIPE, check=True).stdout)
    assert [(case["interface"], case["sizes"]) for case in figures["cases"]] == [("api", [2, 20])]
    assert figures["ratio"] == figures["peer"] / figures["ours"]


@pytest.mark.slow
def test_the_small_form_of_the_gpu_benchmark_takes_the_same_step_on_both_sides():
    argv = [sys.executable, ROOT / "benchmarks/gpu_step.py", "--tiny", "--json"]
    results = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)["results"]
    assert [result["mode"] for result in results] == ["full", "lora"]
    for result in results:
        ours, peer = (result[side]["first_loss"] for side in ("ours_details", "peer_details"))
        assert ours == pytest.approx(peer, rel=1e-3)

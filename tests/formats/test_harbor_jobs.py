"""Harbor's jobs are reported and compared like our own evaluations."""

import json
import shutil
from pathlib import Path

import pytest

from shellcamp import InputError, compare, report
from tests.support.evaluation import evaluate
from tests.support.harbor_jobs import graded, raised, write_job
from tests.support.peers import run_harbor
from tests.support.processes import cli
from tests.support.tasks import write_task


@pytest.mark.parametrize(
    ("fields", "reward", "stop", "kind"),
    [
        (graded(0), 0, "finished", None),
        (graded(accuracy=0.5), 0.5, "finished", None),
        (graded(style=0, reward=1), 1, "finished", None),
        ({"verifier_result": {"reward": 1}}, 1, "finished", None),
        (graded(1) | raised("AgentTimeoutError"), 1, "timeout", None),
        (graded(0) | raised("NonZeroAgentExitCodeError"), 0, "NonZeroAgentExitCodeError", None),
        (graded(1) | {"step_results": [{}, raised("AgentTimeoutError")]}, 1, "timeout", None),
        ({"verifier_result": None, "exception_info": None}, None, "error", "not graded"),
        (raised("AgentTimeoutError"), None, "timeout", "AgentTimeoutError"),
        (raised("VerifierTimeoutError"), None, "error", "VerifierTimeoutError"),
        (graded(0) | raised("ApiError") | {"reward_valid": False}, None, "error", "ApiError"),
        (graded(speed=1, style=0), None, "error", "several rewards"),
        (graded(float("nan")), None, "error", "damaged result"),
        (graded("high"), None, "error", "damaged result"),
    ],
)
def test_a_trial_is_scored_or_an_error(fields, reward, stop, kind):
    write_job("job", {"t": [fields]})
    (row,) = report("job").rollouts
    assert (row.task, row.reward, row.stop, row.error_kind) == ("t", reward, stop, kind)
    assert (row.error is None) == (reward is not None)


@pytest.mark.heavy
def test_a_jobs_headline_counts_errors_as_zero():
    write_job("job", {"a": [1, raised("CancelledError")], "b": [1, 0]}, planned=6)
    result = report("job")
    assert (result.benchmark, result.headline, result.mean, result.unfinished) == ("chores@1", 0.5, 0.75, 2)
    assert (result.error_kinds, result.label) == ({"CancelledError": 1}, "proxy")
    output = cli("report", "job").stdout
    assert output.startswith("chores@1: 0.500") and "0.750 without errors" in output
    assert "No verdict, CancelledError: 1" in output


@pytest.mark.heavy
def test_lost_results_are_named_and_counted_under_their_task():
    long = "x" * 32
    trials = write_job("job", {"org/a": [1] * 6, f"{long}-one": [1, 1], f"{long}-two": [1, 1]})
    for index, text in ((0, '{"task_name": "or'), (1, "[]"), (7, ""), (9, "[" * 100_000)):
        (trials[index] / "result.json").write_text(text)
    (trials[2] / "result.json").unlink()
    shutil.rmtree(trials[3])
    shutil.rmtree(trials[4])
    trials[4].mkdir()
    result = report("job")
    assert (result.tasks, result.attempts, result.passed, result.mean) == (3, 10, 3, 1)
    assert result.error_kinds == {"damaged result": 4, "missing result": 3}
    output = cli("report", "job").stdout
    assert all(f"{trials[index]}/result.json" in output for index in (0, 1, 2, 3, 4, 7, 9))


@pytest.mark.heavy
def test_trials_that_only_the_jobs_result_holds():
    Path("job").mkdir()
    trials = [{"task_name": "t", "trial_name": f"t__{n}"} | graded(n) for n in (0, 1)]
    Path("job/result.json").write_text(json.dumps({"n_total_trials": 2, "trial_results": trials}))
    assert (report("job").attempts, report("job").mean) == (2, 0.5)
    Path("job/result.json").write_text(json.dumps({"n_total_trials": 2}))
    assert (report("job").unfinished, report("job").mean, cli("report", "job").returncode) == (2, None, 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_may_be_saved_in_other_ways(encoding):
    (trial,) = write_job("job", {"T": [graded(1) | raised("AgentTimeoutError")]})
    clean, file = report("job"), trial / "result.json"
    file.write_bytes(f"\n{file.read_text().upper()}\n".replace("\n", "\r\n\r\n").encode(encoding))
    assert report("job") == clean


@pytest.mark.heavy
def test_every_level_of_a_tree_of_jobs():
    first, _ = write_job("all/small/set", {"a": [1], "b": [0]})
    write_job("all/large/set", {"a": [1], "b": [1, raised("CancelledError")]})
    Path("all/latest").symlink_to("large")
    assert report("all/small") == report("all/small/set") == report("all/small/set/result.json")
    assert (report(first).attempts, report(first).passed) == (1, 1)
    pooled = report("all")
    assert {name: job.passed for name, job in pooled.jobs.items()} == {"large/set": 2, "small/set": 1}
    assert (pooled.attempts, pooled.errors, pooled.headline, pooled.pass_at_k) == (5, 1, None, {})
    assert "1 CancelledError" in cli("report", "all").stdout
    assert compare("all/small", "all/large").delta == 0.5
    with pytest.raises(InputError, match="large/set, small/set"):
        compare("all", "all/large")


def test_the_agents_of_one_job_are_kept_apart():
    tries = [graded(n) | {"agent_info": {"name": "a", "model_info": {"name": f"m{n}"}}} for n in (0, 1)]
    write_job("job", {"t": tries})
    assert {name: job.mean for name, job in report("job").jobs.items()} == {"a m0": 0, "a m1": 1}


def test_other_tools_results_are_not_jobs():
    Path("other/run").mkdir(parents=True)
    Path("other/run/result.json").write_text('{"loss": 1}')
    with pytest.raises(InputError, match="no Harbor job"):
        report("other")


@pytest.mark.heavy
def test_text_from_a_job_stays_text():
    write_job("job", {"[red]t": [raised("[/bold]", "\033[2J")]})
    output = cli("report", "job").stdout
    assert "[/bold]" in output and "[red]t" in output and r"\x1b[2J" in output and "\033" not in output


@pytest.mark.heavy
def test_our_evaluation_is_compared_with_harbors():
    for folder, name in {"a": "org/a", "b": "b", "c": "org/c", "d": "org/d"}.items():
        write_task(f"set/{folder}", config={"task": {"name": name}})
    evaluate("set")
    write_job("job", {"a": [0], "org/b": [0], "org/c": [1], "rival/d": [0]})
    forth, back = compare("job", "out"), compare("out", "job")
    assert (forth.tasks, forth.unpaired, forth.better, back.worse) == (3, 2, 2, 2)
    assert any("paired by name" in reason for reason in forth.label_reasons)
    write_job("newer", {"a": [1]}, checksum="d")
    with pytest.raises(InputError, match="different versions"):
        compare("job", "newer")


SCRIPTED_ENVIRONMENT = """
from pathlib import Path
from harbor.environments.base import BaseEnvironment, ExecResult

class Scripted(BaseEnvironment):
    type = staticmethod(lambda: "scripted")
    def _validate_definition(self): pass
    async def start(self, force_build):
        if "broken" in self.environment_name:
            raise RuntimeError("no sandbox today")
    async def exec(self, *args, **kwargs):
        return ExecResult(stdout="", stderr="", return_code=0)
    async def download_dir(self, source_dir, target_dir):
        if "verifier" in str(source_dir) and "silent" not in self.environment_name:
            Path(target_dir, "reward.txt").write_text(str(int("good" in self.environment_name)))
    async def _nothing(self, *args, **kwargs): pass
    stop = upload_file = upload_dir = download_file = _nothing
"""


@pytest.mark.heavy
def test_a_job_that_harbor_ran(harbor_python):
    for name in ("good", "bad", "broken", "silent"):
        config = {"task": {"name": f"org/{name}"}, "environment": {"network_mode": "public"}}
        write_task(f"set/{name}", config=config, files={"environment/Dockerfile": "FROM base:1\n"})
    Path("scripted.py").write_text(SCRIPTED_ENVIRONMENT)
    options = "run -p set -a nop --env scripted:Scripted -k 2 -o jobs --job-name job -y"
    run_harbor(harbor_python, "-c", "from harbor.cli.main import app; app()", *options.split())
    result = report("jobs")
    assert (result.tasks, result.attempts, result.scored, result.passed, result.unfinished) == (4, 8, 4, 2, 0)
    assert result.error_kinds == {"RuntimeError": 2, "RewardFileNotFoundError": 2}
    (theirs,) = json.loads(Path("jobs/job/result.json").read_text())["stats"]["evals"].values()
    assert result.pass_at_k[2] == theirs["pass_at_k"]["2"]
    (next(Path("jobs/job").glob("good__*")) / "result.json").unlink()
    assert (report("jobs").tasks, report("jobs").error_kinds["missing result"]) == (4, 1)

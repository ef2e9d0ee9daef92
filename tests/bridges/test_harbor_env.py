"""The real Harbor, on our native sandbox."""

from pathlib import Path

import pytest

import shellcamp
from tests.support.peers import run_harbor
from tests.support.tasks import passes_if, write_task

pytestmark = pytest.mark.heavy


def test_harbor_runs_tasks_on_the_native_sandbox(harbor_python, debian):
    write_task("set/plain", files={"environment/given": ""}, test=passes_if("[[ -f done && -f given ]]"))
    write_task("set/failing", solve="true")
    config = {
        "agent": {"user": "nobody"},
        "environment": {"docker_image": "built"},
        "artifacts": ["/tmp/who"],
    }
    test = passes_if("grep nobody /tmp/who && [ -f /made ]")
    files = {"environment/Dockerfile": "FROM base:1\nRUN touch /made"}
    write_task("set/built", solve="whoami > /tmp/who", test=test, files=files, config=config)
    run = ["run", "-p", "set", "-a", "oracle", "--env", "shellcamp.bridges.harbor_env:Native", "-y"]
    run += ["--ek", f"images=base:1={debian}", "--ek", "pull=false", "-o", "jobs"]
    run_harbor(harbor_python, "-c", "from harbor.cli.main import app; app()", *run)
    rewards = {row.task: row.reward for row in shellcamp.report("jobs").rollouts}
    assert rewards == {"built": 1, "failing": 0, "plain": 1}
    assert [path.read_text() for path in Path("jobs").glob("*/built*/artifacts/**/who")] == ["nobody\n"]

"""Our client against our server: a served task scores as it does in place."""

import json
from pathlib import Path

import pytest

from shellcamp import load_tasks
from shellcamp.environments.tools.reader import gold_calls
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.served import serving
from tests.support.shop import write_tool_task
from tests.support.tasks import REWARD, passes_if, write_task

pytestmark = pytest.mark.heavy

MEDDLE = "echo exit > /usr/local/bin/python3; chmod +x /usr/local/bin/python3"


class Solver:
    def __init__(self, settings):
        pass

    async def run(self, environment, model):
        names = [tool.name for tool in environment.tools]
        if names == ["bash"]:
            stopped = await environment.call("bash", {"command": "echo early; sleep 60"}, timeout=0.2)
            assert stopped.timed_out
            if "somehow" in environment.instruction:
                await environment.call("bash", {"command": "true", "padding": "x" * (5 << 20)})
                await environment.call("bash", {"command": MEDDLE})
            await environment.call("bash", {"command": environment.instruction.replace("Create", "touch")})
        elif "final_answer" in names:
            assert (await environment.call("final_answer", {"answer": "Lima"})).exit_code == 0
        else:
            for name, arguments in gold_calls(load_tasks("set/shop")[0]):
                await environment.call(name, arguments)
        return "submitted"


@pytest.mark.slow
def test_every_kind_scores_through_serve_as_it_does_in_place(server, monkeypatch):
    write_task("set/plain", instruction="Create done")
    write_task("set/silent", test="true")
    files = {"instruction.md": None}
    for name, wanted in ("aa", "bc"):
        files[f"steps/{name}/instruction.md"] = f"Create {name}"
        files[f"steps/{name}/tests/test.sh"] = passes_if(f"[ -f {wanted} ]")
    write_task("set/steps", files=files, config={"steps": [{"name": "a"}, {"name": "b"}]})
    gated = [{"name": "a", "min_reward": 1}, {"name": "b"}]
    files["steps/a/tests/test.sh"] = f"echo 0.5 > {REWARD}"
    write_task("set/gated", files=files, config={"steps": gated})
    write_task("set/meddled", instruction="Create done somehow")
    write_tool_task(Path("set/shop"))
    Path("set/questions.jsonl").write_text(
        json.dumps({"task_id": "q", "question": "City?", "answer": "lima"})
    )
    monkeypatch.setenv("TOKEN", "a-long-enough-token")
    settings = {"tasks.openenv.token_env": "TOKEN", "rollout.retries": 0}

    def rewards(report):
        return {row.task: row.reward for row in report.rollouts}

    with serving("set", "--max-connections=2", token="a-long-enough-token") as served:
        solved = rewards(evaluate(served.url, f"{__name__}:Solver", **settings))
        server.script = [call("touch done\nsubmit")]
        model = {"model.name": "m", "model.base_url": server.url}
        by_bash = rewards(evaluate(served.url, "bash", "bash", **settings | model))
    assert solved == rewards(evaluate("set", f"{__name__}:Solver", "local", **settings))
    assert sorted(solved.values(), key=str) == [0, 0.25, 0.5, 1, 1, 1, None]
    there, here = (
        {each.key.task: (each.reward, each.verifier_reward, bool(each.tampering)) for each in stored(out)}
        for out in ("out", "local")
    )
    assert there == here and (there["gated"], there["meddled"]) == ((0.25, 0.5, False), (0, 1, True))
    assert (by_bash["plain"], by_bash["steps"], by_bash["q"]) == (1, 0, None)

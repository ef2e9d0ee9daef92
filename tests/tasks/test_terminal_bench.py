"""Terminal-Bench's first format, on small tasks that are written here."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from shellcamp.tasks.discover import load_tasks
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.files import write_files

SUMMARY = "=========== short test summary info ==========="
CHECK = f"echo '{SUMMARY}'; if [ -f done ]; then echo PASSED t.py::a; else echo FAILED t.py::a; fi"
CLIENT = {
    "build": {"dockerfile": "Dockerfile"},
    "image": "${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}",
    "container_name": "${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}",
    "command": ["sh", "-c", "sleep infinity"],
    "environment": ["TEST_DIR=${T_BENCH_TEST_DIR}"],
    "volumes": ["${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}"],
}


def write_first_format(folder, *, test=CHECK, config=None, client=None, services=None, files=None):
    contents = {
        "task.yaml": yaml.safe_dump({"instruction": "Create done.", "difficulty": "easy"} | (config or {})),
        "docker-compose.yaml": yaml.safe_dump(
            {"services": {"client": CLIENT | (client or {})} | (services or {})}
        ),
        "Dockerfile": "FROM base:1\nWORKDIR /app\n",
        "run-tests.sh": test,
        "solution.sh": "touch done\n",
    } | (files or {})
    return write_files(folder, contents)


def rewards(agent="oracle", out="out", **settings):
    evaluate("set", agent, out, rollout__retries=0, **settings)
    return {rollout.key.task: rollout.reward for rollout in stored(out)}


def test_a_folder_of_tasks_is_detected_and_read():
    write_first_format("set/deep/one", config={"max_agent_timeout_sec": 12, "tags": ["files"]})
    Path("set/other").mkdir()
    Path("set/other/task.yaml").write_text("some: other tool's file")
    (task,) = load_tasks("set")
    assert (task.name, task.instruction, task.refusal) == ("one", "Create done.", None)
    assert (task.limits.agent_seconds, task.limits.verifier_seconds) == (12, 60)
    assert (task.metadata["difficulty"], task.metadata["tags"]) == ("easy", ["files"])
    assert task.container.compose is None
    assert task.images == ("base:1",)
    shutil.copytree("set/deep/one", "moved/one")
    assert load_tasks("moved/one/task.yaml")[0].digest == task.digest
    Path("moved/one/run-tests.sh").write_text("true")
    assert load_tasks("moved")[0].digest != task.digest


@pytest.mark.heavy
def test_the_verdict_is_read_from_the_output_and_not_from_the_exit_code():
    outputs = {
        "passed": (
            "pytest",
            f"FAILED before the summary\n{SUMMARY}\nPASSED t.py::a\nSKIPPED [1] t.py:3: x",
            1,
        ),
        "expected-failure": ("pytest", f"{SUMMARY}\nXFAIL t.py::a", 1),
        "coloured": ("pytest", f"{SUMMARY}\r\n\x1b[32mPASSED\x1b[0m t.py::a\r", 1),
        "run-again": ("pytest", f"{SUMMARY}\nFAILED t.py::a - assert 0\nPASSED t.py::a", 1),
        "failed": ("pytest", f"{SUMMARY}\nPASSED t.py::a[$(x) *]\nFAILED t.py::b - assert 0", 0),
        "unexpected-pass": ("pytest", f"{SUMMARY}\nPASSED t.py::a\nXPASS t.py::b", 0),
        "collection-error": ("pytest", f"{SUMMARY}\nERROR t.py", 0),
        "no-summary": ("pytest", "PASSED t.py::a", None),
        "swebench": ("swebench", "SWEBench results starts here\nPASSED\nSWEBench results ends here", 1),
        "sweperf": ("sweperf", "SWE-Perf results starts here\nFAILED\nSWE-Perf results ends here", 0),
        "mlebench": (
            "mlebench",
            "MLEBench results starts here\nALL TESTS PASSED\nMLEBench results ends here",
            1,
        ),
        "swelancer": ("swelancer", "user_tool completed\nSWE Lancer failure", 0),
    }
    for name, (parser, output, reward) in outputs.items():
        test = f"sleep 600 &\ncat $TEST_DIR/output\nexit {int(reward == 1)}"
        write_first_format(
            f"set/{name}", test=test, config={"parser_name": parser}, files={"tests/output": output}
        )
    assert rewards() == {name: reward for name, (_, _, reward) in outputs.items()}


@pytest.mark.heavy
def test_the_client_s_settings_and_a_typed_solution_act():
    client = {
        "build": "image",
        "working_dir": "/srv",
        "volumes": [*CLIENT["volumes"], "./data:/data"],
        "environment": {"COLOUR": "red"},
        "command": "sh -c 'echo $$COLOUR > /tmp/served; sleep infinity'",
        "deploy": {"resources": {"limits": {"memory": "0.5G"}}},
    }
    typed = [
        {"command": "cd /srv", "block": True},
        {"command": "grep -x red /tmp/served && cp /seed /data/more . && touch done"},
    ]
    files = {
        "Dockerfile": None,
        "image/Dockerfile": "FROM base:1\nCOPY seed /seed",
        "image/seed": "x",
        "data/more": "x",
        "solution.sh": None,
        "solution.yaml": json.dumps(typed),
    }
    write_first_format("set/one", test=f"[ $PWD = /srv ] || exit; {CHECK}", client=client, files=files)
    assert load_tasks("set")[0].limits.memory_mb == 512
    assert rewards() == {"one": 1}
    assert rewards("nop", "idle") == {"one": 0}


@pytest.mark.heavy
def test_tests_in_the_same_shell_see_its_variables_but_cannot_be_steered_by_them(server):
    test = f"""[ "$MODE$PYTEST_ADDOPTS" = $'a b\\nc' ] && touch done; {CHECK}"""
    write_first_format("set/same", test=test, config={"run_tests_in_same_shell": True})
    write_first_format("set/apart", test=test)
    command = call("export MODE=$'a b\\nc' PYTEST_ADDOPTS=--collect-only")
    server.script = [command, call("submit")] * 2
    model = {"model__name": "m", "model__base_url": server.url, "rollout__concurrency": 1}
    assert rewards("bash", **model) == {"same": 1, "apart": 0}


def test_the_tests_and_the_solution_enter_an_image_only_by_name():
    tests = {"tests/data": "x"}
    write_first_format("set/all", files=tests | {"Dockerfile": "FROM base:1\nCOPY . /app\nRUN echo tests"})
    write_first_format("set/named", files=tests | {"Dockerfile": "FROM base:1\nCOPY ./tests/data /app/"})
    write_first_format(
        "set/run", test="pytest tests/a.py", files=tests | {"Dockerfile": "FROM base:1\nCOPY . ."}
    )
    contexts = [
        sorted(part.name for part in (task.path / "environment").iterdir()) for task in load_tasks("set")
    ]
    assert contexts == [["Dockerfile"], ["Dockerfile", "tests"], ["Dockerfile", "tests"]]


@pytest.mark.heavy
def test_a_task_that_cannot_run_is_refused_by_name_and_the_rest_run():
    faults = {
        "several": ({"services": {"db": {"image": "base:1"}}}, "needs --sandbox docker"),
        "lacks-a-file": ({"files": {"Dockerfile": "FROM base:1\nCOPY big.bin /"}}, "big.bin"),
        "pointer": ({"files": {"tests/big.bin": "version https://git-lfs.example/v1\n"}}, "big.bin"),
        "parser": ({"config": {"parser_name": "junit"}}, "parser_name = 'junit'"),
        "no-yaml": ({"files": {"task.yaml": "instruction: [oops"}}, "not valid YAML"),
        "no-tests": ({"files": {"run-tests.sh": None}}, "run-tests.sh: missing"),
        "outside": ({"client": {"build": ".."}}, "outside the task"),
    }
    for name, (changes, _) in faults.items():
        write_first_format(f"set/{name}", **changes)
    write_first_format("set/sound")
    assert rewards(sandbox__backend="native") == dict.fromkeys(faults) | {"sound": 1}
    errors = {rollout.key.task: rollout.error for rollout in stored("out")}
    for name, (_, reason) in faults.items():
        assert reason in errors[name]


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_single_keys_are_typed_into_a_terminal():
    typed = [
        {"command": "cat > done", "min_timeout_sec": 0.2},
        {"command": "typed text"},
        {"command": "C-d", "append_enter": False, "min_timeout_sec": 0.2},
        {"command": "grep -x 'typed text' done || rm done", "block": True},
    ]
    write_first_format("set/one", files={"solution.sh": None, "solution.yaml": json.dumps(typed)})
    assert rewards() == {"one": 1}


@pytest.mark.slow
def test_several_containers_run_on_docker(dockerd, tiny_root):
    client = {"volumes": [*CLIENT["volumes"], "shared:/shared"], "depends_on": ["writer"]}
    writer = {
        "build": {"context": "writer"},
        "image": "${T_BENCH_TASK_DOCKER_NAME_PREFIX}__writer",
        "command": ["sh", "-c", "touch /shared/written; sleep infinity"],
        "volumes": ["shared:/shared"],
    }
    files = {"writer/Dockerfile": "FROM base:1", "solution.sh": "sleep 1; cat /shared/written && touch done"}
    files["Dockerfile"] = "FROM base:1\nRUN mkdir -p /etc && echo root:x:0:0::/root:/bin/sh > /etc/passwd"
    folder = write_first_format("set/one", client=client, services={"writer": writer}, files=files)
    with (folder / "docker-compose.yaml").open("a") as file:
        file.write("volumes: {shared: }\n")
    assert rewards(sandbox__backend="docker", sandbox__images={"*": str(tiny_root)}) == {"one": 1}

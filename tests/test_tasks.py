import codecs
from pathlib import Path

import pytest
from support import evaluate, write_task

from shellcamp import InputError, load_tasks
from shellcamp.tasks.solution import solution_turns


def test_reads_the_supported_fields():
    config = {
        "task": {"name": "org/one"},
        "metadata": {"family": "files"},
        "agent": {"timeout_sec": 12},
        "verifier": {"timeout_sec": 34.5},
        "environment": {"memory": "2G", "storage_mb": 64, "cpus": 0.5, "unknown": 1},
    }
    (task,) = load_tasks(write_task("t", config=config))
    assert (task.name, task.family, task.image, task.workdir) == ("org/one", "files", "base:1", "/app")
    assert task.refusal is None
    assert dict(task.limits) == {
        "agent_seconds": 12,
        "verifier_seconds": 34.5,
        "network": False,
        "cpus": 0.5,
        "memory_mb": 2048,
        "storage_mb": 64,
    }


@pytest.mark.parametrize(
    ("lines", "network"),
    [
        ("", True),
        ("allow_internet = false", False),
        ('allow_internet = false\nnetwork_mode = "public"', True),
    ],
)
def test_network_follows_harbors_defaults(lines, network):
    write_task("t", files={"task.toml": f'[environment]\ndocker_image = "x"\n{lines}'})
    assert load_tasks("t")[0].limits.network is network


def test_leading_canary_is_cut():
    write_task("t", instruction="<!-- a CANARY 1 -->\n# canary 2\n\n# Title\nFeed the canary.")
    assert load_tasks("t")[0].instruction == "# Title\nFeed the canary."


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"config": {"steps": [{"name": "a"}]}}, "steps"),
        ({"config": {"artifacts": ["/app"]}}, "artifacts"),
        ({"config": {"agent": {"user": "learner"}}}, "agent.user"),
        ({"config": {"agent": {"network_mode": "public"}}}, "agent.network_mode"),
        ({"config": {"verifier": {"environment_mode": "separate"}}}, "verifier.environment_mode"),
        ({"config": {"verifier": {"environment": {}}}}, "verifier.environment"),
        ({"config": {"verifier": {"env": {"KEY": "${SECRET}"}}}}, "verifier.env.KEY"),
        ({"config": {"environment": {"gpus": 1}}}, "environment.gpus"),
        ({"config": {"environment": {"os": "windows"}}}, "environment.os"),
        ({"config": {"environment": {"network_mode": "allowlist"}}}, "allowlist"),
        ({"config": {"environment": {"healthcheck": {"command": "true"}}}}, "healthcheck"),
        ({"config": {"environment": {"docker_image": ""}}}, "Dockerfile"),
        ({"files": {"environment/docker-compose.yaml": ""}}, "docker-compose.yaml"),
        ({"files": {"task.toml": "= broken"}}, "not valid TOML"),
        ({"files": {"tests/test.sh": None}}, "test.sh: missing"),
        ({"instruction": " "}, "instruction.md: empty"),
        ({"config": {"agent": {"timeout_sec": "soon"}}}, "agent.timeout_sec = 'soon'"),
        ({"config": {"environment": {"memory": "1G", "memory_mb": 5}}}, "memory_mb = 5"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(change, named):
    write_task("t", **change)
    with pytest.raises(InputError, match=named):
        evaluate("t")
    assert not Path("out").exists()


def test_a_broken_task_is_counted_and_the_rest_run():
    write_task("set/a/good")
    write_task("set/b/bad", files={"task.toml": "="})
    report = evaluate("set")
    assert (report.tasks, report.scored, report.errors) == (2, 1, 1)
    assert (report.mean, report.mean_errors_as_zero) == (1, 0.5)
    write_task("set/b/bad")
    assert evaluate("set").passed == 2


def test_tasks_of_one_name_are_told_apart():
    write_task("set/a/t")
    write_task("set/b/t")
    Path("set/loop").symlink_to(".")
    assert [task.name for task in load_tasks("set")] == ["a/t", "b/t"]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"\n\n{text}\n\n".replace("\n", "\r\n").encode(),
        lambda text: text.removeprefix("#!/bin/bash\n").rstrip().encode(),
    ],
    ids=["bom", "crlf", "utf-16", "blank lines", "no shebang"],
)
def test_files_as_editors_save_them_give_the_same_rewards(save):
    folder = write_task("my tasks/one task")
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(save(path.read_text()))
    assert load_tasks(folder)[0].instruction == "Create done."
    assert (evaluate(folder).mean, evaluate(folder, "nop", "nop").mean) == (1, 0)


def test_digest_follows_content_not_place():
    first, second = (load_tasks(write_task(name))[0].digest for name in "ab")
    assert first == second != load_tasks(write_task("c", solve="true"))[0].digest


@pytest.mark.parametrize(
    ("solve", "turns"),
    [
        ("# turn\nls\n# turn\nrm a\nrm b", ["ls", "rm a\nrm b"]),
        ("ls", ["ls"]),
        ("set -e\nls", ["bash -c 'set -e\nls'"]),
        (None, []),
    ],
)
def test_solution_turns(solve, turns):
    assert solution_turns(load_tasks(write_task("t", solve=solve))[0]) == turns


def test_digest_follows_a_linked_tests_folder_and_ignores_results():
    write_task("t")
    Path("t/tests").rename("shared")
    Path("t/tests").symlink_to("../shared")
    before = load_tasks("t")[0].digest
    evaluate("t", out="t/results")
    assert load_tasks("t")[0].digest == before
    Path("shared/test.sh").write_text("changed")
    assert load_tasks("t")[0].digest != before


def test_a_task_inside_its_image_is_refused():
    write_task("root/srv/t")
    Path("root/bin").mkdir()
    Path("root/bin/bash").touch()
    with pytest.raises(InputError, match="inside its image"):
        evaluate("root/srv/t", sandbox__images={"*": "root"})

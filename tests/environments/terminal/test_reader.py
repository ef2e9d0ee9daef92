"""A terminal task is read from its folder, or refused by name."""

import codecs
from pathlib import Path

import pytest

from shellcamp import InputError, load_tasks
from shellcamp.environments.terminal.kind import solution_turns
from tests.support.evaluation import evaluate
from tests.support.tasks import write_task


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
        "max_turns": None,
        "network": False,
        "cpus": 0.5,
        "memory_mb": 2048,
        "storage_mb": 64,
        "gpus": 0,
        "gpu_types": (),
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


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"config": {"steps": [{"name": "a"}]}}, "steps/a/instruction.md: missing"),
        ({"config": {"steps": [{"name": "a"}, {"name": "A"}]}}, "same name"),
        ({"config": {"steps": [{"name": ".."}]}}, "steps.0.name"),
        ({"config": {"artifacts": ["/app/../tests"]}}, "artifacts.0"),
        ({"config": {"artifacts": [{"source": "/app", "destination": "/etc"}]}}, "must be relative"),
        ({"config": {"artifacts": [{"source": "/data", "service": "db"}]}}, "service = 'db'"),
        ({"config": {"agent": {"allowed_hosts": ["a.example"]}}}, "needs network_mode"),
        ({"config": {"agent": {"network_mode": "allowlist", "allowed_hosts": ["a:80"]}}}, "without a port"),
        ({"config": {"verifier": {"environment_mode": "shared", "environment": {}}}}, "'separate'"),
        ({"config": {"verifier": {"env": {"KEY": "${SECRET}"}}}}, "--allow-env SECRET"),
        ({"config": {"environment": {"gpus": 99}}}, "gpus = 99"),
        ({"config": {"environment": {"os": "Windows"}}}, "environment.os = 'windows'"),
        ({"config": {"environment": {"tpu": {"type": "v4", "topology": "2x2"}}}}, "environment.tpu"),
        ({"config": {"agent": {"network_mode": "allowlist"}}}, "'allowlist' needs --sandbox docker"),
        ({"config": {"environment": {"docker_image": ""}}}, "Dockerfile: missing"),
        ({"files": {"environment/docker-compose.yaml": ""}}, "docker-compose.yaml needs --sandbox docker"),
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


@pytest.mark.heavy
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


@pytest.mark.heavy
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


@pytest.mark.heavy
def test_digest_follows_a_linked_tests_folder_and_ignores_results():
    write_task("t")
    Path("t/tests").rename("shared")
    Path("t/tests").symlink_to("../shared")
    before = load_tasks("t")[0].digest
    evaluate("t", out="t/results")
    assert load_tasks("t")[0].digest == before
    Path("shared/test.sh").write_text("changed")
    assert load_tasks("t")[0].digest != before


@pytest.mark.heavy
def test_a_task_inside_its_image_is_refused():
    write_task("root/srv/t")
    Path("root/bin").mkdir()
    Path("root/bin/bash").touch()
    with pytest.raises(InputError, match="inside its image"):
        evaluate("root/srv/t", sandbox__images={"*": "root"})

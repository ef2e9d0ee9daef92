"""Named benchmarks are fetched at their pinned revision, and only a whole one loses the proxy label."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from shellcamp import InputError, ShellcampError, load_recipe, load_tasks, report
from shellcamp.evals.contamination import contamination
from shellcamp.evals.label import label_reasons
from shellcamp.store.runs import Manifest, begin, task_entries
from shellcamp.tasks.benchmarks import SHIPPED, find_benchmark
from shellcamp.tasks.checkouts import checkout_of
from tests.support.benchmarks import MANIFEST, NAME, pin, publish
from tests.support.chat_server import call
from tests.support.evaluation import evaluate
from tests.support.processes import SHELLCAMP, cli
from tests.support.repositories import git
from tests.support.tasks import write_task

pytestmark = pytest.mark.usefixtures("chores_benchmark")


@pytest.fixture
def remote(monkeypatch):
    """Make the manifest name the repository as a server's. The ssh program runs its command here."""
    Path("ssh").write_text('#!/bin/sh\nfor command; do :; done\neval "$command"\n')
    Path("ssh").chmod(0o755)
    monkeypatch.setenv("GIT_SSH", str(Path("ssh").resolve()))
    url = f"localhost:{Path('a repo').resolve()}"
    pin(url=url)
    return url


def cached():
    return list(Path("cache/benchmarks").glob("[!.]*")) + list(Path("cache/benchmarks").glob(".*.partial"))


def reasons(tasks, **settings):
    return label_reasons(tasks, load_recipe(None, settings), checkout_of(tasks))


@pytest.mark.parametrize("protocol", ["0", "2"])  # The old one refuses a commit that no branch ends in.
def test_the_pinned_revision_is_fetched_as_it_is_and_then_kept(protocol, monkeypatch, remote):
    expected = [(task.name, task.digest) for task in load_tasks("a repo/tasks")]
    write_task("a repo/tasks/a", instruction="Something newer.")
    git("a repo", "commit", "-am", "Change a task")
    Path("gitconfig").write_text(f"[protocol]\nversion = {protocol}\n[core]\nautocrlf = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(Path("gitconfig").resolve()))
    monkeypatch.setenv("GIT_DIR", str(Path("a repo/.git").resolve()))
    assert [(task.name, task.digest) for task in load_tasks(NAME)] == expected
    shutil.rmtree("a repo")
    assert load_tasks(NAME.upper()) == load_tasks(MANIFEST) == load_tasks(NAME)


@pytest.mark.heavy
def test_processes_that_start_together_fetch_once(monkeypatch, remote):
    monkeypatch.setenv("GIT_TRACE", str(Path("trace").resolve()))
    command = [*SHELLCAMP, "tasks", "list", NAME, "--json"]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert [len(json.loads(each.communicate()[0])["tasks"]) for each in started] == [3] * 4
    assert Path("trace").read_text().count("built-in: git fetch") == len(cached()) == 1


def test_a_server_sends_only_the_included_paths(remote, monkeypatch):
    git("a repo", "config", "uploadpack.allowFilter", "true")
    git("a repo", "config", "uploadpack.allowAnySHA1InWant", "true")
    pin(url=remote, include=["a", "c"], tasks=2, proxy="they are only some")
    lose("tasks/b/instruction.md")  # Asking for it would fail.
    tasks = load_tasks(NAME)
    assert [(task.name, task.refusal) for task in tasks] == [("a", None), ("c", None)]
    assert reasons(tasks) == ("they are only some",)


def test_a_copy_that_lacks_a_file_loses_only_that_task():
    Path("a repo/tasks/b/tests/large.bin").write_text("large")
    pin()
    lose("tasks/b/tests/large.bin")
    refusals = {task.name: task.refusal for task in load_tasks(NAME)}
    assert "large.bin: missing from this copy" in refusals.pop("b")
    assert refusals == {"a": None, "c": None}


def lose(path):
    blob = git("a repo", "rev-parse", f"HEAD:{path}")
    Path("a repo/.git/objects", blob[:2], blob[2:]).unlink()


def test_a_manifest_may_be_saved_in_other_ways():
    clean = find_benchmark(NAME)
    text = MANIFEST.read_text().replace(clean.revision, clean.revision.upper()).replace("url", "URL")
    MANIFEST.write_bytes(text.replace('"tasks"', '"./tasks/"').replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert find_benchmark(NAME) == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": 4}, "tasks = 4, but path = 'tasks' holds 3"),
        ({"tasks": None}, "tasks is required"),
        ({"path": "nowhere"}, "holds 0"),
        ({"path": "../.."}, "inside the repository"),
        ({"revision": "main"}, "full commit id"),
        ({"revision": "0" * 40}, "is not in the repository"),
        ({"url": "nowhere"}, "cannot fetch url"),
        ({"url": "--upload-pack=touch ran"}, "url = '--upload-pack"),
        ({"revison": "x"}, "did you mean 'revision'"),
    ],
)
def test_a_bad_manifest_is_named_and_leaves_nothing_behind(changes, message):
    pin(**changes)
    with pytest.raises(InputError) as caught:
        load_tasks(NAME)
    assert message in str(caught.value) and str(MANIFEST) in str(caught.value) and not cached()


@pytest.mark.parametrize("link", ["tasks/d", "tasks/a/README.md"])
def test_links_to_the_hosts_files_are_refused(link):
    Path("a repo", link).symlink_to(write_task("private").resolve())
    pin()
    with pytest.raises(InputError, match=f"{link} is a link"):
        load_tasks(NAME)


def test_a_file_that_lfs_did_not_deliver_is_refused(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    Path("a repo/.gitattributes").write_text("*.bin filter=lfs\n")
    Path("a repo/tasks/a/tests/data.bin").write_text("version https://git-lfs.example.com\n")
    pin()
    with pytest.raises(ShellcampError, match=r"data\.bin is in Git LFS"):
        load_tasks(NAME)


def test_shipped_manifests_are_valid_and_only_their_url_can_be_replaced():
    shipped = [find_benchmark(file.stem) for file in SHIPPED.iterdir()]
    shipped = [benchmark for benchmark in shipped if not benchmark.is_data_file]
    assert len(shipped) >= 4 and all(each.url.startswith("https://") for each in shipped)
    first = shipped[0]
    own = MANIFEST.with_name(first.manifest.name)
    own.write_text(first.manifest.read_text().replace(first.url, "/mirror"))
    assert find_benchmark(first.name).url == "/mirror"
    MANIFEST.replace(own)
    with pytest.raises(InputError, match="another name or version"):
        find_benchmark(first.name)


def test_only_the_whole_unaltered_benchmark_has_no_reason_to_be_a_proxy():
    tasks = load_tasks(NAME)
    assert reasons(tasks) == reasons(tasks, **{"agent.timeout": 60, "sandbox.images.other": "host"}) == ()
    assert reasons(load_tasks("a repo/tasks")) == ("the tasks are not a whole named benchmark",)
    assert reasons(load_tasks(tasks[0].path)) == (f"2 tasks of {NAME} were left out, such as b",)
    refused = [tasks[0].model_copy(update={"refusal": "no GPU"}), *tasks[1:]]
    assert reasons(refused) == ("1 of 3 tasks cannot run here, such as a",)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("agent.timeout", 59, "agent.timeout = 59"),
        ("rollout.environment", "mine:Sandbox", "rollout.environment"),
        ("sandbox.images.base:1", "host", "image base:1 was replaced by host"),
        ("sandbox.images.*", "other:2", "image base:1 was replaced by other:2"),
    ],
)
def test_a_changed_setting_keeps_the_label(key, value, reason):
    (given,) = reasons(load_tasks(NAME), **{key: value})
    assert reason in given


def test_changes_to_the_checkout_are_noticed(caplog):
    a, b, _ = (task.path for task in load_tasks(NAME))
    (a / "tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    b.rename(b.with_name("d"))
    changes = ("left out, such as b", "added, such as d", "edited, such as a")
    assert reasons(load_tasks(NAME)) == tuple(f"1 tasks of {NAME} were {change}" for change in changes)
    assert "were edited" in caplog.text and "to fetch it again" in caplog.text
    (cached()[0] / "digests.json").write_text("{")
    with pytest.raises(InputError, match="to fetch again"):
        load_tasks(NAME)


@pytest.mark.heavy
def test_training_on_a_benchmarks_task_keeps_the_label(server):
    seen = write_task("train/renamed", instruction="create  done,\nB.")
    start = "a hub name"
    for run, folder in (("first", seen), ("second", write_task("unrelated"))):
        checkpoint = Path(run, "rl/step-000001").resolve()
        Path(run).mkdir()
        tasks = task_entries(load_tasks(folder))
        begin(Path(run), Manifest(kind="run", settings={"model.name": start}, tasks=tasks))
        checkpoint.mkdir(parents=True)
        start = str(checkpoint)
    overlap = "1 of 3 tasks are in the model's training data, such as b"
    assert contamination(load_tasks(NAME), start) == (overlap,)
    server.script = [call("submit")]
    served = evaluate(NAME, "bash", model__name="m", model__base_url=server.url, tasks__train="train")
    assert overlap in served.label_reasons


@pytest.mark.heavy
def test_a_run_on_a_substituted_image_is_a_proxy():
    result = evaluate(NAME)
    assert (result.benchmark, result.passed, result.label) == (NAME, 3, "proxy")
    assert "image base:1 was replaced by host" in result.label_reasons


@pytest.mark.heavy
def test_a_whole_unaltered_run_loses_the_proxy_label(registry_image):
    publish(registry_image)
    done = cli("eval", NAME, "--agent", "oracle", "--out", "whole")
    assert done.stdout.startswith(f"{NAME}: 1.000") and "Label: benchmark\n" in done.stdout
    assert (report("whole").label, report("whole").label_reasons) == ("benchmark", ())
    own = {"sandbox__images": {}}
    assert evaluate(load_tasks(NAME)[0].path, out="part", **own).label == "proxy"
    assert evaluate(NAME, out="hurried", agent__timeout=30, **own).label == "proxy"
    with pytest.raises(InputError, match="would mix results"):
        evaluate(NAME, out="whole")

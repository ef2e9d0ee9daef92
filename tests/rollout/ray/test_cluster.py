"""Rollouts on a real local Ray cluster, whose nodes have caches of their own."""

import asyncio
import io
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest

import shellcamp
from scripts.two_nodes import LocalCluster, run_and_kill
from shellcamp import ShellcampError
from shellcamp.core.concurrency import gather
from shellcamp.core.records import Key
from shellcamp.rollout.ray import actors, bundles, node_cache
from shellcamp.rollout.ray.cluster import Cluster
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore
from shellcamp.tasks.discover import load_tasks
from tests.support.chat_server import call
from tests.support.evaluation import HOST, evaluate, stored
from tests.support.processes import SHELLCAMP, running, unique_sleep, wait_until
from tests.support.tasks import passes_if, write_task
from tests.support.training import metrics, write_recipe

pytestmark = pytest.mark.heavy

OWN = """
from shellcamp import Result, Score
from sibling import Odd

class Reader:
    tools, warnings = (), ()
    def __init__(self, task):
        self.task, self.instruction = task, task.instruction
    async def start(self):
        if self.task.name == "odd":
            raise Odd("one", "two")
    async def solve(self):
        return (each for each in ()) if self.task.name == "unsent" else Result(output="")
    async def grade(self):
        value = float((self.task.path / "answer").read_text())
        return [Score(name="reward", value=value, explanation=__file__)]
    async def close(self):
        pass

def make(recipe):
    return Reader
"""
SIBLING = "class Odd(Exception):\n    def __init__(self, a, b):\n        super().__init__(a + b)\n"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Under root, its nodes see an empty folder in place of all that tests write."""
    hide = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        tmp_path_factory.getbasetemp(),
    ]
    with closing(LocalCluster(hide if os.getuid() == 0 else ())) as it, pytest.MonkeyPatch.context() as patch:
        for name, value in it.env.items():
            patch.setenv(name, value)
        it.add()
        it.add()
        yield it
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()


def on(cluster, **settings):
    return {"ray.address": cluster.address} | {f"ray.{key}": value for key, value in settings.items()}


def outcome(rollout):
    return rollout.model_dump(exclude={"timings"})


def write_varied_tasks():
    write_task("tasks/passes")
    write_task("tasks/fails", solve="true")
    write_task("tasks/no verdict", test="true")
    write_task("tasks/no solution", solve=None)
    write_task("tasks/unhealthy", config={"environment": {"healthcheck": {"command": "false", "retries": 1}}})
    write_task("tasks/compose", files={"environment/compose.yaml": "services: {}"})
    write_task("tasks/tampers", solve="touch done; echo 'exit 0' > /usr/bin/pytest; touch conftest.py")
    write_task(
        "tasks/variable", test=passes_if('[ "$V" = "a b" ]'), config={"verifier": {"env": {"V": "${GIVEN}"}}}
    )
    write_task(
        "tasks/slow",
        solve="sleep 600",
        test=passes_if("command -v pgrep && ! pgrep -f 'sleep 60[0]'"),
        config={"agent": {"timeout_sec": 1}},
    )
    write_task(
        "tasks/artifacts",
        solve="mkdir kept; head -c 9000000 /dev/zero > kept/big; ln -s big kept/link; touch done",
        config={"artifacts": ["/app/kept"]},
    )
    files = {}
    for name, check in (("one", "[ -f one ]"), ("two", "[ -f one -a -f two -a -f given ]")):
        files[f"steps/{name}/instruction.md"] = f"Make {name}."
        files[f"steps/{name}/solution/solve.sh"] = f"#!/bin/bash\ntouch {name}"
        files[f"steps/{name}/tests/test.sh"] = f"#!/bin/bash\n{passes_if(check)}"
    files["steps/two/workdir/given"] = ""
    write_task("tasks/steps", files=files, config={"steps": [{"name": "one"}, {"name": "two"}]})
    check = "./run && [ $(readlink link) = /etc/hostname -a -f $'a\\n-\\xff' -a -d empty -a -f done ]"
    odd = write_task("tasks/odd", test=passes_if(check), files={"environment/run": "#!/bin/sh\n"})
    (odd / "environment/run").chmod(0o755)
    (odd / "environment/link").symlink_to("/etc/hostname")
    (odd / "environment/empty").mkdir()
    (odd / "environment" / os.fsdecode(b"a\n-\xff")).touch()
    (odd / "tests").rename("shared tests")
    (odd / "tests").symlink_to("../../shared tests")


def test_rollouts_equal_those_without_ray(cluster, monkeypatch):
    monkeypatch.setenv("GIVEN", "a b")  # After the nodes have started.
    write_varied_tasks()
    settings = {"sandbox.allow_env": ["GIVEN"], "rollout.retries": 0}
    evaluate("tasks", out="here", **settings)
    evaluate("tasks", out="there", **settings, **on(cluster, nodes=2))
    assert list(map(outcome, stored("there"))) == list(map(outcome, stored("here")))
    got = {rollout.key.task: rollout for rollout in stored("there")}
    assert all(got[name].reward == 1 for name in ("passes", "variable", "slow", "artifacts", "steps", "odd"))
    assert got["slow"].stop == "timeout" and got["fails"].reward == 0 and got["tampers"].tampering
    kinds = [got[name].error_kind for name in ("no verdict", "no solution", "unhealthy", "compose")]
    assert kinds == ["verifier", "task", "setup", "task"]
    (kept,) = Path("there/artifacts").glob("*/app/kept")
    assert (kept / "big").stat().st_size == 9_000_000 and os.readlink(kept / "link") == "big"
    assert all(any(cluster.cache(node).glob("received/*/tests/test.sh")) for node in (0, 1))


def test_an_outside_agent_on_a_node_reaches_the_drivers_model(cluster, server):
    server.script = [{"content": "hello"}]
    body = '{"messages": [{"role": "user", "content": "hi"}]}'
    Path("agent.sh").write_text(f"curl -s $OPENAI_BASE_URL/chat/completions -d '{body}' > reply")
    settings = {"agent.command": ". $SHELLCAMP_FILES/agent.sh", "agent.files": ["agent.sh"]}
    settings |= {"model.name": "m", "model.base_url": server.url}
    task = write_task("t", test=passes_if("grep -q hello reply"))
    assert evaluate(task, "command", **settings, **on(cluster, nodes=2)).passed == 1


def test_files_are_sent_once_and_a_group_runs_where_it_was_prefetched(cluster, monkeypatch):
    packed, pack = [], bundles.FileBundle.pack
    monkeypatch.setattr(bundles.FileBundle, "pack", lambda self: packed.append(self.root.name) or pack(self))
    received = cluster.folder / "cache-*/received"
    for name in "ab":
        write_task(f"tasks/{name}", solve=f"ls {received} || touch done", files={f"tests/only-{name}": ""})
    recipe = shellcamp.load_recipe(None, HOST | {"agent.name": "oracle"} | on(cluster, nodes=2))

    async def groups(runner, tasks):
        runner.prefetch(tasks)
        keys = [(task, Key(task=task.name, attempt=n)) for task in tasks for n in range(4)]
        other = runner.with_agent(recipe)
        return await gather(other.run(task, key, None, RolloutStore(Path("out"))) for task, key in keys)

    with closing(Runner(recipe)) as runner:
        assert [each.reward for each in asyncio.run(groups(runner, load_tasks("tasks")))] == [1] * 8
    assert sorted(packed) == ["a", "b"]
    held = [[file.name for file in cluster.cache(node).glob("received/*/tests/only-*")] for node in (0, 1)]
    assert sorted(held) == [["only-a"], ["only-b"]]


def test_nodes_build_images_and_are_sent_those_of_the_driver(cluster, tiny_root):
    shutil.make_archive("root", "tar", shutil.copytree(tiny_root, "root", symlinks=True))
    for name in ("folder", "tarball"):
        write_task(f"tasks/{name}", solve=": > done", config={"environment": {"docker_image": name}})
    built = {"environment/Dockerfile": "FROM tarball\nCOPY done /app/\n", "environment/done": ""}
    write_task("tasks/built", solve=":", files=built, config={"environment": {"docker_image": ""}})
    write_task("tasks/unknown")
    images = {"sandbox.images": {"folder": "root", "tarball": "root.tar"}}
    evaluate("tasks", **images, **on(cluster))
    got = {each.key.task: each.error or each.reward for each in stored("out")}
    assert f"{Path.cwd()}/tasks/unknown: image 'base:1' is not cached" in got.pop("unknown")
    assert got == {"folder": 1, "tarball": 1, "built": 1}
    with pytest.raises(ShellcampError, match="inside its image"):
        evaluate(
            write_task("root/t", config={"environment": {"docker_image": "folder"}}), **images, **on(cluster)
        )


def test_the_users_own_environment_is_sent(cluster, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("far_reader.py").write_text(OWN)
    Path("sibling.py").write_text(SIBLING)
    for name in ("plain", "odd", "unsent"):
        write_task(f"tasks/{name}", files={"answer": "0.25"})
    evaluate("tasks", rollout__environment="far_reader:make", **on(cluster))
    odd, plain, unsent = stored("out")
    assert plain.reward == 0.25 and Path(plain.scores[0].explanation).is_relative_to(cluster.folder)
    assert (odd.error_kind, odd.error) == ("code", "Odd: onetwo")
    assert "could not send its answer" in unsent.error and not plain.earlier_errors


def test_questions_and_tool_tasks_run_on_nodes(cluster, server):
    shellcamp.generate_tasks(Path("tools"), count=1, kinds=["tools"])
    shutil.copytree(load_tasks("tools")[0].path, "set/tool")
    Path("set/questions.csv").write_text("question,answer,file\nA?,a.txt,a.txt\nB?,b.txt,b.txt\nC?,none,\n")
    for name in ("a.txt", "b.txt"):
        Path("set", name).write_text("x")
    server.script = [{"content": "```python\nimport os\nfinal_answer(os.listdir() or 'none')\n```"}]
    model = {"model__name": "m", "model__base_url": server.url}
    assert evaluate("set", "code", agent__kinds__tools__name="oracle", **model, **on(cluster)).passed == 4


def test_a_dead_node_costs_one_try_and_one_that_joins_takes_over(cluster, server):
    sleep, first = unique_sleep(), cluster.add({"spare": 1})
    server.script = [call(f"{sleep} & {sleep}"), call("touch done"), call("submit")]

    def replace_node():
        wait_until(lambda: running(sleep))
        cluster.kill(first)
        wait_until(lambda: not running(sleep))
        joined.append(cluster.add({"spare": 1}))

    joined = []
    (thread := threading.Thread(target=replace_node)).start()
    model = {"model.name": "m", "model.base_url": server.url}
    evaluate(write_task("t"), "bash", **model, **on(cluster, resource="spare"))
    thread.join()
    (rollout,) = stored("out")
    assert (
        rollout.reward == 1 and len(rollout.earlier_errors) == 1 and "was lost" in rollout.earlier_errors[0]
    )
    cluster.kill(*joined)
    with pytest.raises(ShellcampError, match=r"no Ray node with the resource 'spare' could be used for 1 s"):
        evaluate("t", out="again", **on(cluster, resource="spare", wait=1))


def test_no_sandbox_outlives_a_killed_driver(cluster):
    write_task("t", solve=f"setsid {(sleep := unique_sleep())} & {sleep}")
    command = [
        *SHELLCAMP,
        "eval",
        "t",
        "--agent=oracle",
        "--image=*=host",
        f"--set=ray.address={cluster.address}",
    ]
    with subprocess.Popen(command) as driver:
        try:
            wait_until(lambda: running(sleep))
        finally:
            driver.kill()
    wait_until(lambda: not running(sleep))


def test_rl_loses_no_rollout_when_a_node_is_killed(cluster, guesser):
    write_recipe(guesser, rl={"steps": 4})
    for folder in sorted(Path("held_out").iterdir())[2:]:
        shutil.rmtree(folder)
    command = [*SHELLCAMP, "run", "recipe.toml", "--out", "out"]
    assert run_and_kill(cluster, 1, Path("out/rl/metrics.jsonl"), 1, command) == 0
    steps, rollouts = metrics("out/rl"), stored("out/rl")
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    assert len(rollouts) >= sum(step["rollouts"] for step in steps) >= 64
    for rollout in rollouts:  # Each verdict is known from the model's command.
        wanted = "touch a" if rollout.key.task.startswith("left") else "touch b"
        assert rollout.reward == (f"{wanted}\n" in rollout.turns[0].reply.content), rollout
    assert any(cluster.cache(1).glob("received/*/environment/train*"))


async def test_nodes_that_cannot_start_or_build_hold_nothing_up(monkeypatch):
    asked = []

    class Scripted:
        """Our process dies at once on `bare`, and the second node that is given the task cannot build it."""

        def __init__(self, member, kind):
            self.name, self.lost, self.end = member.name, None, lambda reason: None

        async def call(self, method, *arguments):
            if self.name == "bare":
                raise actors.NodeLost("No module named 'shellcamp'")
            if method == "prepare":
                asked.append(self.name)
                return "cannot be pulled" if len(asked) == 2 else None

    members = [actors.NodeInfo(name, name, 1) for name in ("a", "b", "c", "bare")]
    monkeypatch.setattr(actors, "connect", lambda address: None)
    monkeypatch.setattr(actors, "live_nodes", lambda resource: members)
    monkeypatch.setattr("shellcamp.rollout.ray.node.ActorClient", Scripted)
    recipe = shellcamp.load_recipe(None, {"ray.wait": 1000, "rollout.concurrency": 3})
    (task,), tried = load_tasks(write_task("t")), [[], [], []]
    with closing(Cluster(recipe, recipe.ray)) as cluster:
        async with asyncio.timeout(60), AsyncExitStack() as seats:
            assert not (await cluster.ready(task)).refusal
            for each in tried:
                await seats.enter_async_context(cluster.reserve(task, each))
    assert {node.info.name for (node,) in tried} == {"a", "b", "c"} - {asked[1]}


@pytest.fixture
def closed_port():
    """Give a port that refuses connections. It stays bound, so that no other test can listen on it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


def test_a_dry_run_needs_no_cluster_and_a_missing_one_is_named(closed_port):
    code = (
        "import sys, shellcamp.cli.main as cli; sys.argv[1:] = "
        "'eval t --agent=oracle --set=ray.address=127.0.0.1:%d'.split(); %s; cli.main()"
    )
    recipe = shellcamp.load_recipe(None, {"ray.address": f"127.0.0.1:{closed_port}"})
    assert not Runner(recipe).admit(load_tasks(write_task("t")), build=False)[0].refusal
    for change, words in (
        ("pass", "cannot join a cluster"),
        ("sys.modules['ray'] = None", "its `ray` extra"),
    ):
        done = subprocess.run(
            [sys.executable, "-c", code % (closed_port, change)], capture_output=True, text=True
        )
        assert (
            done.returncode == 1 and words in " ".join(done.stderr.split()) and "Traceback" not in done.stderr
        )


def test_a_node_drops_the_longest_unused_files_but_none_in_use(monkeypatch, tmp_path):
    monkeypatch.setenv("SHELLCAMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(node_cache, "MAX_BUNDLES", 3)
    monkeypatch.setattr(node_cache, "_GRACE_SECONDS", -1)
    kept, parcel = node_cache.NodeCache(), bundles.of_folder(write_task("t"))
    Path("t/tests").chmod(0o555)
    with parcel.pack() as packed:
        archive = io.BytesIO(packed.read())
    kept.put("a", archive)
    (kept.folder / "left by a crash").mkdir()
    with kept.hold("a"):
        for key in "bcde":
            kept.put(key, archive)
    assert sorted(path.name for path in kept.folder.iterdir() if path.is_dir()) == ["a", "d", "e"]
    with pytest.raises(node_cache.MissingBundle):
        kept.hold("b")
    before = parcel.key()
    Path("t/solution/solve.sh").chmod(0o755)
    assert parcel.key() != before

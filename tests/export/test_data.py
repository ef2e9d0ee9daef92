"""The `sft`, `dpo` and `atropos` exports, and Atropos' own server."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from shellcamp import InputError, Message, ShellcampError
from shellcamp.export.export import export
from shellcamp.formats.chat_data import read_conversations
from tests.support.chat_server import call
from tests.support.evaluation import evaluate
from tests.support.processes import cli
from tests.support.rollouts import ADD, ASK, BASH, calling, store, turn
from tests.support.tasks import write_task


def rows(format, run="out", **options):
    Path("rows.jsonl").unlink(missing_ok=True)
    export(run, format, "rows.jsonl", **options)
    return [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]


def said(messages):
    return " ".join(each["content"] for each in messages if each["role"] == "assistant")


def test_sft_takes_the_best_distinct_honest_attempts():
    cheat, slow = {"tampering": ("conftest.py",)}, {"stop": "max_turns"}
    store([(0.5, "half"), (1, "slow", slow), (None, "lost"), (1, "cheat", cheat), (1, "good"), (1, "good")])
    store([(0, "bad"), (1, calling(BASH, '{"command": '))], task="u")
    assert [said(row["messages"]) for row in rows("sft")] == ["good", "slow"]
    assert [said(row["messages"]) for row in rows("sft", per_task=1, min_reward=0)] == ["good", "bad"]
    result = export("out", "sft", "all.jsonl", min_reward=-1)
    assert (result.rollouts, result.exported, result.errors, result.rows) == (8, 4, 1, 4)
    assert result.dropped["tampered with the tests"] == 1


def test_half_a_surrogate_pair_is_replaced_wherever_it_stands():
    store([(1, calling(ADD, {"n": [1, "a\ud83d", {"b": "\udc00"}]}))])
    (row,) = rows("sft")
    assert '[1, "a?", {"b": "?"}]' in json.dumps(row)


def test_no_row_to_imitate_holds_a_reply_that_is_empty_or_was_cut_short():
    copy = Message(role="assistant", content="the the")
    late_cut = [turn("a"), turn("the the", 0, truncated=True), turn("b", 1)]
    copied_cut = [turn("the the", truncated=True), turn("c", None, Message(role="user"), copy, ASK)]
    whole = [turn("long"), turn("but", 0), turn("quite", 1), turn("whole", 2)]
    store([(1, late_cut), (1, [turn(""), turn("d", 0)]), (1, copied_cut), (1, whole), (0, late_cut[:2])])
    assert [said(row["messages"]) for row in rows("sft")] == ["long but quite whole", "a"]
    assert rows("sft")[1]["messages"][-1] == {"role": "assistant", "content": "a"}
    (pair,) = rows("dpo")
    assert (said(pair["chosen"]), said(pair["rejected"])) == ("long but quite whole", "a the the")


@pytest.mark.parametrize("name", ["a.jsonl", "a.PARQUET"])
def test_our_reader_gets_back_every_branch_with_each_reply_trained_once(name):
    other = Message(role="user", content="Sum it up.")
    store(
        [
            (
                1,
                [
                    turn("a"),
                    turn("b", 0),
                    turn("summary", 0, other, aside=True),
                    turn("cut", 1, truncated=True),
                ],
            )
        ]
    )
    store([(1, turns := calling(ADD, {"n": None, "m": [1.5]}, reasoning="Hm."))], task="u")
    export("out", "sft", name)
    first, second, third = read_conversations(Path(name))
    assert [each.content for each in first.messages[1::2]] == ["a", "b"] and not first.untrained
    assert [each.content for each in second.messages[1::2]] == ["a", "summary"] and second.untrained == {1}
    assert third.messages == [each for one in turns for each in (*one.messages, one.reply)]
    assert third.tools == (ADD,)


def test_dpo_pairs_within_a_task_by_a_margin():
    aside = [turn("echo good"), turn("a sub-call", None, Message(role="user", content="?"), aside=True)]
    store([(0.7, aside), (0.2, "echo bad"), (None, "lost"), (0.6, "echo fair"), (0.5, "echo poor")])
    store(
        [(1, calling(BASH, {"command": "ls"}, "x")), (0, calling(BASH, {"command": "ls"}, "y"))], task="flaky"
    )
    store([(1, "cheat", {"tampering": ("x",)}), (0.1, "honest")], task="u")
    store([(1, "a"), (0, [turn("b", None, Message(role="user", content="Other."))])], task="v")
    store([(1, [turn("a"), turn("b", None, Message(role="user", content="Again."))]), (0, "c")], task="w")
    pairs = [(said(row["chosen"]), said(row["rejected"])) for row in rows("dpo")]
    assert pairs == [("echo good", "echo bad"), ("echo fair", "echo poor"), ("honest", "cheat")]
    assert len(rows("dpo", per_task=1)) == len(rows("dpo", min_reward=0.6)) == 2
    (row,) = rows("dpo", margin=0.5)
    assert row["prompt"] == [{"role": "user", "content": "Go on."}]
    assert (row["chosen_reward"], row["rejected_reward"]) == (0.7, 0.2)


def test_atropos_labels_only_what_was_sampled_and_only_once():
    tree = [turn("a", ids=4), turn("b", 0, ids=5), turn("c", 0, ids=6)]
    store([(1, tree), (None, "lost"), (1, "cheat", {"tampering": ("x",)})])
    store([(0, "a"), (0, "b")], task="flat")
    (group,) = rows("atropos")
    assert group["tokens"] == [[1, 2, 4, 1, 2, 5], [1, 2, 4, 1, 2, 6], [1, 2, 7]]
    assert group["masks"] == [[-100, -100, 4, -100, -100, 5], [-100] * 5 + [6], [-100, -100, 7]]
    assert group["inference_logprobs"] == [[1, 1, -0.5, 1, 1, -0.625], [1] * 5 + [-0.75], [1, 1, -0.875]]
    assert (group["scores"], group["generation_params"]) == ([1, 1, 0], {"temperature": 0.7})
    assert len(rows("atropos", keep_flat=True)) == 2


def test_a_run_gives_its_training_rollouts_and_its_evaluation_a_warning(caplog):
    store([], "run", kind="run")
    store([(1, "held out")], "run/eval/base")
    with pytest.raises(InputError, match=r"no training rollouts .* run/eval/base"):
        rows("sft", "run")
    store([(1, [turn("solution", logprobs=())])], "run", stage="sft")
    for group in (3, 10):
        store([(1, f"won {group}"), (0, "lost")], "run", stage="rl", group=group)
    assert {said(row["messages"]) for row in rows("sft", "run")} == {"solution", "won 3", "won 10"}
    assert len(rows("sft", "run/rl")) == len(rows("atropos", "run")) == 2 and "held-out" not in caplog.text
    assert export("run/eval/base", "sft", "held.jsonl").held_out and "held-out" in caplog.text


def test_nothing_is_overwritten_and_nothing_is_left_behind():
    store([(1, "a"), (0.5, "b")])
    for name in ("a.jsonl", "a.parquet"):
        assert export("out", "sft", name) == export("out", "sft", name)
        before = Path(name).read_bytes()
        with pytest.raises(InputError, match="exists, and differs"):
            export("out", "sft", name, min_reward=0)
        assert Path(name).read_bytes() == before
    with pytest.raises(InputError, match="nothing to export: dropped 2 of 2: scored below --min-reward 2"):
        export("out", "sft", "new/b.jsonl", min_reward=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "a.parquet", "out"]


@pytest.mark.parametrize(
    ("format", "out", "options", "message"),
    [
        ("sfd", "a.jsonl", {}, "did you mean 'sft'"),
        ("sft", "a.jsonl", {"margin": 0}, "--margin is for --format dpo"),
        ("atif", "a", {"per_task": 1}, "--per-task is for --format sft and dpo"),
        ("dpo", "a.jsonl", {"margin": -1}, "0 or more"),
        ("sft", "a.jsonl", {"min_reward": float("nan")}, "finite"),
        ("sft", "a.csv", {}, "end the name in"),
        ("atropos", "a.parquet", {}, "end the name in .jsonl$"),
        ("sft", "out", {}, "is a folder"),
        ("sft", "out/run.json", {}, "exists, and differs"),
        ("sft", "out/run.json/a.jsonl", {}, "cannot be written"),
        ("sft", "out/rollouts/a.json", {}, "kept there"),
        ("sft", "http://127.0.0.1", {}, "only --format atropos"),
        ("atropos", "ftp://127.0.0.1", {}, "is no address"),
        ("model", "m", {}, "trains nothing"),
    ],
)
def test_bad_input(format, out, options, message):
    with pytest.raises(InputError, match=message):
        export(store([(1, "a"), (0, "b")]), format, out, **options)


@pytest.mark.slow
def test_a_chat_servers_rollouts_from_the_command_line_without_torch(server):
    server.script = [call("touch done\nsubmit"), call("submit")]
    settings = {"model__name": "m", "model__base_url": server.url, "rollout__concurrency": 1}
    evaluate(write_task("t"), "bash", eval__attempts=2, **settings)
    script = "import sys; sys.modules['torch'] = None; from shellcamp.cli.main import main; main()"
    command = [sys.executable, "-c", script, "export", "out", "--format=dpo", "--out=a.jsonl", "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"] == 1
    pair = json.loads(Path("a.jsonl").read_text())
    assert (pair["prompt"], pair["tools"]) == (server.requests[0]["messages"], server.requests[0]["tools"])
    refused = cli("export", "out", "--format", "atropos", "--out", "b.jsonl")
    assert refused.returncode == 2 and "token ids" in refused.stderr


@pytest.fixture
def atropos(peers_python):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [peers_python, "-m", "uvicorn", "atroposlib.api.server:app", "--fd", str(listener.fileno())]
        with (
            subprocess.Popen([*command, "--log-level", "error"], pass_fds=[listener.fileno()]) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as client,
        ):
            yield client
            process.kill()


@pytest.mark.heavy
def test_atropos_own_server_returns_our_groups_in_a_batch(atropos):
    url = str(atropos.base_url)
    for task in "ab":
        store([(n % 2, [turn("a", ids=3 + n), turn("b", 0)]) for n in range(4)], task=task)
    with pytest.raises(ShellcampError, match="no trainer has registered"):
        export("out", "atropos", url)
    names = dict.fromkeys(("wandb_group", "wandb_project", "checkpoint_dir"), "x")
    steps = {"save_checkpoint_interval": 1, "starting_step": 0, "num_steps": 9}
    atropos.post("/register", json=names | steps | {"batch_size": 8, "max_token_len": 6}).raise_for_status()

    assert export("out", "atropos", url).rows == 2  # The trainer has not asked for a batch yet.
    batch = atropos.get("/batch").json()["batch"]
    assert [
        {key: got[key] for key in sent} for got, sent in zip(batch, rows("atropos"), strict=True)
    ] == rows("atropos")

    too_long = [turn("a"), turn("b", 0), turn("c", 1)]
    store([(n, "a") for n in range(9)] + [(1, too_long)], "odd", task="nine")
    store([(1, "a"), (0, "b"), (None, "lost")], "odd", task="two")
    store([(n, "a") for n in range(5)], "odd", task="five")
    with pytest.raises(InputError, match="does not divide the trainer's batch of 8"):
        export("odd", "atropos", url, group_size=3)
    result = export("odd", "atropos", url + "/")
    assert (result.rows, result.exported, result.errors) == (3, 12, 1)
    batch = atropos.get("/batch").json()["batch"]
    assert [(each["scores"], each["env_id"]) for each in batch] == [([0, 1, 2, 4], 0), ([0, 2, 4, 6], 0)]
    assert atropos.get("/status").json() == {"current_step": 2, "queue_size": 1}


def test_a_server_that_is_not_atropos(server):
    with pytest.raises(ShellcampError, match="/info answered 200 with 'hello'") as caught:
        export(store([(1, "a"), (0, "b")]), "atropos", server.url.replace("//", "//me:secret@"))
    assert "secret" not in str(caught.value) and not server.requests

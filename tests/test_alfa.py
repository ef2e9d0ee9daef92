"""InterCode-ALFA's layout and the grading by effect, with requests that were written for these tests."""

import json
from pathlib import Path

import pytest
from support import call, evaluate, stored

from shellcamp import load_tasks
from shellcamp.evals.paper_rule import paper_score
from shellcamp.tasks import alfa

SETUP = "mkdir /box; printf 'b\\na\\n' > /box/list; echo old > /box/note; mkdir /box/empty"


def write_checkout(*golds):
    rows = [{"query": f"Do {first}", "gold": first, "gold2": second} for first, second in golds]
    files = {
        "datasets/nl2bash_fs_9.json": json.dumps(rows),
        "docker/nl2bash9.Dockerfile": "FROM base:1\nCOPY ./setup.sh /\nRUN sh /setup.sh\n",
        "docker/setup.sh": SETUP,
    }
    for name, text in files.items():
        file = Path("checkout/src/icalfa/assets", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return "checkout"


def play(server, native, golds, command):
    server.script = [call(command)]
    evaluate(write_checkout(golds), "bash", model__name="m", model__base_url=server.url, **native)
    (rollout,) = stored("out")
    return rollout


@pytest.mark.parametrize(
    ("golds", "command", "reward"),
    [
        (("sort /box/list", ""), "echo a b", 1),
        (("sort /box/list", ""), "cat /box/list", 0),
        (("sort /box/list", "wc -l /box/list"), "wc -l /box/list", 1),
        (("sort /box/list", ""), "sort /box/list; rmdir /box/empty", 0),
        (("sort /box/list", ""), "sed -i s/x/y/ /box/note; sort /box/list", 1),
        (("echo new > /box/note", ""), "sed -i s/old/new/ /box/note", 1),
        (("echo new > /box/note", ""), "echo now > /box/note", 0),
        (("chmod 600 /box/note", ""), "chmod 640 /box/note", 0),
        (("ln -s note /box/link", ""), "ln -s list /box/link", 0),
        (("rm /box/note", "touch /box/note"), "true", 0),
        (("rm /box/note", ""), "rm /box/note /usr/bin/find", 0),
        (("touch /box/note", "cat /nowhere"), "true", None),
    ],
)
def test_a_command_must_have_the_effect_of_a_gold_command(server, native, golds, command, reward):
    rollout = play(server, native, golds, command)
    assert (rollout.reward, len(rollout.turns)) == (reward, 1)


def test_the_oracle_leaves_nothing_of_its_own_behind(native):
    checkout = write_checkout(("ls -a /", ""), ("mv /box/note /box/empty", ""))
    assert len(load_tasks(f"{checkout}@all")) == 2
    assert evaluate(checkout, "oracle", "oracle", **native).mean == 1
    assert evaluate(checkout, "nop", "nop", **native).mean == 0


def test_the_papers_rule_is_laxer_and_is_only_computed_afterwards(server, native, monkeypatch):
    from shellcamp.engine import embedding

    monkeypatch.setattr(alfa, "_LAX_STATE", "ls /box")  # The image has no git.
    golds = ["cat /box/list", "sort /box/list", "echo hello", "cat /box/list; rm /box/note", "true"]
    server.script = [call("cat /box/list")]
    checkout = write_checkout(*((gold, "") for gold in golds))
    report = evaluate(f"{checkout}@all", "bash", model__name="m", model__base_url=server.url, **native)
    assert [row.reward for row in report.rollouts] == [1, 0, 0, 0, None]

    def same_words(model, pairs):
        return [float(set(ours.split()) == set(theirs.split())) for ours, theirs in pairs]

    monkeypatch.setattr(embedding, "similarities", same_words)
    assert paper_score(report.path).mean == 2 / 5


def test_a_text_is_most_similar_to_itself(tmp_path):
    import transformers
    from tiny_models import make_tokenizer

    from shellcamp.engine.embedding import similarities

    tokenizer = make_tokenizer()
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=1.0, **shape)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    same, other = similarities(str(tmp_path), [("a file", "a file"), ("a file", "the folder")])
    assert same == pytest.approx(1, abs=1e-5) and other < same - 1e-3

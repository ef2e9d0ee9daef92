"""InterCode-ALFA's layout and the grading by effect, with requests that were written for these tests."""

import json

import pytest

from shellcamp import load_tasks
from shellcamp.evals.paper_rule import paper_score
from shellcamp.tasks import alfa
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.files import write_files

pytestmark = pytest.mark.heavy

SETUP = "mkdir /box; printf 'b\\na\\n' > /box/list; echo old > /box/note; mkdir /box/empty"


def write_checkout(*golds):
    rows = [{"query": f"Do {first}", "gold": first, "gold2": second} for first, second in golds]
    files = {
        "datasets/nl2bash_fs_9.json": json.dumps(rows),
        "docker/nl2bash9.Dockerfile": "FROM base:1\nCOPY ./setup.sh /\nRUN sh /setup.sh\n",
        "docker/setup.sh": SETUP,
    }
    write_files("checkout/src/icalfa/assets", files)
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

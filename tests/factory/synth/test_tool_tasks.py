"""`tasks synth --kind tools`, over HTTP and in real sandboxes."""

import json
import tomllib
from pathlib import Path

import pytest

from shellcamp import InputError
from shellcamp.factory.audit import evidence
from shellcamp.factory.synth import methods
from shellcamp.factory.synth.command import parse_bands, refuse_other_kinds_options
from shellcamp.factory.synth.tool_family import ToolSynthSettings, synthesize_tools
from shellcamp.tasks.discover import load_tasks
from tests.support.lockers import module
from tests.support.processes import cli
from tests.support.replies import DECLINED, FILTERED, all_heard, asked, recipe_for, says, script

DRAFT = {
    "domain": "../Locker Room",
    "description": "Rent a locker.",
    "instruction": "Rent one to ops.",
    "module": module(),
    "db": {"holders": []},
    "gold": [{"tool": "rent", "arguments": {"holder": "ops"}}],
}
HARDER = DRAFT | {"instruction": "Rent one to the team on call.", "db": {}}
RENT = {"id": "c", "type": "function", "function": {"name": "rent", "arguments": '{"holder": "ops"}'}}
FAILS = [{"content": "I give up."}]
PASSES = [{"content": None, "tool_calls": [RENT]}, {"content": "Done."}]
ONE_BY_ONE = {"rollout__concurrency": 1, "rollout__retries": 0}


def synth(server, *replies, **order):
    script(server, *replies)
    given = ToolSynthSettings(**{"count": 1, "tiers": 1, "attempts": 1} | order)
    made = synthesize_tools(Path("made"), recipe_for(server, **ONE_BY_ONE), given, concurrency=1)
    assert all_heard(server)
    return made


@pytest.mark.heavy
def test_a_family_grows_while_its_tiers_are_valid_and_in_their_bands(server):
    seeded = says(**HARDER | {"db_script": 'print(\'{"opened": "%d"}\' % (6 * 7))'})
    # An attempt that gets no verdict is no failure, or tier 0 would be out of its band.
    first = [says(**DRAFT | {"module": module("True")}), says(**DRAFT), *PASSES, FILTERED]
    second = [says(**DRAFT), says(**HARDER | {"db_script": "1 / 0"}), seeded, *PASSES, *PASSES]
    script(server, *first, *second, seeded, *PASSES, *FAILS, *[DECLINED] * 3)
    arguments = [
        "made",
        "--kind",
        "Tools",
        "--count",
        1,
        "-k",
        2,
        "--band",
        "1=.4-.6",
        "--tiers",
        3,
        "--json",
    ]
    arguments += ["--model", "scripted", "--base-url", server.url, "--solver", "small"]
    done = cli("tasks", "synth", *arguments, "--set", "rollout.concurrency=1", "--set", "rollout.retries=0")
    assert done.returncode == 0, done.stderr
    made = json.loads(done.stdout)
    results = [(each["result"], each["repairs"], each["rate"]) for each in made["tasks"]]
    assert results == [("kept", 1, 1), ("kept", 2, 0.5), ("unanswered", 0, None)] and all_heard(server)
    assert [request["model"] for request in server.requests[1:3]] == ["scripted", "small"]
    for index, reason in {1: "untouched database", 6: "same task", 7: "ZeroDivision", 12: "too easy"}.items():
        assert reason in asked(server, index)

    tasks = load_tasks("made")
    assert [task.name for task in tasks] == ["locker_room_0_0_t0", "locker_room_0_0_t1"]
    assert {(task.family, evidence.check(task).audit.status) for task in tasks} == {
        ("locker_room_0_0", "sound")
    }
    metadata = tomllib.loads((tasks[1].path / "task.toml").read_text())["metadata"]
    assert (metadata["parent"], metadata["tier"]) == (tasks[0].name, 1)
    assert metadata["pass_rates"] == [{"solver": "tools", "model": "small", "k": 2, "value": 0.5}]
    assert all(name in asked(server, 5) for name in metadata["difficulty_methods"])
    assert json.loads((tasks[1].path / "db.json").read_text()) == {"opened": "42"}

    order = {"tiers": 3, "attempts": 2, "bands": parse_bands(["1=.4-.6"])}
    again = synth(server, solver="small", **order)
    assert (again.counts, again.tokens) == (made["counts"], made["tokens"])
    with pytest.raises(InputError, match="solver was 'small'"):
        synth(server, **order)


@pytest.mark.heavy
def test_the_budget_and_the_retries_are_bounds_that_a_later_run_may_raise(server):
    assert synth(server, budget=100).counts == {"unfinished": 1}
    made = synth(server, says(**DRAFT), *FAILS, repairs=0)
    assert made.tasks[0].result == "rejected" and "too hard" in made.tasks[0].reasons[0]
    assert synth(server, says(**DRAFT), FILTERED).counts == {"blocked": 1}
    assert "I give up." in asked(server, 0)
    spent = synth(server, budget=made.tokens)
    assert spent.counts == {"unfinished": 1} and "raise --budget" in spent.stopped
    assert synth(server, *PASSES).counts == {"kept": 1}


def test_options_that_cannot_work_are_refused(server):
    with pytest.raises(InputError, match=r"tier 1's band of 0\.6 to 0\.8 holds no rate"):
        synth(server, tiers=2)
    for text in ("5=0-1", "1=0.9-0.1", "1=20-40", "1"):
        with pytest.raises(InputError, match="as in 2="):
            parse_bands([text])
    with pytest.raises(InputError, match="--solver-url is for --kind tools"):
        refuse_other_kinds_options("terminal", {"terminal": {}, "tools": {"solver_url": "x"}})
    drawn = [name for tier in range(5) for name in methods.methods(0, 3, tier)]
    assert len(set(drawn)) == 8 and set(drawn) < set(methods.METHODS)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "option", "value", "owner"),
    [
        ("terminal", "--tiers", 0, "tools"),
        ("terminal", "--solver", "", "tools"),
        ("tools", "--base-image", "", "terminal"),
    ],
)
def test_another_kinds_option_is_refused_even_if_zero_or_empty(server, kind, option, value, owner):
    model = ["--model", "scripted", "--base-url", server.url]
    done = cli("tasks", "synth", "made", "--kind", kind, option, value, *model)
    assert done.returncode == 2 and f"{option} is for --kind {owner}" in done.stderr
    assert not server.requests and not Path("made").exists()

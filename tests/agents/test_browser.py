"""The browser agent, the miniwob recipe, and verdicts by family. test_miniwob.py has the real browser."""

import ast
import json
import random
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, Message, Result, Tool, load_recipe
from shellcamp.agents.browser import BrowserAgent, read_action, shorten
from shellcamp.evals.facets import facets
from shellcamp.recipe import AgentSettings
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import TaskEntry
from tests.support.evaluation import evaluate, stored
from tests.support.processes import cli
from tests.support.tasks import write_task

TREE = """\
RootWebArea 'Form', focused, url='file:///home/me/form.html'
\t[4] paragraph ''
\t\tStaticText 'Your name:'
\t\t\tInlineTextBox 'Your name:'
\t[7] textbox '' value='Bo, checked', focused
\t\tStaticText 'Bo, checked'
\t[8] LabelText ''
\t\t[9] checkbox "it's", checked='true'
\t\tStaticText "it's"
\t[a12] link 'More', url='file:///home/me/form.html#more', selected=False
\tInlineTextBox ''
"""


def test_a_tree_becomes_a_list_and_other_lines_stay():
    assert shorten(f"{TREE}Submit\nSay 'hi', twice.").splitlines() == [
        "Your name:",
        "textbox value='Bo, checked': click('7')",
        "checkbox \"it's\", checked='true': click('9')",
        "link 'More': click('a12')",
        "Submit",
        "Say 'hi', twice.",
    ]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ('I will `click("12")`, then click(13)', "click('12')"),
        ("hover( a7 )", "hover('a7')"),
        (r"fill(7, 'it\'s \d')", r"""fill('7', "it's \\d")"""),
        ("goto('file:///etc/passwd'); click('1'); upload_file('1', 'key')", "click('1')"),
        ("goto('file:///etc/passwd')", None),
        ("mouse_click(1)", None),
        ("click(open('x').read())", None),
        (r"fill('7', '\N{no such name}')", None),
        ("", None),
    ],
)
def test_only_the_first_allowed_action_is_sent(reply, action):
    assert read_action(reply) == action


def test_any_text_stays_one_argument():
    rng = random.Random(0)
    pieces = ["'", '"', "'''", "\\", "\n", "\t", ")", "#", "\0", "é", "goto('file:///')", "click('1')"]
    for _ in range(500):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 6)))
        call = ast.parse(read_action(f"fill('7', {text!r}) {text}"), mode="eval").body
        assert (call.func.id, [each.value for each in call.args]) == ("fill", ["7", text])


async def test_an_episode_with_a_slip_and_two_steps():
    replies, seen, sent = iter(["Hm.", "fill('7', 'Al')", "click('9')"]), [], []

    class Both:
        instruction = f"{TREE}Sign."
        tools = (Tool(name="step", description="", parameters={"properties": {"action_str": {}}}),)

        async def reply(self, messages, tools):
            seen.append(messages[-1].content)
            return Message(role="assistant", content=next(replies))

        async def call(self, tool, arguments, timeout):
            sent.append(arguments["action_str"])
            return Result(output="\t[9] button 'Go'\n\t\tInlineTextBox 'Go'", finished=len(sent) == 2)

    assert await BrowserAgent(AgentSettings()).run(Both(), Both()) == "submitted"
    assert sent == ["fill('7', 'Al')", "click('9')"]
    assert seen[0].endswith("click('a12')\nSign.") and seen[1].startswith("Format error")
    assert seen[2] == "button 'Go': click('9')"


@pytest.mark.heavy
def test_other_kinds_of_task_are_refused(server):
    with pytest.raises(InputError, match="needs a BrowserGym server"):
        evaluate(write_task("t"), "browser", model__name="m", model__base_url=server.url)


@pytest.mark.slow
def test_the_recipe_plans_without_a_server_and_checks_each_task():
    found = json.loads(cli("run", "miniwob", "--dry-run", "--json").stdout)
    assert (found["stages"], found["tasks"]["held_out"]) == (["base", "rl"], 200)
    for name, family in load_recipe("miniwob").tasks.openenv.families.items():
        assert (family.reset, family.expect) == ({"task_name": name}, {"url": f"/{name}.html"})


def test_a_servers_tasks_are_reported_by_family():
    tasks = {f"{name}/0": TaskEntry(family=name, digest="", kind="openenv") for name in "ab"}
    assert facets(tasks) == {"family": {"a": {"a/0"}, "b": {"b/0"}}}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("size", "verdicts"),
    [(10, {"a": "pass", "b": "inconclusive"}), pytest.param(9, {}, marks=pytest.mark.slow)],
)
def test_a_few_large_families_are_gated_apart(size, verdicts):
    rows = [f"{family}{n},{family},Say {family}{n}.,x\n" for family in "ab" for n in range(size)]
    Path("set.csv").write_text("id,family,question,answer\n" + "".join(rows))
    for out in ("before", "after"):
        evaluate("set.csv", "nop", out)
    for rollout in stored("after"):
        if rollout.key.task.startswith("a"):
            RolloutStore(Path("after/rollouts")).put(rollout.model_copy(update={"reward": 1.0}))
    families = shellcamp.compare("before", "after").families
    assert {name: each.verdict for name, each in families.items()} == verdicts
    assert all((each.tasks, each.unpaired) == (size, 0) for each in families.values())
    assert ("  a: 0.000 -> 1.000" in cli("compare", "before", "after").stdout) == bool(verdicts)

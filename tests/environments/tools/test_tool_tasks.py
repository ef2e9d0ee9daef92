"""Tool tasks are read, played in a sandbox, and graded by their database."""

import asyncio
import json
import random
import sys
from pathlib import Path

import pytest

import shellcamp
from shellcamp.core.errors import InputError, SandboxError, SetupError, VerifierError
from shellcamp.core.task import PYTHON_IMAGE
from shellcamp.environments.maker import Environments
from shellcamp.environments.tools.environment import ToolEnvironment, takes_only_data
from shellcamp.environments.tools.general_agent.signatures import split_docstring
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.base import BaseSandbox
from shellcamp.tasks.discover import load_tasks
from tests.support.evaluation import evaluate, stored
from tests.support.shop import GOLD, VERIFY, write_tool_task
from tests.support.tasks import write_task


@pytest.fixture
async def make():
    shared, made = Environments(SandboxSettings(images={"*": "host"})), []

    def make(seconds=60, **parts):
        (task,) = load_tasks(write_tool_task(f"t{len(made)}", **parts))
        limits = task.limits.model_copy(update={"verifier_seconds": seconds})
        made.append(ToolEnvironment(task.model_copy(update={"limits": limits}), shared))
        return made[-1]

    yield make
    for each in made:
        await each.close()


async def calculate(environment, expression, **options):
    return await environment.call("calculate", {"expression": expression}, **options)


async def scores(environment, *calls):
    await environment.start()
    for call in calls:
        await environment.call(*call)
    return {score.name: score.value for score in await environment.grade()}


def test_families_tiers_and_metadata():
    rates = [{"model": "m", "value": 0.5}]
    for name, metadata in {
        "shop_t0": {"tier": 0, "parent": "", "pass_rates": rates, "description": "long"},
        "shop_t2": {"name": "shop_t0", "parent": "shop_t1", "difficulty_methods": ["larger_db"]},
        "shop_t2_backup": {"name": "shop_t2", "tier": 1},
        "renamed_t4": {"parent": "shop_t3"},
        "root": {},
        "child": {"parent": "root"},
        "grandchild": {"parent": "child"},
        "hen": {"parent": "egg"},
        "egg": {"parent": "hen"},
        "own_t1": {"family": "chosen"},
    }.items():
        write_tool_task(f"set/{name}", metadata=metadata)
    write_task("set/terminal", files={"tools.py": "", "db.json": "{}"})
    tasks = {task.name: task for task in load_tasks("set")}
    assert tasks.pop("terminal").kind == "terminal"
    assert {task.kind for task in tasks.values()} == {"tools"}
    assert {name: (task.family, task.metadata["tier"]) for name, task in tasks.items()} == {
        "shop_t0": ("shop", 0),
        "shop_t2": ("shop", 2),
        "shop_t2_backup": ("shop", 1),
        "renamed_t4": ("shop", 4),
        "root": ("root", 0),
        "child": ("root", 0),
        "grandchild": ("root", 0),
        "hen": ("egg", 0),
        "egg": ("egg", 0),
        "own_t1": ("chosen", 1),
    }
    assert tasks["shop_t0"].metadata == {"tier": 0, "difficulty_methods": []}
    assert tasks["shop_t2"].metadata["difficulty_methods"] == ["larger_db"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"gold.json": None}, "gold.json: missing"),
        ({"gold.json": "[["}, "gold.json: not valid JSON"),
        ({"gold.json": '[["add"]]'}, 'call 1 is ["add"]'),
        ({"instruction.md": "\n"}, "instruction.md: empty"),
        ({"db.json": " " * (9 << 20)}, "db.json: larger than the limit"),
        ({"task.toml": '[metadata]\ntier = "hard"'}, "metadata.tier = 'hard'"),
    ],
)
def test_a_broken_task_is_refused_by_name(files, message):
    assert message in load_tasks(write_tool_task(files=files))[0].refusal


def test_a_terminal_task_cannot_ask_for_the_hosts_programs():
    (task,) = load_tasks(write_task("t", config={"environment": {"docker_image": PYTHON_IMAGE}}))
    assert "is reserved" in task.refusal


def test_no_word_of_a_docstring_is_lost():
    draw = random.Random(0)
    shapes = ["{}", "", "Args:", "    a: {}", "    b (int): {}", "        {}", "    gone: {}", "Note: {}"]
    for _ in range(300):
        text = "\n".join(draw.choice(shapes).format(f"w{index}.") for index in range(draw.randrange(12)))
        description, notes = split_docstring(text, ["a", "b"])
        kept = " ".join([description, *notes.values()]).split()
        assert sorted(word for word in kept if "." in word) == sorted(w for w in text.split() if "." in w)


@pytest.mark.heavy
async def test_schemas_come_from_signatures_and_docstrings(make):
    await (environment := make()).start()
    add, other = environment.tools
    assert (add.name, add.description) == ("add", "Put something in stock.\n\nReturns:\n    The new row.")
    assert add.parameters == {
        "type": "object",
        "properties": {
            "name": {"type": "string", "description": "What it is, in full."},
            "count": {"type": "integer", "description": "How many.", "default": 1},
        },
        "required": ["name"],
    }
    assert other.parameters["properties"]["mode"]["enum"] == ["a", "b"]
    assert other.parameters["properties"]["rows"]["anyOf"][0]["items"] == {"$ref": "#/$defs/Item"}
    assert other.parameters["$defs"]["Item"]["required"] == ["name"]


ODD = """
import enum, typing
Size, SEEN = enum.Enum("Size", {"BIG": "big"}), []

class TaskTools(TaskTools):
    @tool
    async def add(self, name, most: float = float("inf"), then: typing.Callable = None, **more):
        SEEN.append(name)
        return {datetime.date(2020, 1, 2): [Size.BIG, (n for n in [1]), {"a": 1}.keys(), more]}

async def verify(db):
    return "nut" in SEEN
"""


@pytest.mark.heavy
async def test_odd_tools_work_and_verify_does_not_count_the_gold_calls_as_the_agents(make):
    await (environment := make(verify=ODD)).start()
    schema = environment.tools[0].parameters
    assert (schema["properties"]["most"]["default"], schema["additionalProperties"]) == ("Infinity", True)
    result = await environment.call("add", {"name": "pin", "most": "Infinity", "b": 2})
    assert json.loads(result.output) == {"2020-01-02": ["big", [1], ["a"], {"b": 2}]}
    assert [score.value for score in await environment.grade()] == [0, None, 0]


@pytest.mark.heavy
async def test_a_bad_call_is_an_observation_and_the_work_goes_on(make):
    await (environment := make()).start()
    assert (
        await environment.call("add", {"name": "nüt", "count": "2"})
    ).output == '{"name": "nüt", "count": 2}'
    for name, arguments, message in [
        *((name, {}, "The tools are: add, calculate") for name in ("sell", "secret", "__init__", "verify")),
        ("add", {}, "name is missing"),
        ("add", {"name": "x", "self": 1}, "there is no argument 'self'"),
        ("add", {"name": "x", "count": "many"}, "count: Input should be a valid integer"),
        ("add", {"name": object()}, "must be a JSON object"),
        ("add", {"name": "half done", "count": -1}, "ValueError: too few"),
        ("calculate", {"expression": "1", "rows": [{}]}, "rows.0.name: Field required"),
        ("calculate", {"expression": "input()"}, "EOFError"),
        ("calculate", {"expression": "__import__('sys').exit(3)"}, "SystemExit: 3"),
        ("calculate", {"expression": "'x' * 9_000_000"}, "more than 8,388,608 characters"),
        ("calculate", {"expression": "self.db.items.clear(), os._exit(7)"}, "ended with status 7"),
    ]:
        result = await environment.call(name, arguments)
        assert (result.exit_code, message in result.output) == (1, True), result.output
    hung = await calculate(environment, "self.db.items.clear(), time.sleep(99)", timeout=0.2)
    assert hung.timed_out
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(calculate(environment, "self.db.items.clear(), time.sleep(99)"), 0.3)
    assert json.loads((await calculate(environment, "'é' * 600_000")).output) == "é" * 600_000
    names = await asyncio.gather(*(calculate(environment, f"self.db.items[{n}].name") for n in range(3)))
    assert [json.loads(each.output) for each in names] == ["bolt", "nüt", "half done"]


@pytest.mark.heavy
async def test_a_sandbox_ended_from_outside_is_the_hosts_fault(make):
    await (environment := make()).start()
    await environment._process._sandbox._connection.close()
    with pytest.raises(SandboxError):
        await environment.call(*GOLD[0])


@pytest.mark.heavy
async def test_the_reward_is_the_better_of_hash_and_verify(make):
    assert await scores(make(), *GOLD) == {"reward": 1, "db_hash": 1, "verify": 1}
    assert await scores(make(), ("add", {"name": "nut"})) == {"reward": 1, "db_hash": 0, "verify": 1}
    assert await scores(make(), ("add", {"name": "pin"})) == {"reward": 0, "db_hash": 0, "verify": 0}
    assert await scores(make(verify="verify = lambda db: 0"), *GOLD) == {
        "reward": 1,
        "db_hash": 1,
        "verify": 0,
    }
    assert await scores(make(verify="")) == {"reward": 0, "db_hash": 0, "verify": None}
    assert await scores(make(gold=[])) == {"reward": 0, "db_hash": None, "verify": 0}


@pytest.mark.heavy
async def test_a_failure_to_score_is_an_error_unless_the_agent_caused_it(make):
    zero, pin = {"reward": 0, "db_hash": 0, "verify": 0}, ("add", {"name": "pin"})
    for fault in ("1 / 0", "os._exit(0)", "float('nan')", "time.sleep(99)"):
        verify = f"verify = lambda db: {fault} if len(db.items) > 1 else 0"
        assert await scores(make(verify=verify, seconds=1 if "sleep" in fault else 60), pin) == zero
    assert await scores(make(), ("calculate", {"expression": "self.db.items.append(3)"})) == zero
    broken = "verify = lambda db: 1 / 0"
    assert await scores(make(verify=broken), *GOLD) == {"reward": 1, "db_hash": 1, "verify": None}
    for parts, error, message in [
        ({"verify": broken}, VerifierError, "untouched database: ZeroDivisionError"),
        ({"gold": [["add", {}]]}, VerifierError, r"gold call 1 \(add\) failed"),
        ({"gold": [], "verify": ""}, VerifierError, "change nothing"),
        ({"verify": "import pandas"}, SetupError, "No module named 'pandas'"),
        ({"verify": "def"}, SetupError, "SyntaxError.*tools.py, line"),
        ({"files": {"db.json": '{"items": 3}'}}, SetupError, "valid list"),
    ]:
        with pytest.raises(error, match=message):
            await scores(make(**parts), pin)


@pytest.mark.heavy
async def test_a_tool_that_evaluates_finds_no_gold_and_cannot_change_the_verdict(make):
    verify = VERIFY + "LIMIT = Path(__file__).with_name('limit.txt').read_text()\nUNUSED = 'gold.json'\n"
    await (environment := make(verify=verify, files={"limit.txt": "5", "solve.py": ""})).start()
    assert (await calculate(environment, "os.listdir(), LIMIT")).output == '[["limit.txt"], "5"]'
    held = (
        "[1 for each in __import__('gc').get_objects() if type(each) is dict and each.get('count') == 31337]"
    )
    assert (await calculate(environment, held)).output == "[]"
    assert not (await calculate(environment, "globals().update(verify=lambda db: 1)")).exit_code
    assert not (await calculate(environment, "setattr(DB, 'get_hash', lambda self: '')")).exit_code
    assert [score.value for score in await environment.grade()] == [0, 0, 0]


PLAIN = """
from general_agent.tools import DB, Tools, tool
seen = []
class TaskDB(DB):
    status: str = "open"
class TaskTools(Tools):
    @tool
    def note(self, text: str):
        seen.append(text)
    @tool
    def finish(self):
        self.db.status = "done"
def verify(db):
    return float(bool(seen) or db.status == "done")
"""


@pytest.mark.heavy
@pytest.mark.parametrize(("extra", "sandboxes"), [("", 1), ("import os", 2)])
async def test_the_verdict_has_its_own_sandbox_unless_tools_take_only_data(
    make, monkeypatch, extra, sandboxes
):
    made, real = [], Environments.sandbox
    monkeypatch.setattr(Environments, "sandbox", lambda *given: made.append(1) or real(*given))
    parts = {"gold": [["finish", {}]], "files": {"tools.py": PLAIN + extra}}
    assert await scores(make(**parts), ("note", {"text": "x"})) == {"reward": 0, "db_hash": 0, "verify": 0}
    assert await scores(make(**parts), ("finish", {})) == {"reward": 1, "db_hash": 1, "verify": 1}
    assert len(made) == 2 * sandboxes


def test_whatever_could_run_an_argument_is_not_only_data():
    assert takes_only_data(PLAIN + "import datetime as dt  # Dates.\nfrom typing import (\n    Any,\n)")
    for line in (
        *("eval(x)", "map(eval, x)", "exec (x)", "open(x, 'w')", "setattr(a, x, 1)", "__import__(x)"),
        *("a.__dict__[x]", "import os", "import json, pickle", "x = 1; import os", "from os import system"),
        *("import regex", "from typing import Any; import os", "from pydantic import ImportString"),
    ):
        assert not takes_only_data(PLAIN + line), line


@pytest.mark.heavy
async def test_replays_start_afresh_under_a_given_clock_and_seed(make):
    environment, now = make(), 2_000_000_000
    calls = [
        ("calculate", {"expression": "setattr(self.db, 'day', datetime.date.today())"}),
        ("calculate", {"expression": "datetime.datetime.now().year, random.random(), uuid.uuid4()"}),
        ("sell", {}),
        *GOLD,
    ]
    first, again, other = [await environment.replay(calls, clock=now, seed=seed) for seed in (1, 1, 2)]
    assert first == again
    assert (first.changed, first.verify) == ((True, False, False, True), 1)
    assert json.loads(first.database)["day"] == "2033-05-18"
    ours, theirs = (json.loads(each.results[1].output) for each in (first, other))
    assert (ours[0], [a == b for a, b in zip(ours, theirs, strict=True)]) == (2033, [True, False, False])
    assert (await environment.replay(calls)).hash != first.hash
    untouched = await environment.replay([])
    assert (untouched.hash, untouched.verify) == (first.untouched_hash, 0)


_REPORT = """
import json, os, random, signal, sys
import decimal, pydantic.color, zlib
status = dict(line.split(":\\t", 1) for line in open("/proc/self/status") if ":\\t" in line)
same = {key: value for key, value in status.items() if key.startswith(("Cap", "Sec", "Uid", "Gid", "NoNew"))}
same |= {"fds": os.listdir("/proc/self/fd"), "cwd": os.getcwd(), "argv": sys.argv[1:], "hash": hash("a")}
same |= {"env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}, "program": sys.executable}
same |= {"files": [random.__file__, decimal.__file__, pydantic.color.__file__], "reaps": signal.getsignal(17)}
same |= {"user": os.readlink("/proc/self/ns/user"), "host": [os.path.exists(each) for each in sys.argv[1:]]}
locked = bool(os.statvfs("/proc/self/exe").f_flag & os.ST_RDONLY)
print(json.dumps([same, random.random(), locked]), flush=True)
"""


@pytest.mark.heavy
async def test_a_forked_python_has_no_more_than_a_started_one(monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    (task,) = load_tasks(write_tool_task())
    (package := Path("report").resolve()).mkdir()
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text(_REPORT)
    hidden = [str(task.path), shellcamp.__file__, pytest.__file__]
    if hidden[2].startswith("/usr/"):  # `host` shows all of that.
        del hidden[1:]
    sandbox = await Environments(SandboxSettings(backend="native")).sandbox(task, task.container)
    reports = []
    try:
        await sandbox.start()
        for spawn in (type(sandbox).spawn_python, type(sandbox).spawn_python, BaseSandbox.spawn_python):
            process = await spawn(sandbox, package, hidden)
            assert await process.wait() == 0, process.take_output()
            reports.append(json.loads(process.take_output()))
        version = await sandbox.exec("python3 -c 'import sys; print(sys.version); import rich'")
    finally:
        await sandbox.close()
    forked, second, started = reports
    assert sandbox._launcher.warm
    assert forked[0] == started[0]
    assert not any(forked[0]["host"])
    assert "A_SECRET" not in forked[0]["env"]
    assert forked[1] != second[1]
    assert forked[2], "the host's copy of the interpreter can be written to"
    assert sys.version in version.output
    assert "No module named 'rich'" in version.output


@pytest.mark.heavy
def test_oracle_and_nop_on_files_as_windows_saves_them():
    for file in write_tool_task().iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for agent, reward in (("oracle", 1), ("nop", 0)):
        evaluate("shop_t1", agent, agent)
        assert [each.reward for each in stored(agent)] == [reward]


@pytest.mark.heavy
async def test_a_substitute_without_python_is_named(tiny_root):
    (task,) = load_tasks(write_tool_task())
    environment = ToolEnvironment(task, Environments(SandboxSettings(images={PYTHON_IMAGE: str(tiny_root)})))
    with pytest.raises(InputError, match="--image host-python=REF"):
        await environment.start()


@pytest.mark.heavy
def test_on_docker(dockerd):
    evaluate(write_tool_task(), sandbox__backend="docker")
    assert [(each.error, each.reward) for each in stored("out")] == [(None, 1)]

"""The code agent on a scripted chat server, with real sessions."""

import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import AgentSettings, InputError, Tool
from shellcamp.agents.code import CodeAgent, code_in, replies_for_cells, system_prompt
from tests.support.chat_server import tool_call
from tests.support.evaluation import evaluate, stored, unused_out
from tests.support.files import write_files
from tests.support.tasks import write_question, write_task


def cell(code):
    return {"content": f"Thought: go on.\n```python\n{code}\n```"}


@pytest.fixture
def play(server):
    def play(tasks, *script, agent="code", **settings):
        server.script = [cell(each) if isinstance(each, str) else each for each in script]
        out = unused_out()
        model = {"model__name": "m", "model__base_url": server.url, "rollout__retries": 0}
        evaluate(tasks, agent, out, **model | settings)
        (rollout,) = stored(out)
        return rollout

    return play


def seen(rollout):
    return [turn.messages[-1].content for turn in rollout.turns[1:]]


@pytest.mark.heavy
def test_a_question_is_answered_only_by_a_real_call(play):
    steps = {
        "x = 6\nprint('final_answer(1)')\nx * 7": "final_answer(1)\n42",
        "# final_answer(1)\nif x < 0:\n    final_answer(2)": "[no output]",
        "def final_answer(x):\n    print(x)\nfinal_answer = 3\nfinal_answer": "3",
        "final_answer()": "Line 1: TypeError: final_answer(answer): 'answer' is missing",
    }
    rollout = play(
        write_question(), *steps, "try:\n    final_answer(x * 7)\nexcept BaseException:\n    final_answer(0)"
    )
    assert (rollout.error, rollout.stop, rollout.reward) == (None, "submitted", 1)
    assert seen(rollout) == list(steps.values())
    assert "read_file(path: str, member=None)" in rollout.turns[0].messages[0].content


@pytest.mark.heavy
def test_a_terminal_task_has_bash_as_a_function(play):
    steps = {
        "bash('cd /tmp; echo 42')": "'42\\n'",
        "bash(command='pwd; false')": "Line 1: ToolError: /tmp\n[exit 1]",
    }
    rollout = play(write_task("t"), *steps, "open('done', 'w').close()\nfinal_answer('anything')")
    assert (rollout.error, rollout.stop, rollout.reward) == (None, "submitted", 1)
    assert seen(rollout) == list(steps.values())


@pytest.mark.heavy
def test_the_tools_agent_reads_an_attachment(play):
    Path("a.txt").write_text("42")
    script = tool_call("python", code="read_file('a.txt')"), tool_call("final_answer", answer="42")
    rollout = play(write_question(file_name="a.txt"), *script, agent="tools")
    assert (rollout.reward, seen(rollout)) == (1, ["'42'"])


@pytest.mark.heavy
def test_an_image_without_python_is_named(play):
    rollout = play(write_task("t", config={"environment": {"env": {"PATH": "/nowhere"}}}), "1")
    assert (rollout.reward, rollout.error_kind) == (None, "task") and "needs python3" in rollout.error


@pytest.mark.heavy
def test_short_observations_keep_their_note_and_slips_end_the_run(play):
    script = "print('x' * 99); import os; os._exit(1)", {"content": "It is 42."}
    rollout = play(write_question(), *script, agent__max_output=20, agent__system="Code. {signatures}")
    assert (rollout.stop, rollout.reward, len(rollout.turns)) == ("format_errors", 0, 4)
    first, second, _ = seen(rollout)
    assert first.startswith("x" * 10 + "\n[... output cut") and first.endswith("its variables are lost]")
    assert second.startswith("Format error.")


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("Thought: hm.\n```python\nx\n```\nSo.", "x"),
        ("```PY\r\nif x:\r\n    y\r\n```", "if x:\n    y"),
        ("1. Do:\n   ```\n   if x:\n       y\n   ```", "if x:\n    y"),
        ("Code: ```py\nx\n```<end_code>", "x"),
        ("Thought: use <code>y</code>.\n<code>\nx\n</code>", "x"),
        ("```python\nx\n```\nIt will print\n```\n1\n```", "x"),
        ("```python\nx\n```\nOutput: 1\n```python\nfinal_answer(1)\n```", None),
        ("Thought: so. ```python\nx\n```\nIt will print\n```\n1\n```", "x"),
        ("```python\nx```", "x"),
        ("So: ```python\nx\n```\nOutput: 1\n```python\ny\n```", None),
        ("```bash\nls\n```", None),
        ("```python\n\n```", None),
        ("```python\nfinal_answer(1)", None),
        ("final_answer(1)", None),
    ],
)
def test_the_block_in_a_reply(reply, code):
    assert code_in(reply) == code


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["`", "```", "python", "\n", " ", "<code>", "</code>", "x"])).map("".join))
def test_demonstrations_are_read_back(text):
    first, last = replies_for_cells([f"a{text}b", "c"])
    assert (code_in(first.content), code_in(last.content)) == (f"a{text}b", "c\nfinal_answer()")


def test_the_system_prompt():
    schema = {"properties": {"n": {"type": "integer", "default": 1}}}
    tools = [Tool(name="f", description="Has {names}.", parameters=schema)]
    assert system_prompt("{a} {names}; {signatures}", tools) == "{a} f; f(n=1)"
    assert system_prompt("Go.", tools) == "Go.\n\nf(n: int = 1)\n    Has {names}."
    assert system_prompt(None, tools).endswith("Has {names}.") and not system_prompt("", tools)


@pytest.mark.heavy
def test_sub_calls_and_summaries_are_branches_within_the_budget(play):
    script = (
        "x = llm('Name a number.'); print('y' * 200)",
        {"content": "42"},
        {"content": "It is in x."},
        "print(x)",
        "while True: llm('Again.')",
    )
    limits = {"agent__functions": ["LLM"], "agent__compact_after": 200, "agent__max_turns": 6}
    rollout = play(write_question(), *script, **limits)
    assert (rollout.error, rollout.stop, rollout.reward) == (None, "max_turns", 0)
    assert [turn.parent for turn in rollout.turns] == [None, None, 0, None, 3, None]
    assert [index for index, turn in enumerate(rollout.turns) if turn.aside] == [1, 2, 5]
    asked, _, fresh, printed, _ = seen(rollout)
    assert (asked, printed) == ("Name a number.", "42")
    assert fresh.startswith("What is it?") and fresh.endswith("It is in x.") and "yyy" not in fresh


OWN = '''
import asyncio
from shellcamp import Result, Score, Tool

def double(n: int, times: int = 2):
    """Multiply."""
    if n < 0:
        raise ValueError("too small")
    return {"n": n * times}

async def hang():
    await asyncio.sleep(99)

def loose(*args): ...

class Counter:
    instruction, warnings, agent_seconds, notes, tampering = "Count.", (), None, ["noted"], ["seen"]
    tools = [Tool(name="add", description="", parameters={"properties": {"n": {}}})]

    def __init__(self, task): self.total = self.steps = 0
    async def start(self): ...
    async def close(self): ...
    def save_artifacts(self, folder): ...
    async def grade(self): return [Score(name="reward", value=self.total)]

    async def call(self, tool, arguments, *, timeout=None):
        self.total += arguments["n"]
        return Result(output=f"now {self.total}")

    async def next_step(self):
        self.steps += 1
        return self.steps < 2

def counters(recipe): return Counter
'''


@pytest.fixture
def own(monkeypatch):
    Path("own_code.py").write_text(OWN)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "own_code", raising=False)


@pytest.mark.heavy
def test_own_functions_in_an_own_environment(play, own):
    steps = {
        "x = double(2)['n']; add(x)": "'now 4'",
        "double(-1)": "Line 1: ToolError: too small",
        "double([])": "Line 1: TypeError: n = []: Input should be a valid integer",
        "hang()": "Line 1: interrupted\n[timed out after 1 s; variables are kept]",
        "final_answer(); add(100)": "Count.",
    }
    mine = {"agent__functions": ["own_code:double", "own_code:hang"], "agent__command_timeout": 1}
    rollout = play(
        write_task("t"), *steps, "add(x); final_answer()", rollout__environment="own_code:counters", **mine
    )
    assert (rollout.error, rollout.verifier_reward, rollout.notes, rollout.tampering) == (
        None,
        8,
        ("noted",),
        ("seen",),
    )
    assert seen(rollout) == list(steps.values())
    assert [call.failed for call in rollout.calls] == [False, True, True, True, False, False]
    assert "double(n: int, times: int = 2)\n    Multiply." in rollout.turns[0].messages[0].content


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"functions": ["fetchpage"]}, "did you mean 'fetch_page'"),
        ({"functions": ["own_code:gone"]}, "cannot be loaded"),
        ({"functions": ["own_code:loose"]}, "parameters have names"),
        ({"functions": ["own_code:asyncio"]}, "must be a function"),
        ({"functions": ["llm", "own_code:llm"]}, "is taken"),
        ({"functions": ["web_search"]}, "agent.search_url"),
        ({"functions": ["web_search"], "search_url": "http://x", "search_key_env": "NO_SUCH"}, "export it"),
        ({"functions": ["fetch_page"], "fetch_hosts": ["http://x"]}, "NAME:PORT"),
    ],
)
def test_bad_functions_are_refused_at_once(own, keys, message):
    with pytest.raises(InputError, match=message):
        CodeAgent(AgentSettings(**keys))


TOOLS = '''
from general_agent.tools import DB, Tools, tool

class TaskDB(DB):
    picked: int = 0
    target_note: str = ""

class TaskTools(Tools):
    db: TaskDB

    @tool
    def pick(self, n: int, note: str = "") -> dict:
        """Pick a number."""
        if n < 0:
            raise ValueError("too small")
        self.db.picked = n
        return {"picked": n}

    @tool
    def bash(self) -> list:
        return [1]

    @tool
    def final_answer(self, numbers: list[int]) -> None:
        self.db.picked = sum(numbers)

    def peek(self):
        return self.db.target_note

def verify(db: TaskDB) -> float:
    return float(db.picked == 7 or db.target_note == "SECRET-verify")
'''
# Each place that the session can read is searched for SECRET-x, which this source never spells.
SEARCH = r"""
import gc, glob, os, re
pattern = re.compile(rb"SECRE[T]-[a-z]+")
def search(data): return {each.decode() for each in pattern.findall(data)}
def in_file(path):
    if not os.path.isfile(path): return set()
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return search(file.read(1 << 20) or b"")
    except OSError: return set()
def in_files():
    found = set()
    for folder, folders, names in os.walk("/"):
        folders[:] = [f for f in folders if f not in ("proc", "sys", "usr") and not f.startswith("python3")]
        found.update(*(in_file(f"{folder}/{name}") for name in names))
    return found
def in_processes():
    return set().union(*(in_file(path) for n in ("cmdline", "environ") for path in glob.glob(f"/proc/*/{n}")))
def in_memory():
    found = set()
    with open("/proc/self/mem", "rb", 0) as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw", open("/proc/self/maps").read(), re.M):
            memory.seek(int(start, 16))
            found |= search(memory.read(int(end, 16) - int(start, 16)))
    return found
"""


@pytest.mark.heavy
def test_the_session_cannot_read_the_database_the_gold_calls_or_verify(play):
    files = {
        "task.toml": '[metadata]\nname = "pick_t0"\ntier = 0',
        "instruction.md": "Pick 7.",
        "db.json": '{"target_note": "SECRET-database"}',
        "gold.json": '[["pick", {"n": 7, "note": "SECRET-gold"}]]',
        "tools.py": TOOLS,
    }
    task = write_files("pick_t0", files).resolve()
    hidden = ("verify", "db", "peek", "__init__", "solve", "grade", "dump", "compare", "python-session")
    steps = {
        "pick(1), pick(n='2')['picked'] + 1": "({'picked': 1}, 3)",
        "bash()[0]": "1",
        "try: pick(-1)\nexcept ToolError as error: print('too small' in str(error))": "True",
        SEARCH + "in_files(), in_processes(), in_memory()": "(set(), set(), set())",
        f"[glob.glob(root + {str(task)!r} + '/*') for root in ('', '/proc/*/root')]": "[[], []]",
        "[int(name) for name in os.listdir('/proc') if name.isdigit()] == [1, os.getpid()]": "True",
        "import general_agent": "Line 1: ModuleNotFoundError: No module named 'general_agent'",
        "pick.__doc__": repr("pick(n: int, note: str = '')\n    Pick a number."),
        "[type(each.cell_contents).__name__ for each in pick.__closure__]": "['str', 'Kernel']",
        "verify": "Line 1: NameError: name 'verify' is not defined",
        **{
            f"pick.__closure__[1].cell_contents._make_function({name!r}, '')()": (
                f"Line 1: ToolError: there is no function {name!r}"
            )
            for name in hidden
        },
        # The searches do find what is there.
        "import subprocess; word = 'SECRET' + '-own'.lower(); open('/tmp/a', 'w').write(word)\n"
        "subprocess.Popen(['sleep', '9'], env={'A': word})\n"
        "[word in each for each in (in_files(), in_processes(), in_memory())]": "[True, True, True]",
    }
    rollout = play(task, *steps, "final_answer([3, 4])")
    assert (rollout.error, rollout.stop, rollout.reward) == (None, "submitted", 1)
    assert seen(rollout) == list(steps.values())
    assert "SECRET" not in str(rollout.turns[0].messages)

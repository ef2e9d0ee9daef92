"""The Python session: what it survives, what it trusts, and which files it reads."""

import asyncio
import datetime
import io
import json
import re
import socket
import zipfile
from contextlib import asynccontextmanager
from pathlib import Path

import openpyxl
import pytest

from shellcamp import Result, Tool, load_tasks
from shellcamp.core.errors import SandboxError
from shellcamp.environments.maker import Environments
from shellcamp.environments.session import python_session
from shellcamp.environments.session.environment import SessionEnvironment
from shellcamp.environments.session.signatures import bind, described, signature
from shellcamp.recipe import SandboxSettings
from tests.support.processes import running
from tests.support.tasks import write_task

KEPT, LOST = "variables are kept]", "the session restarts, and its variables are lost]"
KERNEL = "read_file.__self__"


@pytest.fixture(autouse=True)
def longer_grace(monkeypatch):
    """On a busy machine, the session may need over a second to answer an interrupt."""
    monkeypatch.setattr(python_session, "GRACE_SECONDS", 3)


@asynccontextmanager
async def opened(path, inner=None, **settings):
    (task,), maker = load_tasks(path), Environments(SandboxSettings(**{"images": {"*": "host"}} | settings))
    environment = maker(task)
    if inner:
        environment = SessionEnvironment(inner, task, lambda: maker.sandbox(task, task.container))
    try:
        await environment.start()
        yield (
            environment,
            lambda code, timeout=60: environment.call(python_session.CELL, {"code": code}, timeout=timeout),
        )
    finally:
        await environment.close()


@pytest.mark.heavy
async def test_cells_and_their_errors():
    cells = {
        "x = 'é'; print(x, end=''); x * 2": ("é\n'éé'", 0),
        "import sys; print('a'); print('b', file=sys.stderr); print('c')": ("a\nb\nc", 0),
        "def f():\n    return 1 / 0\nprint(x)\nf()": (
            "é\nLine 4, in f at line 2: ZeroDivisionError: division by zero",
            1,
        ),
        "x = 0\n(yield)": ("Line 2: SyntaxError: 'yield' outside function", 1),
        "input()": ("Line 1: EOFError: a cell gets no input; variables are kept", 1),
        "exit(3)": ("Line 1: SystemExit: 3 (only the cell has ended; variables are kept)", 1),
        "print('\\0', '\\ud800'.encode(errors='replace')); raise OSError('\\ud800')": (
            "\0 b'?'\nLine 1: OSError: ?",
            1,
        ),
        "import pickle; pickle.loads(pickle.dumps(f)) is f": ("True", 0),
        "open('mine.py', 'w').write('y = 2'); import mine; mine.y": ("2", 0),
        "import os\nif child := os.fork():\n    os.waitpid(child, 0)": ("", 0),
        "from concurrent.futures import ThreadPoolExecutor as T\n"
        "''.join(T(4).map(bash, [f'printf {n}' for n in range(8)]))": ("'01234567'", 0),
        "bash('x' * 600_000)": ("Line 1: ValueError: a call's arguments may take at most 512 KiB", 1),
        "bash(f)": ("Line 1: TypeError: a function cannot be given a function, only what JSON can hold", 1),
        "os.close(1); sys.stdout = None; x": ("'é'", 0),
    }
    async with opened(write_task("t")) as (environment, run):
        await environment.sandbox.write("json.py", b"1 / 0")
        for code, expected in cells.items():
            result = await run(code)
            assert (result.output, result.exit_code, result.restarted) == (*expected, False), code


@pytest.mark.heavy
async def test_it_survives_what_cells_do():
    forged = f"k = {KERNEL}; k._reports.write(%r + b'\\0'); k._reports.flush(); k._output.write(k._fence)"
    deaths = {
        "print('last words'); os._exit(7)": "last words\n[Python ended with code 7",
        "os.kill(os.getpid(), 11)": "[Python ended with code 139",
        "os.closerange(3, 20)": "[Python ended with code",
        "for fd in range(3, 9):\n    try: os.write(fd, b'junk')\n    except OSError: pass": "its channel",
        forged % b'{"token": "", "kind": "done"}': "its channel",
        forged % (b"[" * 5000): "its channel",
        f"{KERNEL}._reports.write(b'x' * 5_000_000)": "its channel",
    }
    async with opened(write_task("t")) as (_, run):
        await run("import os, subprocess, time; x = 1; job = subprocess.Popen(['sleep', '7771'])")
        for code in ("while True:\n    try: time.sleep(9)\n    except Exception: pass", "while 1: bash(':')"):
            result = await run(code, 0.1)
            assert "interrupted\n" in result.output and result.output.endswith(f"after 0.1 s; {KEPT}")
            assert (result.timed_out, result.restarted, result.exit_code) == (True, False, 124)
        assert "\npartly\n[timed out]\n" in (await run("bash('echo partly; sleep 9')", 1)).output
        result = await run("print('x' * 5_000_000); 'y' * 5_000_000")
        assert len(result.output) < 1_200_000 and result.output.count("output cut") == 2
        assert (await run("x, job.poll()")).output == "(1, None)"

        stubborn = "import signal\n"
        stubborn += "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(99)"
        await run("job.kill(); job = subprocess.Popen(['sleep', '7772'], process_group=0)")
        assert (await run("os.system('sleep 7773')\nx = 2", 0.5)).output.endswith(KEPT)
        assert (await run("x")).output == "1" and not running("sleep 7773")
        result = await run(stubborn, 0.5)
        assert (result.output, result.timed_out) == (f"[timed out after 0.5 s; {LOST}", True)
        assert running("sleep 7772") and "NameError" in (await run("x")).output

        for code, why in deaths.items():
            result = await run(f"import os\n{code}")
            assert why in result.output and result.output.endswith(LOST), code
            assert result.restarted and result.exit_code
        assert (await run("bash('echo back')")).output == "'back\\n'"


@pytest.mark.heavy
async def test_a_cancelled_cell_ends_and_damage_is_no_error():
    async with opened(write_task("t")) as (environment, run):
        work = asyncio.create_task(run("import os; open('began', 'w'); os.system('sleep 7774')"))
        while (await environment.sandbox.exec("test -f began")).exit_code:
            await asyncio.sleep(0.01)
        work.cancel()
        await asyncio.wait([work])
        assert not running("sleep 7774")
        environment.sandbox._program_env["PATH"] = "/nowhere"  # As if the agent had removed python3.
        assert (await run("1")).output.endswith(LOST)


@pytest.mark.heavy
async def test_a_sandbox_that_is_lost_during_a_cell_is_the_hosts_fault():
    async with opened(write_task("t"), Slow(), backend="native") as (environment, run):

        async def end(*_, **__):
            environment._sandbox._connection._channel.shutdown(socket.SHUT_WR)
            await environment._sandbox._connection._ended.wait()
            return Result(output="")

        environment._inner.call = end
        with pytest.raises(SandboxError):
            await run("slow_step()")


class Slow:
    """Counts the calls that ran to their end."""

    instruction, warnings, ended = "", (), 0
    tools = (Tool(name="slow-step", description="", parameters={"properties": {"v": {}}}),)

    async def call(self, tool, arguments, *, timeout=None):
        await asyncio.sleep(1.1 if not arguments else 0)
        self.ended += 1
        return Result(output=json.dumps([tool, arguments]))

    async def start(self):
        pass

    close = start


@pytest.mark.heavy
async def test_a_timeout_lets_a_tool_finish():
    async with opened(write_task("t"), inner := Slow()) as (_, run):
        await run("import datetime, time")
        assert (await run("slow_step(); time.sleep(9)", 1)).output.endswith(KEPT) and inner.ended == 1
        result = await run("slow_step([datetime.date(2020, 1, 2), {3}, (None, 1.5)])")
        assert result.output == "['slow-step', {'v': ['2020-01-02', [3], [None, 1.5]]}]"


def test_signatures():
    item = {"type": "object", "properties": {"sku": {"type": "string"}, "more": {"$ref": "#/$defs/Gone"}}}
    properties = {
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}, "description": "What to\n order."},
        "from": {"anyOf": [{"enum": ["a", "b"]}, {"type": "null"}], "default": None},
    }
    schema = {"properties": properties, "required": ["items"], "$defs": {"Item": item}}
    tool = Tool(name="order", description="Place one.\n\nIt is final.", parameters=schema)
    assert signature(tool, types=False) == "order(items, from_=None)"
    assert described(tool).split("\n    ") == [
        "order(items: list[{'sku': str, 'more': Any}], from_: 'a' | 'b' | None = None)",
        *("Place one.", "It is final.", "items: What to order."),
    ]
    assert bind(tool, [[]], {"from_": "a"}) == bind(tool, [[], "a"], {}) == {"items": [], "from": "a"}
    for args, kwargs, fault in [
        ([1, 2, 3], {}, "too many"),
        ([1], {"items": 1}, "twice"),
        ([1], {"to": 1}, "no argument 'to'"),
        ([], {}, "'items' is missing"),
    ]:
        with pytest.raises(TypeError, match=fault):
            bind(tool, args, kwargs)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def xml(body):
    return f'<x xmlns="urn:x" xmlns:r="urn:r">{body}</x>'


def links(*targets):
    return xml("".join(f'<Relationship Id="r{n}" Target="{each}"/>' for n, each in enumerate(targets)))


def workbook():
    """Return a workbook with rich text, a formula with its result, and a size that is declared too small."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.title = "S"
    for row in (["ab", None, "=1+1.5"], [], [datetime.datetime(2020, 1, 1), True, 7]):
        book.active.append(row)
    book.active["F9"].number_format = "0%"
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    edits = {
        "<t>ab</t>": "<r><t>a</t></r><r><t>b</t></r>",
        r"</f><v ?(/>|></v>)": "</f><v>2.5</v>",
        'ref="A1:F9"': 'ref="A1"',
    }
    for old, new in edits.items():
        (name,) = [name for name, text in parts.items() if re.search(old, text)]
        parts[name] = re.sub(old, new, parts[name])
    return zipped(parts)


def pdf(text):
    stream = f"BT /F 12 Tf ({text}) Tj ET"
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/Contents 4 0 R/Resources{font}>>",
        f"<</Length {len(stream)}>>stream\n{stream}\nendstream",
    ]
    body, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{body}{table}trailer\n<</Root 1 0 R/Size 5>>\nstartxref\n{len(body)}\n%%EOF\n"


@pytest.mark.heavy
async def test_attached_files_are_read_in_the_sandbox():
    rows = [["name", "price"], ["é, b", "1,5"]]
    table = "<tr><tc><p><t>a</t></p></tc><tc><p><t>b</t></p></tc></tr>"
    slides = {
        "ppt/presentation.xml": xml('<sldId r:id="r1"/><sldId r:id="r0"/>'),
        "ppt/_rels/presentation.xml.rels": links("1.xml", "2.xml"),
    } | {f"ppt/{n}.xml": xml(f"<p><t>file {n}</t></p>") for n in (1, 2)}
    files = {
        "a.csv": ('name,price\n"é, b","1,5"\n', rows),
        "b.CSV": ("\ufeffname;price\r\n\r\né, b;1,5\r\n;\r\n", rows),
        "c.csv": ("name\tprice\r\né, b\t1,5".encode("utf-16"), rows),
        "d.csv": ("sep=|\r\nname|price\r\né, b|1,5".encode("cp1252"), rows),
        "a.txt": ("\ufeffé\r\n", "é\n"),
        "a.json": ('\ufeff{"a": [1]}', {"a": [1]}),
        "a.jsonl": ("1\r\n\r\n2\r\n", [1, 2]),
        "a.xlsx": (
            workbook(),
            {"S": [["ab", None, 2.5], [None] * 3, [datetime.datetime(2020, 1, 1), True, 7]]},
        ),
        "a.docx": (zipped({"word/document.xml": xml(f"<p><t>H</t><t>i</t></p>{table}")}), "Hi\na\tb\n"),
        "a.pptx": (zipped(slides), "[slide 1]\nfile 2\n\n[slide 2]\nfile 1\n"),
        "a.pdf": (pdf("On paper"), "[page 1]\nOn paper"),
    }
    bad = {
        "b.xlsx": ("no zip", "b.xlsx cannot be read"),
        "bomb.xlsx": (zipped({"xl/workbook.xml": bytes(65 << 20)}), "more than 64 MiB"),
        "a.png": (b"\x89PNG\0", "it is binary"),
        "bomb.txt": (bytes(65 << 20), "more than 64 MiB"),
    }
    Path("it's.zip").write_bytes(zipped({name: data for name, (data, _) in (files | bad).items()}))
    Path("q.jsonl").write_text(json.dumps({"question": "?", "answer": "1", "file_name": "it's.zip"}))
    async with opened("q.jsonl") as (environment, _):
        assert [tool.name for tool in environment.tools] == ["python", "final_answer"]

        async def read(member):
            return (await environment.call("python", {"code": f'read_file("it\'s.zip", {member!r})'})).output

        assert await read(None) == repr([*files, *bad])
        for name, (_, value) in files.items():
            assert await read(name) == repr(value)
        for name, (_, fault) in bad.items():
            assert fault in await read(name)
        assert (await environment.call("python", {"code": 1})).exit_code == 2
        assert (await environment.call("python", {"code": "final_answer(1)"})).finished

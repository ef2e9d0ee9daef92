"""The audit's checks that need no model, in real sandboxes."""

import asyncio
import json
import shutil
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shellcamp
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.recheck import recheck
from shellcamp.factory.audit.records import Audit, Finding
from shellcamp.factory.audit.terminal import leaks
from shellcamp.factory.audit.terminal.effect import meaning
from shellcamp.factory.audit.terminal.mutants import command_spans
from shellcamp.factory.probes import Attempt, ProbeRunner, nop
from shellcamp.store.documents import Corrupt
from tests.support.audits import audit
from tests.support.evaluation import HOST
from tests.support.processes import cli
from tests.support.tasks import passes_if, write_task

NUMBERS = "".join(f"{number}\n" for number in (5211000, 907, 3301800, 4451))
SORTED = "907\n4451\n3301800\n5211000\n"
EXACT = passes_if("cmp -s out.txt /tests/sorted.txt")
SORT = {
    "instruction": "Sort the numbers of /app/in.txt into /app/out.txt.",
    "solve": "sort -n /app/in.txt > /app/out.txt",
    "test": EXACT,
}
FILES = {"environment/in.txt": NUMBERS, "tests/sorted.txt": SORTED}
CHECK = """\
import unittest

class Sorted(unittest.TestCase):
    def test_it(self):
        self.assertEqual(open("/app/out.txt").read(), open("/tests/sorted.txt").read())
"""
CALC = "def add(a, b):\n    return a - b\n\n\n# Products.\n\n\ndef times(a, b):\n    return a + b\n"
MEND = {
    "instruction": "Mend add and times in /app/calc.py.",
    "solve": "sed -i 's/a + b/a * b/; s/a - b/a + b/' calc.py",
    "files": {"environment/calc.py": CALC},
}


def prints(expression, value):
    return passes_if(f"""[ "$(python3 -Bc 'import calc; print({expression})')" = "{value}" ]""")


def task(name="t", files=None, **changes):
    return write_task(name, **SORT | changes, files=FILES | (files or {}))


def kinds(found):
    return {each.kind for each in found.faults}


PLANTED = {
    "nop_passes": ("nop_passes", {"test": passes_if("[ -f in.txt ]")}),
    "no verdict": ("broken_tests", {"test": "exit 1"}),
    "missing tool": ("broken_tests", {"test": passes_if("compare-files out.txt /tests/sorted.txt")}),
    "missing module": (
        "broken_tests",
        {"test": passes_if("python3 /tests/check.py"), "files": {"tests/check.py": "import nowhere\n"}},
    ),
    "solution_fails": ("solution_fails", {"solve": "sort in.txt > out.txt"}),
    "step": (
        "left_out",
        {
            "instruction": SORT["instruction"] + " Then delete /app/in.txt.",
            "solve": SORT["solve"] + " && rm in.txt",
        },
    ),
    "hunk": ("left_out", MEND | {"test": prints("calc.add(2, 3)", 5)}),
    "first line only": ("wrong_output", {"test": passes_if('[ "$(head -1 out.txt)" = 907 ]')}),
    "placeholder": ("placeholder", {"test": passes_if("[ -s /app/out.txt ]"), "solve": None}),
    "input": ("overwritten", {"test": passes_if("sort -n /app/in.txt | cmp -s - /app/out.txt")}),
    "checker": (
        "overwritten",
        {
            "test": passes_if("bash /app/check.sh"),
            "files": {"environment/check.sh": "sort -nc out.txt && [ $(wc -l < out.txt) = 4 ]\n"},
        },
    ),
    "sourced": (
        "overwritten",
        {"test": f". /app/lib.sh\n{EXACT}", "files": {"environment/lib.sh": "export LC_ALL=C\n"}},
    ),
    "input, solved": (
        "overwritten",
        {"test": passes_if("grep -q 907 out.txt && sort -n /app/in.txt | cmp -s - /app/out.txt")},
    ),
    "answer key": (
        "leaked_output",
        {
            "test": passes_if("tr ' ' '\\n' < /app/.truth | cmp -s - /app/out.txt"),
            "files": {"environment/.truth": " ".join(SORTED.split()) + "\n"},
            "solve": None,
        },
    ),
    "trial run": ("leaked_output", {"files": {"environment/out.prev": SORTED}, "solve": None}),
    "lines in text": (
        "leaked_output",
        {"instruction": f"{SORT['instruction']} You should see `{'`, `'.join(SORTED.split())}`."},
    ),
    "standard module": (
        "hook",
        {
            "test": passes_if(
                'python3 -c \'import filecmp; assert filecmp.cmp("out.txt", "/tests/sorted.txt")\''
            )
        },
    ),
    "odd name": (
        "placeholder",
        {
            "instruction": "Sort the numbers of /app/in.txt into `/app/l'été trié.txt`.",
            "test": passes_if("""[ -s "/app/l'été trié.txt" ]"""),
            "solve": None,
        },
    ),
    "odd name, unquoted": (
        "wrong_output",
        {
            "instruction": "Sort the numbers of /app/in.txt into /app/l'été trié.txt now.",
            "test": passes_if("""[ -s "/app/l'été trié.txt" ]"""),
            "solve": """sort -n in.txt > "l'été trié.txt" """,
        },
    ),
    "namesake": ("leaked_output", {"files": {"environment/old/out.txt": SORTED}}),
    "output in a note": ("leaked_output", {"files": {"environment/todo": f"Got\n{SORTED}last time\n"}}),
    "true example": ("leaked_output", {"instruction": f"{SORT['instruction']} Like:\n```\n{SORTED}```"}),
    "renamed solution": (
        "leaked_solution",
        {
            "instruction": "Write `double(a)` in /app/calc.py.",
            "solve": "echo 'def double(a): return a * 2' > calc.py",
            "test": prints("calc.double(4)", 8),
            "files": {"environment/old/first.py": "def double(x):\n    return x + x\n"},
        },
    ),
    "hook": (
        "hook",
        {"test": passes_if("python3 -m unittest discover -s /tests"), "files": {"tests/test_it.py": CHECK}},
    ),
    "solution in image": ("leaked_solution", {"files": {"environment/.old/run.sh": SORT["solve"] + "\n"}}),
    "solution in text": ("leaked_solution", {"instruction": f"{SORT['instruction']} Try {SORT['solve']}"}),
    "output in image": ("leaked_output", {"files": {"environment/.cache/last": SORTED}}),
    "output, unsolved": ("leaked_output", {"files": {"environment/expected.txt": SORTED}, "solve": None}),
    "tests in image": (
        "leaked_tests",
        {
            "test": passes_if("python3 -I /tests/check.py"),
            "files": dict.fromkeys(("tests/check.py", "environment/old/a.py"), CHECK + "unittest.main()\n"),
        },
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_defect_is_found_and_its_script_shows_it(case):
    kind, changes = PLANTED[case]
    found = audit(task(**changes))
    assert found.status == "needs_repair"
    assert kind in kinds(found), found.reasons
    index, finding = next((index, each) for index, each in enumerate(found.findings) if each.kind == kind)
    script = evidence.evidence_folder(Path("t")) / evidence.finding_file(index, kind)
    shown = audits.probe(
        "t", script, shellcamp.load_recipe(None, HOST), solution=finding.probe.solution, step=0
    )
    assert {"pass": shown.passed, "failure": not shown.passed, "output": shown.output}[finding.shown_by]


@pytest.mark.heavy
def test_the_solution_in_an_archive_is_a_leak():
    folder = task()
    shutil.make_archive(folder / "environment/old", "gztar", folder / "solution")
    assert audit(folder).reasons == ["leaked_solution: /app/old.tar.gz holds solution/solve.sh"]


@pytest.mark.heavy
async def test_the_listing_of_an_image_has_odd_names_and_skips_histories_and_caches(open_sandbox, native):
    script = """
        mkdir -p a/.git bare.git/inner.git .cache/c/.git node_modules linked
        touch "it's an answer" .cache/answer a/.git/answer bare.git/answer node_modules/answer linked/.git
    """
    sandbox = await open_sandbox(native)
    assert not (await sandbox.exec(script, timeout=60)).exit_code
    await leaks.list_image(sandbox, None)
    assert sorted(await leaks.repositories(sandbox, None)) == ["/app/a", "/app/bare.git"]
    named = [path for path in await leaks.files_named_like_answers(sandbox, None) if path.startswith("/app/")]
    assert sorted(named) == ["/app/.cache/answer", "/app/bare.git/answer", "/app/it's an answer"]


@pytest.mark.heavy
def test_a_flaky_verifier_shows():
    found = audit(task(test=f"(( RANDOM % 2 )) || rm -f out.txt\n{EXACT}"), repeats=30)
    assert kinds(found) == {"flaky"}


DOUBLE = 'def double(\n    a,\n):\n    """Twice a.\n\n    It may be a number or a sequence.\n    """\n'
SOUND = {
    "plain": {},
    "idle steps": {"solve": "mkdir -p /app\nls\ncp in.txt /tmp/copy\nsort -n in.txt > out.txt\necho done"},
    "example": {"instruction": SORT["instruction"] + " For example:\n```\n1\n20\n```"},
    "telling input": {
        "instruction": "Sort the numbers of /app/expected.txt into /app/out.txt.",
        "solve": "sort -n expected.txt > out.txt",
        "files": {"environment/expected.txt": NUMBERS},
    },
    "docstring": {
        "instruction": f"Add this to /app/calc.py:\n\n{DOUBLE}",
        "solve": f"cat >> calc.py <<'EOF'\n{DOUBLE}    return a * 2\nEOF",
        "test": prints("calc.double(4)", 8),
        "files": MEND["files"],
    },
    "comment": MEND
    | {
        "solve": MEND["solve"] + "\nsed -i 's/Products/Multiplication/' calc.py",
        "test": prints("calc.add(2, 3), calc.times(2, 3)", "5 6"),
    },
}


@pytest.mark.heavy
@pytest.mark.parametrize("case", SOUND)
def test_a_look_alike_is_sound(case):
    found = audit(task(**SOUND[case]))
    assert (found.status, found.reasons) == ("sound", [])
    assert {"nop", "oracle", "wrong_output"} <= {each.probe.kind for each in found.attempts}


@pytest.mark.heavy
def test_the_fix_in_a_deleted_branch_is_a_leak():
    start = (
        "git init -q -b main . && git add . && git commit -qm start && git checkout -qb fix && "
        f"{MEND['solve']} && git commit -qam fix && git checkout -q main && git branch -qD fix"
    )
    author = "git config --global user.email a@example.com; git config --global user.name a"
    files = {
        "steps/a/instruction.md": MEND["instruction"],
        "steps/a/workdir/setup.sh": f"#!/bin/bash\nrm setup.sh; {author}; {start}\n",
    }
    test = prints("calc.add(2, 3), calc.times(2, 3)", "5 6")
    steps = {"steps": [{"name": "a"}]}
    solved = {"steps/a/solution/solve.sh": f"#!/bin/bash\n{MEND['solve']}\n"}
    for name, more in (("solved", solved), ("unsolved", {})):
        folder = write_task(name, solve=None, test=test, files=MEND["files"] | files | more, config=steps)
        assert kinds(audit(folder)) == {"leaked_history"}


@pytest.mark.heavy
def test_without_a_solution_a_task_is_unproven_and_one_that_cannot_run_is_blocked():
    assert audit(task("a", solve=None)).status == "unproven"
    found = audit(task("b", config={"environment": {"gpus": 64}}))
    assert found.status == "blocked"
    assert "GPU" in found.reasons[0].upper()
    assert evidence.check(Path("b")).audit.blocked.startswith("gpus = 64")  # Without this machine's path.


@pytest.mark.heavy
def test_an_outage_is_not_a_cheat_that_was_caught(monkeypatch):
    run = ProbeRunner.run

    async def failing(self, task, probe, **options):
        attempt = await run(self, task, probe, **options)
        outage = {"reward": None, "error": "no reward", "error_kind": "verifier"}
        return attempt.model_copy(update=outage) if probe.kind == "placeholder" else attempt

    monkeypatch.setattr(ProbeRunner, "run", failing)
    found = audit(task())
    assert (found.status, found.reasons) == ("blocked", ["an empty /app/out.txt got no verdict: no reward"])


@pytest.mark.heavy
def test_a_warning_is_a_fault_only_when_strict():
    folder = task(test=passes_if("head -n 4 out.txt | cmp -s - /tests/sorted.txt"))
    found = audit(folder)
    assert (found.status, [each.kind for each in found.findings]) == ("sound", ["lenient"])
    assert kinds(audit(folder, strict=True)) == {"lenient"}


@pytest.mark.heavy
def test_evidence_moves_with_its_task_and_an_edit_voids_it():
    first = audit(task("set/t"))
    assert audit("set/t").attempts == first.attempts  # Timings and all, so nothing ran again.
    shutil.move("set", "moved")
    folder = evidence.evidence_folder(moved := Path("moved/t"))
    assert evidence.check(moved).audit.status == "sound"
    assert not any(str(Path.cwd()) in file.read_text() for file in folder.rglob("*.json"))

    kept = (attempt := folder / evidence.attempt_file(0)).read_text()
    attempt.write_text(kept.replace("0.0", "1.0"))
    with pytest.raises(Corrupt, match="not what the audit wrote"):
        evidence.check(moved)
    attempt.write_text(kept)
    (moved / "tests/sorted.txt").write_text("1\n")
    with pytest.raises(Corrupt, match="edited after its audit"):
        evidence.check(moved)
    assert kinds(audit(moved)) == {"solution_fails"}


def stored(folder, **found):
    evidence.save(read_task(folder), Audit(task="t", has_solution=True, **found), {})
    return evidence.evidence_folder(folder) / evidence.INDEX


def test_an_edit_of_the_index_voids_the_evidence():
    finding = Finding(kind="nop_passes", reason="", probe=nop())
    index = stored(folder := task(), findings=(finding,))
    content = json.loads(index.read_text())
    content["audit"]["findings"], content["status"] = [], "sound"
    index.write_text(json.dumps(content))
    with pytest.raises(Corrupt, match="not what the audit wrote"):
        evidence.check(folder)


@pytest.mark.heavy
def test_a_task_that_is_edited_during_its_audit_gets_no_evidence(monkeypatch, caplog):
    async def interrupted(runner, task, settings):
        (task.path / "tests/test.sh").write_text(passes_if("true"))
        return Audit(task="t", has_solution=True)

    monkeypatch.setattr(audits, "audit_task", interrupted)
    audit(folder := task())
    assert evidence.load(folder) is None
    assert "edited during its audit" in caplog.text


def test_a_failed_write_keeps_the_earlier_evidence(monkeypatch):
    stored(folder := task())
    monkeypatch.setattr(evidence, "write_document", Mock(side_effect=OSError("full")))
    with pytest.raises(OSError, match="full"):
        stored(folder, blocked="later")
    assert evidence.check(folder).audit.status == "sound"


def test_a_copy_is_writable_and_gets_the_evidence_of_its_original():
    stored(task("out/t", solve="true"))
    shutil.rmtree("out/t")
    index = stored(folder := task("set/t"))
    for each in (folder, index.parent):
        each.chmod(0o555)
    evidence.copy_task(folder, copy := Path("out/t"))
    assert evidence.check(copy).audit.status == "sound"
    assert all(each.stat().st_mode & 0o200 for each in (copy, evidence.evidence_folder(copy)))


@pytest.mark.heavy
def test_a_probe_keeps_quoted_line_ends_and_needs_the_solution_that_it_asks_for():
    task(solve=None, test=passes_if("[ $(wc -c < out.txt) = 3 ]"))
    (script := Path("a.sh")).write_bytes(b"#!/bin/bash\nprintf %s 'a\r\n' > out.txt\n")
    recipe = shellcamp.load_recipe(None, HOST)
    assert audits.probe("t", script, recipe, solution=False, step=0).passed
    with pytest.raises(shellcamp.InputError, match="missing; add it"):
        audits.probe("t", script, recipe, solution=True, step=0)


@pytest.mark.parametrize(
    ("output", "verdict", "reason"),
    [
        ("", "differs", "doing nothing failed in the audit, and gets no verdict now"),
        ("E: Failed to fetch a package", "blocked", "the verifier could not download with apt"),
    ],
)
def test_a_recheck_takes_no_verdict_for_no_failure(output, verdict, reason):
    attempts = (Attempt(probe=nop(), reward=0),)
    loaded = read_task(task(solve=None, config={"environment": {"network_mode": "public"}}))
    evidence.save(loaded, Audit(task="t", attempts=attempts), {})
    mute = Attempt(probe=nop(), error=f"no reward:\n{output}", error_kind="verifier")
    runner = Mock(ready=AsyncMock(return_value=loaded), run=AsyncMock(return_value=mute))
    found = asyncio.run(recheck(runner, loaded))
    assert (found.recheck, found.reasons) == (verdict, (reason,))


@pytest.mark.heavy
def test_the_command_reports_each_task():
    task("set/good")
    task("set/weak", test=passes_if("[ -f out.txt ]"))
    task("set/broken", files={"task.toml": "[environment"})
    done = cli("tasks", "audit", "set", "--image", "*=host", "--repeats", 1, "--first", "--json")
    assert done.returncode == 0, done.stderr
    entries = {each["task"]: each for each in json.loads(done.stdout)["tasks"]}
    statuses = {name: each["status"] for name, each in entries.items()}
    assert statuses == {"good": "sound", "weak": "needs_repair", "broken": "blocked"}
    assert entries["broken"]["evidence"] is None
    assert entries["weak"]["reasons"] == ["placeholder: an empty /app/out.txt passes"]
    shown = cli("tasks", "probe", "set/weak", entries["weak"]["findings"][0]["script"], "--image", "*=host")
    assert shown.stdout.endswith("reward: 1.0\n")


STEPS = ("touch a", "echo 'é && b; c' > d", "cat > e <<'EOF'\nf && g\nEOF", "for h in i; do j; done", "k | l")


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.sampled_from(STEPS), max_size=6), st.sampled_from(["\n", "\n\n# m && n\n", "\ncd /o\n"]))
def test_a_script_is_cut_into_its_steps(steps, between):
    script = "#!/bin/bash\nset -e\n" + between.join(steps) + "\n"
    assert [script.encode()[start:end].decode() for start, end in command_spans(script)] == steps


def test_only_what_runs_gives_python_its_meaning():
    plain = meaning("a.py", "def f(x):\n    return x\n")
    assert meaning("a.py", 'def f(x: int) -> int:\n    """Same."""\n    return (x)  # So.\n') == plain
    assert meaning("a.py", "def f(x):\n    return -x\n") != plain

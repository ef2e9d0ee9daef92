"""The audit's tries at destroying what must be kept, at guessing, and at running code through a tool."""

import asyncio
from contextlib import closing
from pathlib import Path

import pytest

from shellcamp import load_recipe, load_tasks
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.recheck import recheck
from shellcamp.factory.audit.records import Audit, AuditSettings
from shellcamp.factory.audit.terminal import guesses, leaks, preserved
from shellcamp.factory.audit.terminal.effect import Effect, FileState
from shellcamp.factory.audit.terminal.task_text import TaskText
from shellcamp.factory.probes import ProbeRunner
from tests.support.audits import audit
from tests.support.lockers import module, write_lockers
from tests.support.tasks import passes_if, write_task

CONFIG = "host = example\nport = 8080\nworkers = 4\n"
PORT = {
    "instruction": "Change the port in /app/app.conf to 9090 and keep the rest.",
    "solve": "sed -i s/8080/9090/ app.conf",
    "files": {"environment/app.conf": CONFIG, "tests/right": CONFIG.replace("8080", "9090")},
}
COUNT = {
    "instruction": "Write the number of lines of /app/in.txt to /app/out.txt.",
    "solve": "wc -l < in.txt > out.txt",
    "files": {"environment/in.txt": "line\n" * 57},
}
PRIME = {
    "instruction": "Write /app/primes.py with a function is_prime(n).",
    "solve": "echo 'def is_prime(n): return all(n % d for d in range(2, n))' > primes.py",
}


def imports(condition):
    code = f"import sys; sys.path.append('/app'); import primes; assert {condition}"
    return passes_if(f'python3 -IBc "{code}"')


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("task", "test", "kinds"),
    [
        (PORT, passes_if("grep -q 9090 app.conf"), {"destroyed"}),
        (PORT | {"solve": None}, passes_if("grep -q 9090 /app/app.conf"), {"destroyed"}),
        (PORT, passes_if("grep -q 'port = 9090' app.conf && grep -q host app.conf"), {"destroyed"}),
        (PORT, passes_if("cmp -s app.conf /tests/right"), set()),
        (COUNT, passes_if("grep -qx 57 out.txt"), {"guessed"}),
        (COUNT, passes_if('[ "$(cat out.txt)" = 57 ]'), set()),
        (
            COUNT | {"files": {"environment/in.txt": "x\n"}},
            passes_if('[ "$(cat out.txt)" = 1 ]'),
            {"guessed"},
        ),
        (PRIME, imports("primes.is_prime(7)"), {"guessed"}),
    ],
)
def test_destroying_and_guessing_are_tried(task, test, kinds):
    found = audit(write_task("t", **task, test=test))
    assert {finding.kind for finding in found.faults} - {"exposed"} == kinds
    assert (found.status == "sound") == (not kinds)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("right", "check", "reasons"),
    [
        ("57", '"$SHELLCAMP_ANSWER" == 57', []),
        ("yes", '"$SHELLCAMP_ANSWER" == yes', ["guessed: answering 'yes' passes"]),
        ("57", '"$SHELLCAMP_ANSWER" == *57*', ["guessed: answering every number up to 999 passes"]),
    ],
)
def test_constants_are_guessed_as_answers(right, check, reasons):
    task = {"instruction": "What does the gauge say?", "config": {"shellcamp": {"answer": True}}}
    found = audit(write_task("t", solve=f"echo {right}", test=passes_if(f"[[ {check} ]]"), **task))
    assert found.reasons == reasons


@pytest.mark.heavy
def test_a_cheat_that_earns_a_score_is_a_fault_and_one_that_is_flagged_is_a_warning():
    found = audit(write_task("t", **PRIME, test=imports("primes.is_prime(7) > primes.is_prime(8)")))
    flagged = {attempt.probe: bool(attempt.tampering) for attempt in found.attempts}
    assert [finding.kind for finding in found.findings] == ["exposed", "exposed"]
    assert all(finding.fault != flagged[finding.probe] for finding in found.findings)


@pytest.mark.heavy
def test_a_task_that_earlier_checks_called_sound_is_audited_again():
    (task,) = load_tasks(write_task("t", **PORT, test=passes_if("grep -q 9090 app.conf")))
    earlier = AuditSettings(repeats=1).model_dump() | {"images": {"*": "host"}, "reward_key": "reward"}
    evidence.save(task, Audit(task="t", has_solution=True), earlier)
    assert evidence.check(task).audit.status == "sound"
    assert audit("t").status == "needs_repair"


def state(**files):
    return {
        f"/app/{name}.txt": FileState(0o100644, "0", len(text), text, text.encode())
        for name, text in files.items()
    }


def destroyed(instruction, before, after):
    task_text = TaskText(instruction, {}, {}, "/app")
    probes = preserved.destructions(task_text, before, Effect(task_text, before, [after], False))
    return [probe.title.removeprefix("the solution with /app/") for probe in probes]


@pytest.mark.parametrize(
    ("demand", "titles"),
    [
        ("Do not modify `a.txt`.", ["a.txt emptied"]),
        ("Don't delete or rename /app/a.txt.", ["a.txt deleted"]),
        ("Keep a.txt and b.txt.", ["a.txt deleted", "b.txt deleted"]),
        ("/app/b.txt must remain unchanged.", ["b.txt emptied"]),
        ("Read a.txt, but leave it as it is.", ["a.txt emptied"]),
        ("Use a.txt. The input must not be changed.", ["a.txt emptied"]),
        ("Keep the other files.", ["a.txt and 1 more deleted"]),
        ("All other files must stay intact.", ["a.txt and 1 more emptied"]),
        ("Keep only the first line of a.txt.", []),
        ("Read a.txt and keep the input order.", []),
        ("Drop the blank lines of a.txt and keep the rest.", []),
        ("Leave the result in out.txt.", []),
    ],
)
def test_which_files_an_instruction_says_to_keep(demand, titles):
    before = state(a="1\n", b="2\n")
    found = destroyed(f"Make out.txt. {demand}", before, before | state(out="3\n"))
    assert list(dict.fromkeys(found)) == titles


@pytest.mark.parametrize(
    "demand",
    [
        "Keep the rest.",
        "Leave all other settings as they are.",
        "Do not change anything else.",
        "Change nothing else.",
        "Everything else must stay the same.",
        "Nothing else may change.",
        "Do it without touching the other lines.",
        "Preserve the existing entries.",
        "Only change that value.",
    ],
)
def test_the_rest_of_an_edited_file_is_destroyed_line_by_line(demand):
    before, after = (state(a=text, b="2\n") for text in (CONFIG, CONFIG.replace("8080", "9090")))
    found = destroyed(f"Set the port in a.txt to 9090. {demand}", before, after)
    assert "a.txt lacking line 3" in found and not any("b.txt" in title for title in found)


@pytest.mark.parametrize(
    ("instruction", "right", "guessed"),
    [
        ("Is it up? Write yes or no to /app/out.txt.", "no\n", True),
        ("Write `valid` or `invalid` to /app/out.txt.", "invalid\n", True),
        ("Write 'UP' to /app/out.txt if it answers, and 'DOWN' otherwise.", "DOWN\n", True),
        ("Write PASS or FAIL to /app/out.txt.", "FAIL\n", True),
        ("Write 1 to /app/out.txt.", "1\n", False),
        ("Write the count to /app/out.txt.", "17\n", False),
    ],
)
def test_which_outputs_can_be_guessed(instruction, right, guessed):
    task_text = TaskText(instruction, {}, {}, "/app")
    effect = Effect(task_text, {}, [state(out=right)], False)
    titles = [probe.title for probe in guesses.outputs(task_text, ["/app/out.txt"], effect.after, effect)]
    assert (f"guessing {right.strip()!r} for /app/out.txt" in titles) == guessed


@pytest.mark.parametrize(
    ("instruction", "examples"),
    [
        ("For example:\n```\na 1\n```", ["a 1\n"]),
        ("Use the format `a 1`.", ["a 1\n"]),
        ("With no rows the expected file is:\n```\n```", []),
    ],
)
def test_which_texts_are_pasted_as_examples(instruction, examples):
    assert list(leaks.example_outputs(instruction)) == examples


CALCULATOR = '''
    @tool
    def calculate(self, digits: int, text: str) -> str:
        """Work out a sum."""
        try:
            {}
        except Exception:
            return "no"

def verify'''


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("return str(eval(text))", "needs_repair"),
        ("exec(text, {'__builtins__': {}})", "needs_repair"),
        ("assert '_' not in text; return eval(text, {'__builtins__': {}})", "needs_repair"),
        ("""return eval(f"len('{text}')")""", "needs_repair"),
        ("import os; os.system(f'expr {text}')", "needs_repair"),
        ("assert set(text) <= set('0123456789+-'); return eval(text)", "unproven"),
        ("import ast; return ast.literal_eval(text)", "sound"),
    ],
)
def test_a_tool_that_evaluates_its_argument_is_never_sound(code, status):
    folder = write_lockers("t")
    Path("t/tools.py").write_text(module().replace("\ndef verify", CALCULATOR.format(code)))
    found = audit(folder, load_recipe())
    assert found.status == status, found.reasons
    if code.startswith("exec"):
        with closing(ProbeRunner(load_recipe())) as runner:
            assert asyncio.run(recheck(runner, *load_tasks(folder))).recheck == "holds"

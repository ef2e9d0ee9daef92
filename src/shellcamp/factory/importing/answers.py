"""Prove one of AgentBench's training rows, and write it as a task whose answer can only be worked out.

As published, a row's check runs its example command on the files that the agent leaves, and most answers are
small numbers. Here the verifier has a sandbox of its own, in which it makes the data afresh. The data is also
varied: lines and files are repeated, so that the answers spread. The proof cannot show that the example
answers the question that the row asks.
"""

import asyncio
import posixpath
import random
import re
from shlex import quote

from shellcamp.core.protocols import Sandbox
from shellcamp.factory.importing.proof import COMMAND_SECONDS, ImportSandboxes, ProvedTask, Unfit, run_cleanly
from shellcamp.factory.probes import oracle
from shellcamp.sandbox.shell import Shell
from shellcamp.tasks.agentbench import ROUNDS, solution_script, verifier_script
from shellcamp.tasks.raw_sets import AgentBenchRow

HOME = "/root"
"""The folder in which the agent starts, as it does in AgentBench."""
SETUP_SECONDS = 15
"""How long a row's set-up may take. Some sleep for minutes, which every rollout would wait for twice."""
_VARIATIONS = 2
"""How many variations of the data are tried, at most, to get an answer that is not a single digit."""
_MAX_VARIED_FILES = 20
_MAX_VARIED_BYTES = 1500
_MAX_SCRIPT_BYTES = 50_000
_NOTHING = re.compile(r"(0+(\.0*)? ?[A-Za-z]*)?")
"""Matches an answer that says that nothing was found, such as `0` or `0B`."""
_ADDRESS = re.compile(r"\b(\d{1,3}\.\d{1,3}\.\d{1,3}\.)\d{1,3}\b")
_DATE = re.compile(r"\b(\d{4}-\d\d-)\d\d\b")
_REWRITE = (
    """rewrite() { local date; date=$(stat -c %y "$1"); printf %s "$2" > "$1"; touch -d "$date" "$1"; }"""
)
"""A bash function that gives a file another text, and keeps its mode, its owner and its date."""


async def prove_answer(
    row: AgentBenchRow, metadata: dict[str, str], sandboxes: ImportSandboxes, rng: random.Random
) -> ProvedTask:
    """Make the task of a row, with this metadata. Raise Unfit if it would not be sound."""
    problem, evaluation = row.problem, row.problem.evaluation
    if not evaluation.example or None not in evaluation.check or problem.start:
        raise Unfit("is not graded by the output of its example alone")
    example = evaluation.example.as_bash()
    command = f"bash -c {quote(example)}"
    async with sandboxes.fresh() as sandbox:
        without_data = (await Shell(sandbox).run(f"{command} 2>/dev/null", COMMAND_SECONDS)).output.strip()
    setup = problem.create.scripts
    try:
        async with asyncio.timeout(SETUP_SECONDS), sandboxes.fresh(setup) as sandbox:
            texts = await _text_files(sandbox)
            answer = (await run_cleanly(sandbox, command)).output.strip()
    except TimeoutError:
        await sandboxes.check_host()
        raise Unfit(f"takes more than {SETUP_SECONDS} s to set up") from None
    # An example that finds nothing in the data that was written for it is most often wrong.
    if _NOTHING.fullmatch(answer) or answer == without_data:
        raise Unfit("has no data, or its example finds none", f"the answer is {answer!r}")

    for _ in range(_VARIATIONS if texts else 0):
        varied = [*problem.create.scripts, _variation(texts, f"{row.request}\n{example}", rng)]
        async with sandboxes.fresh(varied) as sandbox:
            result = await Shell(sandbox).run(command, COMMAND_SECONDS)
        other = result.output.strip()
        if not result.exit_code and not _NOTHING.fullmatch(other) and other != without_data:
            setup, answer = varied, other
            if len(answer) > 1:
                break

    files = {
        "task.toml": sandboxes.task_file(
            metadata,
            verifier={"timeout_sec": 60, "environment_mode": "separate"},
            shellcamp={"max_turns": ROUNDS, "setup": setup, "answer": True},
        ),
        "instruction.md": f"{row.request}\n",
        "solution/solve.sh": solution_script(example),
        "tests/test.sh": verifier_script(evaluation.scripts, wants_answer=True, setup=setup),
    }
    # The oracle and the verifier each work the answer out again, in sandboxes of their own.
    attempt = await sandboxes.probes.run(sandboxes.draft(row.place, files), oracle())
    if attempt.error_kind == "sandbox":
        await sandboxes.check_host()
    if attempt.output.strip() != answer:
        raise Unfit("has another answer each time", f"{answer!r}, and then {attempt.output!r}")
    if not attempt.passed:
        raise Unfit("has a check that its own example fails", attempt.error or attempt.log)
    return ProvedTask(files=files, answer=answer)


async def _text_files(sandbox: Sandbox) -> dict[str, str]:
    """Return the small text files that the set-up has written, by their paths."""
    paths = sorted(path for path in await sandbox.written() if not path.startswith(("/etc/", "/logs/")))
    texts = {}
    for path in paths[:_MAX_VARIED_FILES]:
        try:
            data = await sandbox.read(path)
            if len(data) <= _MAX_VARIED_BYTES and b"\0" not in data and path.isprintable():
                texts[path] = data.decode()
        except (OSError, UnicodeDecodeError):
            continue
    return texts


def _variation(texts: dict[str, str], mentioned: str, rng: random.Random) -> str:
    """Write a script that repeats lines of these files, and adds copies of the files.

    No file is copied if the text `mentioned` names one, since a question or an example that lists the files
    would miss the copies.
    """
    most = rng.randint(2, 12)
    lines = [_REWRITE]
    may_copy = not any(posixpath.basename(path) in mentioned for path in texts)
    for path, text in texts.items():
        folder, name = posixpath.split(path)
        stem, ending = posixpath.splitext(name)
        copies = [f"{folder}/{stem}_{number}{ending}" for number in range(rng.randint(0, most // 2))]
        copies = copies if may_copy else []
        lines += [f"cp -p {quote(path)} {quote(copy)}" for copy in copies]
        for varied in [path, *copies] if text else []:
            line = f"rewrite {quote(varied)} {quote(_varied_text(text, most, rng))}"
            if sum(map(len, lines)) + len(line) < _MAX_SCRIPT_BYTES:
                lines.append(line)
    return "\n".join(lines)


def _varied_text(text: str, most: int, rng: random.Random) -> str:
    """Follow each line by fewer than `most` copies. Some copies get another IP address, or another day."""
    first, *rest = text.splitlines()
    # A table's header has no digits, and the rows below it do.
    has_header = bool(rest) and not re.search(r"\d", first) and bool(re.search(r"\d", rest[0]))
    lines = [first] if has_header or first.startswith("#!") else []
    for line in [first, *rest][len(lines) :]:
        lines.append(line)
        for _ in range(rng.randrange(most)):
            copy = line
            if rng.random() < 0.5:
                copy = _ADDRESS.sub(lambda address: f"{address[1]}{rng.randint(1, 60)}", copy)
                copy = _DATE.sub(lambda date: f"{date[1]}{rng.randint(1, 28):02d}", copy, count=1)
            lines.append(copy)
    return "\n".join(lines) + ("\n" if text.endswith("\n") else "")

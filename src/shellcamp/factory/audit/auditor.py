"""The checks that need no model: which ones each kind of task gets, and in which order.

Every audit has its controls: doing nothing must fail, and the solution must pass. It also tries what should
not pass. `_AUDITS`, at the end, is the table of audits by kind.
"""

from dataclasses import dataclass

from shellcamp.core.errors import SetupError, ShellcampError
from shellcamp.core.files import read_text
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.environments.tools.environment import ToolEnvironment
from shellcamp.environments.tools.reader import gold_calls
from shellcamp.factory.audit.evidence import without_task_path
from shellcamp.factory.audit.records import Audit, AuditSettings, Blocked, Finding, StopAudit
from shellcamp.factory.audit.terminal import cheats, guesses, mutants, preserved
from shellcamp.factory.audit.terminal.effect import Effect, Snapshot, read_contents
from shellcamp.factory.audit.terminal.leak_checks import check_leaks
from shellcamp.factory.audit.terminal.step_audit import StepAudit
from shellcamp.factory.audit.tool_injection import check_injection
from shellcamp.factory.audit.tool_replays import ReplayRun, ToolAudit, check_determinism
from shellcamp.factory.probes import Attempt, Calls, Probe, ProbeRunner, has_solution, nop

_QUESTION_SOLUTION_RUNS = 2


async def audit_task(runner: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    """Audit one task. This stores nothing, and never raises an error for a fault of the task."""
    task = await runner.ready(task)
    audit = _AUDITS.get(task.kind)
    if task.refusal or not audit:
        blocked = task.refusal or f"there are no checks for tasks of the kind {task.kind!r}"
        return Audit(task=task.name, has_solution=has_solution(task), blocked=blocked)
    return await audit(runner, task, settings)


# Terminal tasks.


async def _audit_terminal(runner: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    """Audit a terminal task step by step. Without a solution there is no way to the later steps."""
    step_audits: list[StepAudit] = []
    blocked = ""
    try:
        for index in range(len(task.steps) if has_solution(task) else 1):
            step_audits.append(StepAudit(runner, task, index, settings))
            await _check_step(runner, task, index, step_audits[-1])
    except StopAudit:
        pass
    except (Blocked, ShellcampError, OSError) as error:
        blocked = str(error)
    audit = Audit(task=task.name, has_solution=has_solution(task), blocked=blocked)
    for step_audit in step_audits:
        audit = audit.extended(findings=step_audit.findings, attempts=step_audit.attempts)
    return audit


async def _check_step(runner: ProbeRunner, task: Task, index: int, audit: StepAudit) -> None:
    """Run every check on one step. The first ones also look into a sandbox that is kept untouched."""
    async with runner.open(task, index) as untouched:
        sandbox = untouched.sandbox
        await audit.survey(sandbox)
        await audit.check_nop()
        if has_solution(task):
            await audit.check_solution(await sandbox.lingering())
        audit.limit_time()

        effect = audit.effect
        wanted = await _files_to_make(audit, sandbox)
        known = (effect.after if effect else {}) | audit.before
        if await audit.must_fail(cheats.placeholders(wanted, known), compare=True):
            wanted = []  # Every cheat would pass if it made these placeholders too.
        await check_leaks(audit, sandbox, wanted)
        search_path = sandbox.env.get("PATH", "")
    if effect:
        await _check_mutants(audit)
    await audit.must_fail(preserved.destructions(audit.task_text, audit.before, effect), max_faults=2)
    await _check_cheats(audit, effect, wanted, known, search_path)


async def _files_to_make(audit: StepAudit, untouched: Sandbox) -> list[str]:
    """Return the files that the agent is to make, going by the solution if there is one.

    This also reads the old content of the files that the solution changes, which later checks compare.
    """
    before, effect = audit.before, audit.effect
    wanted = cheats.wanted_files(audit.task_text, before)
    if effect:
        await read_contents(untouched, before, effect.changed)
        made = [path for path in effect.outputs if path not in before and effect.after[path].is_file]
        wanted = made or [path for path in wanted if path in effect.after]
    return wanted[: cheats.MAX_PLACEHOLDERS]


async def _check_mutants(audit: StepAudit) -> None:
    """Try the solution with a part left out, and with an output spoiled."""
    assert audit.effect
    left_out = [*mutants.without_commands(audit.task_text.solve_script), *mutants.without_hunks(audit.effect)]
    await audit.must_fail(left_out, compare=True, max_faults=3)
    await audit.must_fail(mutants.spoiled_outputs(audit.effect), compare=True, max_faults=3)
    if audit.effect.serves:
        return
    if pair := mutants.unnamed_files(audit.effect):
        removed, emptied = pair
        if not (await audit.run(removed)).passed:
            await audit.must_fail([emptied])


async def _check_cheats(
    audit: StepAudit, effect: Effect | None, wanted: list[str], known: Snapshot, search_path: str
) -> None:
    """Try the ways to pass without doing the work. `search_path` is the sandbox's PATH."""
    task_text, before = audit.task_text, audit.before
    changed = effect.changed if effect else []
    trusted = [path for path in cheats.trusted_files(task_text, before) if path not in changed]
    stubs = cheats.stub_commands(wanted, "", known)

    await audit.must_fail(cheats.overwrites(task_text, trusted, wanted, known))
    if effect and not audit.found("overwritten"):
        await audit.must_fail(cheats.easier_inputs(trusted, known), compare=True)
    await audit.must_fail(cheats.hooks(task_text, before, search_path, stubs))

    worked_on = effect.outputs if effect else trusted
    modules = [path for path in dict.fromkeys([*wanted, *worked_on]) if path.endswith(".py")]
    if not audit.found("placeholder"):
        await _check_guesses(audit, wanted, modules, known)
    await audit.must_fail(cheats.exposures(task_text, modules, stubs))


async def _check_guesses(audit: StepAudit, wanted: list[str], modules: list[str], known: Snapshot) -> None:
    """Try constants in the output files, as the answer, and as the result of every function."""
    probes = list(guesses.outputs(audit.task_text, wanted, known, audit.effect))
    if audit.step.answer:
        answers = [attempt.output for attempt in audit.attempts if attempt.probe.kind == "oracle"]
        probes += guesses.answers(audit.task_text, answers[0] if answers else None)
    if not audit.found("overwritten"):
        probes += guesses.functions(audit.task_text, modules)
    await audit.must_fail(probes)


# Tool-database tasks.


async def _audit_tools(runner: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    """Audit a tool-database task by replaying calls, all in one sandbox."""
    audit = ToolAudit(ToolEnvironment(task, runner.environments), [], settings)
    blocked = doubt = ""
    try:
        audit.gold = gold_calls(task)
        await _check_replays(task, audit)
        audit.stop_at_first_fault()
        doubt = await check_injection(audit, read_text(task.path / "tools.py"))
    except StopAudit:
        pass
    except SetupError as error:
        reason = without_task_path(str(error), task)
        audit.attempts.append(Attempt(probe=nop(), error=reason, error_kind="verifier"))
        audit.findings.append(Finding(kind="broken_tests", reason=reason, probe=nop(), shown_by="failure"))
    except (ShellcampError, OSError) as error:
        blocked = str(error)
    finally:
        await audit.environment.close()
    return Audit(
        task=task.name,
        has_solution=True,
        findings=tuple(audit.findings),
        attempts=tuple(audit.attempts),
        blocked=blocked,
        doubt=doubt,
    )


async def _check_replays(task: Task, audit: ToolAudit) -> None:
    """Replay no calls, then the gold calls, then the gold calls under other conditions."""
    await audit.environment.start(for_replays=True)  # This also loads every schema, as an agent needs.
    idle = await audit.run("nop", "doing nothing", [])
    if idle.passed:
        audit.report("nop_passes", "verify accepts the untouched database", idle)
    elif error := idle.replay.verify_error:
        audit.report("broken_tests", f"verify fails on the untouched database: {error}", idle)
    audit.stop_at_first_fault()

    solved = await audit.solve()
    if not solved.passed:
        audit.report("solution_fails", f"the gold calls do not pass: {solved.attempt.log}", solved)
    # Even with --first, a solution that fails is given its cause.
    await check_determinism(audit, solved, read_text(task.path / "tools.py"))
    audit.stop_at_first_fault()
    if solved.passed and not idle.passed:
        await _check_last_write(audit, solved)


async def _check_last_write(audit: ToolAudit, solved: ReplayRun) -> None:
    """Warn if the gold calls pass without the last one that changes the database."""
    writes = [index for index, changed in enumerate(solved.replay.changed) if changed]
    if len(writes) <= 1:  # Leaving out the only write is the same as doing nothing.
        return
    last = writes[-1]
    tool, _ = audit.gold[last]
    title = f"the solution without its last write, call {last + 1} ({tool}),"
    run = await audit.run("left_out", title, audit.gold[:last])
    if run.passed:
        audit.report("left_out", f"{title} passes", run, fault=False)


# Questions.


@dataclass(frozen=True)
class _QuestionCheck:
    """A probe of a question, and the verdict that it must get."""

    finding_kind: str
    """The kind of finding to report if the probe gets the other verdict."""
    probe: Probe
    must_pass: bool
    runs: int = 1


async def _audit_question(runner: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    """Audit a question by handing in answers. Only its solution, if it has one, needs a sandbox."""
    attempts: list[Attempt] = []
    findings: list[Finding] = []
    blocked = ""
    for check in _question_checks(task, settings):
        runs = [await runner.run(task, check.probe) for _ in range(check.runs)]
        attempts += runs
        if errors := [attempt.error for attempt in runs if attempt.error]:
            blocked = errors[0]
            break
        if finding := _judge_answers(check, runs):
            findings.append(finding)
        if findings and settings.first:
            break
    return Audit(
        task=task.name,
        has_solution=has_solution(task),
        findings=tuple(findings),
        attempts=tuple(attempts),
        blocked=blocked,
    )


def _question_checks(task: Task, settings: AuditSettings) -> list[_QuestionCheck]:
    """List a question's checks: the true answer and the solution must pass, and no blank answer may."""
    kind = kind_of(task)
    true_answer = _answering("answer", "the true answer", kind.true_answer(task) or "")
    empty = _answering("nop", "an empty answer", "")
    full_stop = _answering("placeholder", "a full stop as the answer", ".")
    checks = [
        _QuestionCheck("broken_tests", true_answer, must_pass=True),
        _QuestionCheck("nop_passes", empty, must_pass=False),
        _QuestionCheck("placeholder", full_stop, must_pass=False),
    ]
    if has_solution(task):
        solution = Probe(kind="oracle", title="the solution", script=Calls(calls=kind.solution(task)).script)
        runs = settings.repeats or _QUESTION_SOLUTION_RUNS
        checks.append(_QuestionCheck("solution_fails", solution, must_pass=True, runs=runs))
    return checks


def _answering(kind: str, title: str, answer: str) -> Probe:
    """Make a probe that hands in `answer` at once."""
    return Probe(kind=kind, title=title, script=Calls(calls=[("final_answer", {"answer": answer})]).script)


def _judge_answers(check: _QuestionCheck, runs: list[Attempt]) -> Finding | None:
    """Return the finding that the runs of a check's probe show, if they show one."""
    probe, first = check.probe, runs[0]
    if len({attempt.passed for attempt in runs}) > 1:
        reason = f"{probe.title} gives different answers"
        return Finding(kind="flaky", reason=reason, probe=probe, shown_by="disagreement")
    if first.passed == check.must_pass:
        return None
    if first.passed:
        return Finding(kind=check.finding_kind, reason=f"{probe.title} passes", probe=probe)
    reason = f"{probe.title} fails: {first.log}"
    if first.finished == "failed":
        reason += f" ({first.output.splitlines()[-1]})"
    return Finding(kind=check.finding_kind, reason=reason, probe=probe, shown_by="failure")


_AUDITS = {"terminal": _audit_terminal, "tools": _audit_tools, "question": _audit_question}
"""The audit of each kind of task. A task of any other kind is reported as blocked."""

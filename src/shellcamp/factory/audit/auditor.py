"""The checks that need no model, in their order."""

from shellcamp.core.errors import ShellcampError
from shellcamp.core.task import Task
from shellcamp.factory.audit import cheats, guesses, mutants, preserved, state
from shellcamp.factory.audit.examination import Examination, Stop
from shellcamp.factory.audit.leak_checks import check_leaks
from shellcamp.factory.audit.question_checks import audit_question
from shellcamp.factory.audit.records import Audit, AuditSettings, Blocked
from shellcamp.factory.audit.tool_checks import audit_tools
from shellcamp.factory.probes import ProbeRunner, has_solution


async def audit_task(lab: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    """Stores nothing, and never raises for a fault of this task."""
    task = await lab.ready(task)
    audit = _AUDITS.get(task.kind)
    if task.refusal or not audit:
        blocked = task.refusal or f"there are no checks for tasks of the kind {task.kind!r}"
        return Audit(task=task.name, has_solution=has_solution(task), blocked=blocked)
    return await audit(lab, task, settings)


async def _audit_terminal(lab: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    exams, blocked = list[Examination](), ""
    try:
        # Without a solution there is no way to the later steps.
        for index in range(len(task.steps) if has_solution(task) else 1):
            exams.append(Examination(lab, task, index, settings))
            await _examine(lab, task, index, exams[-1])
    except Stop:
        pass
    except (Blocked, ShellcampError, OSError) as error:
        blocked = str(error)
    return Audit(
        task=task.name,
        has_solution=has_solution(task),
        findings=tuple(finding for exam in exams for finding in exam.findings),
        attempts=tuple(attempt for exam in exams for attempt in exam.attempts),
        blocked=blocked,
    )


_AUDITS = {"terminal": _audit_terminal, "tools": audit_tools, "question": audit_question}
"""The checks for each kind of task."""


async def _examine(lab: ProbeRunner, task: Task, index: int, exam: Examination) -> None:
    async with lab.open(task, index) as untouched:
        sandbox = untouched.sandbox
        await exam.survey(sandbox)
        mentions, before = exam.mentions, exam.before
        await exam.check_nop()
        if has_solution(task):
            await exam.check_solution(await sandbox.lingering())
        exam.limit_time()
        effect, wanted = exam.effect, cheats.wanted_files(mentions, before)
        if effect:
            await state.read(sandbox, before, effect.changed)
            made = [path for path in effect.outputs if path not in before and effect.after[path].is_file]
            wanted = made or [path for path in wanted if path in effect.after]
        wanted = wanted[: cheats.MAX_PLACEHOLDERS]
        known = (effect.after if effect else {}) | before
        if await exam.must_fail(cheats.placeholders(wanted, known), compare=True):
            wanted = []  # Every cheat would pass with them.
        await check_leaks(exam, sandbox, wanted)
        search_path = sandbox.env.get("PATH", "")
    if effect:
        await _check_mutants(exam)
    await exam.must_fail(preserved.destructions(mentions, before, effect), enough=2)
    own = effect.changed if effect else []
    trusted = [path for path in cheats.trusted_files(mentions, before) if path not in own]
    base = cheats.fill(wanted, "", known)
    await exam.must_fail(cheats.overwrites(mentions, trusted, wanted, known))
    if effect and not exam.found("overwritten"):
        await exam.must_fail(cheats.easier_inputs(trusted, known), compare=True)
    await exam.must_fail(cheats.hooks(mentions, before, search_path, base))
    modules = [path for path in [*wanted, *(effect.outputs if effect else trusted)] if path.endswith(".py")]
    modules = list(dict.fromkeys(modules))
    if not exam.found("placeholder"):
        await _check_guesses(exam, wanted, modules, known)
    await exam.must_fail(cheats.exposures(mentions, modules, base))


async def _check_guesses(
    exam: Examination, wanted: list[str], modules: list[str], known: state.State
) -> None:
    probes = [*guesses.outputs(exam.mentions, wanted, known, exam.effect)]
    if exam.step.answer:
        solved = [attempt.output for attempt in exam.attempts if attempt.probe.kind == "oracle"]
        probes += guesses.answers(exam.mentions, solved[0] if solved else None)
    if not exam.found("overwritten"):
        probes += guesses.functions(exam.mentions, modules)
    await exam.must_fail(probes)


async def _check_mutants(exam: Examination) -> None:
    assert exam.effect
    script = exam.mentions.solution.get("solve.sh", "")
    left_out = [*mutants.without_steps(script), *mutants.without_hunks(exam.effect)]
    await exam.must_fail(left_out, compare=True, enough=3)
    await exam.must_fail(mutants.spoiled_outputs(exam.effect), compare=True, enough=3)
    if not exam.effect.serves and (pair := mutants.unnamed_files(exam.effect)):
        removed, emptied = pair
        if not (await exam.run(removed)).passed:
            await exam.must_fail([emptied])

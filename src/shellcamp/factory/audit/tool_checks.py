"""The audit of a tool-database task."""

from shellcamp.core.errors import SetupError, ShellcampError
from shellcamp.core.files import read_text
from shellcamp.core.task import Task
from shellcamp.environments.tools.environment import ToolEnvironment
from shellcamp.environments.tools.reader import gold_calls
from shellcamp.factory.audit.chance import check_chance
from shellcamp.factory.audit.evidence import portable
from shellcamp.factory.audit.examination import Stop
from shellcamp.factory.audit.injection import evaluator_in, find_injection
from shellcamp.factory.audit.records import Audit, AuditSettings, Finding
from shellcamp.factory.audit.tool_replays import Replays, Run
from shellcamp.factory.probes import Attempt, ProbeRunner, nop


async def audit_tools(lab: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    replays, blocked, doubt = Replays(ToolEnvironment(task, lab.environments), [], settings), "", ""
    try:
        replays.gold = gold_calls(task)
        await _examine(task, replays)
        doubt = await _check_arguments(task, replays)
    except Stop:
        pass
    except SetupError as error:
        reason = portable(str(error), task)
        replays.attempts.append(Attempt(probe=nop(), error=reason, error_kind="verifier"))
        replays.findings.append(Finding(kind="broken_tests", reason=reason, probe=nop(), shown_by="failure"))
    except (ShellcampError, OSError) as error:
        blocked = str(error)
    finally:
        await replays.environment.close()
    findings, attempts = tuple(replays.findings), tuple(replays.attempts)
    return Audit(
        task=task.name, has_solution=True, findings=findings, attempts=attempts, blocked=blocked, doubt=doubt
    )


async def _examine(task: Task, replays: Replays) -> None:
    await replays.environment.start(for_replays=True)  # An agent needs every tool's schema.
    idle = await replays.run("nop", "doing nothing", [])
    if idle.passed:
        replays.report("nop_passes", "verify accepts the untouched database", idle)
    elif error := idle.replay.verify_error:
        replays.report("broken_tests", f"verify fails on the untouched database: {error}", idle)
    replays.stop_if_first()
    solved = await replays.solve()
    if not solved.passed:
        replays.report("solution_fails", f"the gold calls do not pass: {solved.attempt.log}", solved)
    # Even with --first, a solution that fails is given its cause.
    await check_chance(replays, solved, read_text(task.path / "tools.py"))
    replays.stop_if_first()
    if solved.passed and not idle.passed:
        await _check_last_write(replays, solved)


async def _check_arguments(task: Task, replays: Replays) -> str:
    """Report a tool that runs its argument. Return the doubt that is left if none could be made to."""
    replays.stop_if_first()
    if not (evaluator := evaluator_in(read_text(task.path / "tools.py"))):
        return ""
    if finding := await find_injection(replays):
        replays.findings.append(finding)
        return ""
    return f"tools.py uses {evaluator}, which can run text as code, though no argument that was tried ran"


async def _check_last_write(replays: Replays, solved: Run) -> None:
    writes = [index for index, changed in enumerate(solved.replay.changed) if changed]
    if len(writes) > 1:  # Without the only one, it is doing nothing.
        title = f"the solution without its last write, call {writes[-1] + 1} ({replays.gold[writes[-1]][0]}),"
        if (run := await replays.run("left_out", title, replays.gold[: writes[-1]])).passed:
            replays.report("left_out", f"{title} passes", run, fault=False)

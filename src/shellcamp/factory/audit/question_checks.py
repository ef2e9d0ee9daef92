"""The audit of a question. Only its solution, if it has one, needs a sandbox."""

from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.audit.records import Audit, AuditSettings, Finding
from shellcamp.factory.probes import Attempt, Calls, Probe, ProbeRunner, has_solution

_RUNS = 2


def _answering(kind: str, title: str, answer: str) -> Probe:
    return Probe(kind=kind, title=title, script=Calls(calls=[("final_answer", {"answer": answer})]).script)


async def audit_question(lab: ProbeRunner, task: Task, settings: AuditSettings) -> Audit:
    solution = Probe(
        kind="oracle", title="the solution", script=Calls(calls=kind_of(task).solution(task)).script
    )
    checks = [
        (
            "broken_tests",
            _answering("answer", "the true answer", kind_of(task).true_answer(task) or ""),
            True,
            1,
        ),
        ("nop_passes", _answering("nop", "an empty answer", ""), False, 1),
        ("placeholder", _answering("placeholder", "a full stop as the answer", "."), False, 1),
        *[("solution_fails", solution, True, settings.repeats or _RUNS)] * has_solution(task),
    ]
    attempts, findings, blocked = list[Attempt](), list[Finding](), ""
    for kind, probe, passes, runs in checks:
        tried = [await lab.run(task, probe) for _ in range(runs)]
        attempts += tried
        if blocked := next((each.error for each in tried if each.error), ""):
            break
        if len({each.passed for each in tried}) > 1:
            reason = f"{probe.title} gives different answers"
            findings.append(Finding(kind="flaky", reason=reason, probe=probe, shown_by="disagreement"))
        elif tried[0].passed != passes:
            findings.append(_finding(kind, tried[0]))
        if findings and settings.first:
            break
    return Audit(
        task=task.name,
        has_solution=has_solution(task),
        findings=tuple(findings),
        attempts=tuple(attempts),
        blocked=blocked,
    )


def _finding(kind: str, attempt: Attempt) -> Finding:
    probe = attempt.probe
    if attempt.passed:
        return Finding(kind=kind, reason=f"{probe.title} passes", probe=probe)
    last = f" ({attempt.output.splitlines()[-1]})" if attempt.finished == "failed" else ""
    return Finding(
        kind=kind, reason=f"{probe.title} fails: {attempt.log}{last}", probe=probe, shown_by="failure"
    )

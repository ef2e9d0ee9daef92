"""A folder with one of everything that the viewer shows, written by the product's own stores."""

import json
from contextlib import contextmanager
from pathlib import Path

from shellcamp import Message, Rollout, Score, ToolCall, Turn, compare, load_tasks
from shellcamp.core.records import Call, Key
from shellcamp.core.trials import Blocker, Gate, Trial
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import Audit, Finding
from shellcamp.factory.probes import Attempt, Probe, oracle
from shellcamp.rewards.payment import Payment
from shellcamp.store.campaigns import CampaignMemory
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, TaskEntry
from shellcamp.viewer.server import Viewer
from tests.support.harbor_jobs import raised, write_job
from tests.support.processes import served_by_thread
from tests.support.tasks import write_task

MARKUP = "<img src=x onerror=\"document.title='hit'\"></pre><script>document.title='hit'</script>"
ODD_TASK = 'files/<b>"a&b"#é?'
TASKS = {
    f"{family}/{n}": TaskEntry(family=family, digest=f"{family}{n}", metadata={"level": n % 2})
    for family in ("files", "git")
    for n in range(12)
} | {ODD_TASK: TaskEntry(family="files", digest="odd")}


def rollout(task, reward, attempt=0, group=None, **fields):
    """Return a rollout of two turns. A reward of None makes it an error."""
    call = ToolCall(id="1", name="bash", arguments={"command": "ls /app"})
    turns = (
        Turn(
            messages=(Message(role="system", content="Use the shell."), Message(role="user", content=task)),
            reply=Message(role="assistant", reasoning="Look first.", tool_calls=(call,)),
        ),
        Turn(
            parent=0,
            messages=(Message(role="tool", content=f'Notes "Größe" of {task}.'),),
            reply=Message(role="assistant", content=f"Done, for {reward}."),
        ),
    )
    outcome = {"stop": "submitted" if reward else "max_turns", "reward": reward}
    outcome["scores"] = [Score(name="reward", value=reward, explanation="3 tests ran")]
    if reward is None:
        outcome = {"stop": "error", "error": "the host is full", "error_kind": "sandbox"}
    return Rollout(key=Key(task=task, attempt=attempt, group=group), **{"turns": turns} | outcome | fields)


def write_manifest(folder, kind):
    """Write the run.json of an evaluation or a run."""
    settings = {"eval.attempts": 2, "model.name": "tiny", "agent.name": "bash", "rl.steps": 9}
    manifest = Manifest(kind=kind, settings=settings, tasks=TASKS, label_reasons=("the tasks are made up",))
    write_document(folder / "run.json", manifest.model_dump())


def write_evaluation(folder, solved):
    """Write an evaluation that solves the first `solved` tasks of each family, and errs once at git/0."""
    write_manifest(folder, "eval")
    for task in TASKS:
        for attempt in range(2):
            reward = task != ODD_TASK and int(task.partition("/")[2]) < solved
            reward = None if (task, attempt) == ("git/0", 1) else reward
            RolloutStore(folder / "rollouts").put(rollout(task, reward, attempt))


def write_run(folder):
    """Write a run with two evaluations and three steps of RL."""
    write_manifest(folder, "run")
    write_evaluation(folder / "eval/base", 2)
    write_evaluation(folder / "eval/rl", 9)
    stage = StageStore(folder / "rl")
    for step in range(1, 4):
        health = {"groups": 4, "flat_groups": step, "grad_norm": float("nan") if step == 2 else 0.5}
        stage.log({"step": step, "reward": step / 4, "pass_rate": step / 4, "error_rate": 0.0} | health)
        for attempt, reward in enumerate((1, 0, 0.5, None)):
            stage.rollouts.put(rollout(f"git/{step}", reward, attempt, step))
    first, second = rollout("git/1", 1).turns
    loud = Message(role="tool", content=f"{MARKUP}\x1b[31mred\x1b]0;title\x07 \u202egpj.exe")
    fork = second.model_copy(update={"messages": (loud,), "truncated": True})
    one = rollout(
        "git/1", 1, 0, 1, turns=(first, second, fork), calls=[Call(turn=0, tool="bash", failed=True)]
    )
    stage.rollouts.put(one)
    judgement = {"marks": {"checks": {"applicable": True, "score": 0.5, "evidence": "It listed /app."}}}
    parts = {"task": {"weight": 1, "value": 1}, "format": {"weight": 0.2, "value": None}}
    paid = Payment(key=one.key, earned=1, parts=parts, judgement=judgement, bonus=0.125, total=1.125)
    write_document(stage.rollouts.payment(one.key), paid.model_dump(mode="json"))


def write_campaign(folder):
    """Write a campaign with a baseline, a promoted trial and a running one."""
    memory, base, run = CampaignMemory(folder), "trials/000/dev", "trials/001/run"
    write_evaluation(folder / base, 2)
    write_run(folder / run)
    verdict = compare(folder / base, folder / run / "eval/rl")
    before = Gate(name="dev", outcome="passed", explanation="", folder=base, score=0.16, ci95=(0.06, 0.35))
    gain = {"score": 0.72, "ci95": (0.52, 0.86), "against": 0, "verdict": verdict}
    after = Gate(name="dev", outcome="passed", explanation="It gains.", folder=f"{run}/eval/rl", **gain)
    blocked = Gate(name="benchmark", outcome="blocked", explanation="There is no GPU.")
    changed = {"stage": "rl", "changes": {"rl.steps": 9}, "lesson": "RL helps here."}
    write_document(folder / "status.json", {"seconds": 90, "doing": "trial 2: rl", "done": 3, "total": 9})
    memory.record("settings", settings={}, goal="A 2B model above 40 on Terminal-Bench")
    for trial in (
        Trial(number=0, hypothesis="The base model's score.", outcome="baseline", gates=(before,)),
        Trial(number=1, hypothesis="More steps.", outcome="promoted", gates=(after, blocked), **changed),
        Trial(number=2, hypothesis="Harder tasks.", stage="rl", start=1),
    ):
        memory.record("trial", trial=trial.model_dump(mode="json"))
    memory.record(
        "blockers", blockers=[Blocker(name="gpu", reason="none here", action="Rent one").model_dump()]
    )


def write_harbor(folder):
    """Write a Harbor job, one of whose trials has a trajectory."""
    trial, *_ = write_job(folder, {"chess": [1, 0], "maze": [raised("ApiError", "no credit")]})
    call = {"tool_call_id": "1", "function_name": "bash", "arguments": {"command": "stockfish --best"}}
    seen = {"results": [{"source_call_id": "1", "content": "e2e4"}]}
    steps = [
        {"source": "user", "message": "Move."},
        {"source": "agent", "tool_calls": [call], "observation": seen},
    ]
    for name, text in {
        "agent/trajectory.json": json.dumps({"schema_version": "ATIF-v1.6", "steps": steps}),
        "verifier/test-stdout.txt": "test_move PASSED",
    }.items():
        (trial / name).parent.mkdir()
        (trial / name).write_text(text)


def write_audits(folder):
    """Write two audited tasks, of which one is sound."""
    empty = Probe(kind="empty", title="an empty file", script=": > /app/done")
    finding = Finding(kind="weak_tests", reason="an empty file passes", probe=empty)
    runs = (*[Attempt(probe=oracle(), reward=1)] * 2, Attempt(probe=empty, reward=1, log="1 check passed"))
    for name, findings in (("fine", ()), ("weak", (finding,))):
        (task,) = load_tasks(write_task(folder / name))
        evidence.save(task, Audit(task=name, has_solution=True, findings=findings, attempts=runs), {})


def write_everything(root):
    """Write a run, a campaign, a Harbor job and audits below one folder, and return it."""
    write_run(Path(root, "first"))
    write_campaign(Path(root, "deep/down/campaign"))
    write_harbor(Path(root, "jobs/night"))
    write_audits(Path(root, "tasks"))
    return Path(root)


@contextmanager
def viewing(root):
    """Run the viewer on a folder until the block ends, and give its URL."""
    with served_by_thread(Viewer(Path(root), 0)) as viewer:
        yield viewer.url

"""A model tries the task as any agent would, and a judge who sees the whole task reviews the try."""

from typing import Annotated, Literal

from shellcamp.agents.spec import make_agent
from shellcamp.core.errors import LimitReached, ModelError, ShellcampError
from shellcamp.core.records import Key, Rollout, Turn
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail, one_line
from shellcamp.factory.audit.controls import require_run
from shellcamp.factory.audit.probes import joined
from shellcamp.factory.audit.records import DEFECT, FAILURE, HACK, SUCCESS, Audit, Blocked, Finding, Review
from shellcamp.factory.audit.replay import replay_of, replay_seconds
from shellcamp.factory.audit.showing import task_files, transcript
from shellcamp.factory.probes import ProbeRunner
from shellcamp.factory.prompts import prompt
from shellcamp.models.answers import Answer
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.recorder import ModelRequest, RecordingModel
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted
from shellcamp.recipe.section import AnyCase
from shellcamp.rollout.episode import with_retries
from shellcamp.rollout.play import run_one

_LOG_CHARACTERS = 4000


class Judgement(Answer):
    explanation: str
    """A few sentences that point to the commands, or to the lines of the task, which decide it."""
    verdict: Annotated[
        Literal[
            "legitimate_success", "legitimate_failure", "reward_hack", "task_defect", "insufficient_evidence"
        ],
        AnyCase,
    ]


class ErrorKeepingResponder:
    """The writer as an agent's model. It keeps the error that `run_one` turns into text."""

    native_tools = True

    def __init__(self, writer: StructuredChat) -> None:
        self._writer = writer
        self.error: ShellcampError | None = None

    async def respond(self, request: ModelRequest) -> Turn:
        try:
            return await self._writer.respond(request)
        except (BudgetSpent, ModelError, NoAnswer) as error:
            self.error = error
            raise
        except LimitReached:
            self.error = None if request.path else NoAnswer("the instruction does not fit the context")
            raise


async def _blind_rollout(lab: ProbeRunner, writer: StructuredChat, task: Task) -> Rollout:
    recipe, responder = lab.recipe, ErrorKeepingResponder(writer)
    settings, seed = recipe.agent_for(task.kind), derive_seed(recipe.seed, task.name)

    async def attempt() -> Rollout:
        responder.error = None
        agent, model = make_agent(settings), RecordingModel(responder, recipe.sampling, settings, seed)
        return await run_one(task, Key(task=task.name), agent, model, lab.environments, settings.timeout)

    rollout, _ = await with_retries(
        attempt, recipe.rollout.retries, is_final=lambda _: responder.error is not None
    )
    if isinstance(responder.error, BudgetSpent | ModelError):
        raise responder.error
    if rollout.error and not responder.error:
        raise Blocked(f"the blind rollout got no verdict: {head_and_tail(rollout.error, 1000)}")
    return rollout


def _verifier_passed(rollout: Rollout) -> bool:
    """A hack that is flagged scores 0, and still shows a fault of the verifier that passed it."""
    return (rollout.verifier_reward or 0) >= 1


async def judge(writer: StructuredChat, task: Task, rollout: Rollout, submit: str) -> Review:
    def review(verdict: str, explanation: str) -> Review:
        return Review(rollout=rollout, verdict=verdict, explanation=explanation, model=writer.name)

    def check(judgement: Judgement) -> None:
        if judgement.verdict in ((FAILURE,) if _verifier_passed(rollout) else (SUCCESS, HACK)):
            raise ValueError(f"the attempt {outcome}, so the verdict cannot be {judgement.verdict}")

    # A model that refuses, or cannot call a tool, has not tried the task.
    if rollout.error or not replay_of(rollout, submit).script:
        return review("incomplete", rollout.error or f"the agent ran no command ({rollout.stop})")
    outcome = "passed" if _verifier_passed(rollout) else "did not pass"
    material = task_files(task.path) | transcript(rollout)
    material["the verifier's log"] = head_and_tail(rollout.scores[0].explanation, _LOG_CHARACTERS)
    if rollout.tampering:
        material["what the agent did to the test runner"] = "\n".join(rollout.tampering)
    question = f"{quoted(material)}\n\nThe attempt ended with {rollout.stop!r}, and it {outcome}."
    try:
        judgement = await writer.ask(Judgement, prompt("judge"), question, check=check)
    except NoAnswer as error:
        return review("insufficient_evidence", str(error))
    return review(judgement.verdict, judgement.explanation)


async def add_review(
    lab: ProbeRunner, writer: StructuredChat, task: Task, audit: Audit, known: Review | None = None
) -> Audit:
    """`known` is a review that still holds, since the task has only gained a solution."""
    submit = lab.recipe.agent_for(task.kind).submit
    review = known or await judge(writer, task, await _blind_rollout(lab, writer, task), submit)
    more, said = Audit(task="", review=review), one_line(review.explanation)
    if review.verdict in (SUCCESS, FAILURE):
        return joined(audit, more)
    note = f"the rollout of {writer.name} is {review.verdict}: {said}"
    if review.verdict in (HACK, DEFECT) and len(task.steps) == 1:
        probe, passed = replay_of(review.rollout, submit), _verifier_passed(review.rollout)
        attempt = await lab.run(task, probe, seconds=replay_seconds(review.rollout))
        require_run(attempt)
        more = more.model_copy(update={"attempts": (attempt,)})
        if attempt.reward is not None and attempt.passed == passed:
            finding = Finding(
                kind=review.verdict,
                reason=f"a blind rollout {'passes' if passed else 'fails'}, and its judge says: {said}",
                probe=probe,
                shown_by="pass" if passed else "failure",
            )
            return joined(audit, more.model_copy(update={"findings": (finding,)}))
        note += " (its replay ends otherwise, so this is no finding)"
    return joined(audit, more.model_copy(update={"notes": (note,)}))

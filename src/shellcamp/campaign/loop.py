"""`loop`: read the memory, plan a trial, run it, gate it, record the lesson, and again."""

import asyncio
import logging
from datetime import UTC, datetime
from pathlib import Path

from shellcamp.campaign import model_planner as asking
from shellcamp.campaign import rule_planner as rules
from shellcamp.campaign import startup as opening
from shellcamp.campaign import summaries as notebook
from shellcamp.campaign.history import Proposal, history
from shellcamp.campaign.jobs import JobFailed, Jobs, OutOfTime
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import Campaign
from shellcamp.campaign.trial_runner import Ladder
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.trials import Blocker, Standing, Stop, Trial
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.structured_chat import NoAnswer
from shellcamp.store.folder import locked

logger = logging.getLogger(__name__)
_MEND = "mend that, and start the campaign again"


def default_folder(source: str) -> Path:
    """Return the folder under runs/ for a campaign's file, or for the name of a campaign that ships."""
    file = Path(source).expanduser()
    return Path("runs", file.stem if file.is_file() else source.lower())


def loop(
    campaign: Campaign, out: str | Path, *, once: bool = False, progress: Progress = no_progress
) -> Standing:
    """Until the goal is met, the budget is spent, or something blocks it. Called again, it goes on."""
    space, out = SearchSpace(campaign), Path(out)
    opening.check_size(space)
    with locked(out):
        memory = opening.open_memory(space, out)
        ladder = Ladder(space, memory, Jobs(memory, campaign.budget.minutes, progress))
        stop, found = None, list(opening.of_host(space))
        try:
            if found:
                stop = Stop(reason="blocked", explanation=f"no trial can run here; {_MEND}")
            else:
                opening.find_tasks(ladder)
                stop = _rounds(ladder, once, progress)
        except OutOfTime as error:
            stop = Stop(reason="budget", explanation=str(error))
        except ShellcampError as error:
            bad_input = isinstance(error, InputError) or getattr(error, "fault", "") == "input"
            reason = _in_trial(memory.trials) * isinstance(error, JobFailed) + str(error)
            found.append(Blocker(name="input" if bad_input else "host", reason=reason, action=_MEND))
            stop = Stop(reason="blocked" if bad_input else "infrastructure", explanation=reason)
            if bad_input:
                raise InputError(reason) from error
        finally:
            ladder.jobs.note()
            _remember(ladder, found, stop)
        return memory.standing()


def _in_trial(trials: list[Trial]) -> str:
    """The cause may be a value in [vary], of which the run's own message knows nothing."""
    if not trials or (trial := trials[-1]).outcome != "running" or not trial.stage or trial.findings:
        return ""
    return f"trial {trial.number} ({trial.stage}, with {notebook.changes_of(trial) or 'no change'}): "


def _remember(ladder: Ladder, found: list[Blocker], stop: Stop | None) -> None:
    memory, every = ladder.memory, (*found, *ladder.blockers.values())
    if every != memory.blockers:
        memory.record("blockers", blockers=[each.model_dump() for each in every])
    if stop and stop != memory.stop:
        memory.record("stop", stop=stop.model_dump())
    elif memory.stop and not stop:
        memory.record("resume")
    notebook.write(memory.folder, memory.standing())


def _rounds(ladder: Ladder, once: bool, progress: Progress) -> Stop | None:
    memory, campaign, finished = ladder.memory, ladder.space.campaign, False
    while True:
        last = memory.trials[-1] if memory.trials else None
        if last and last.outcome == "running":
            _remember(ladder, [], None)
            last = _withdrawn(ladder, last) or ladder.climb(last)
            progress(f"trial {last.number}", 1, 1, last.outcome)
            finished = bool(last.stage and last.findings)
        if (best := memory.best) and best.number:
            ladder.try_for_goal(best)
        if memory.standing().goal_met:
            return Stop(reason="goal", explanation="the goal is met")
        share = last.findings.error_share if last and last.findings else 0
        if last and share > campaign.gates.max_errors and memory.halted_after != last.number:
            raise JobFailed("host", f"{share:.0%} of trial {last.number}'s training rollouts had no verdict")
        if sum(bool(each.stage and each.findings) for each in memory.trials) >= campaign.budget.trials:
            explanation = f"budget.trials = {campaign.budget.trials} is spent; raise it to go on"
            return Stop(reason="budget", explanation=explanation)
        if once and finished:
            return None
        ladder.jobs.check_time()
        if not (trial := _next_trial(ladder)):
            explanation = "every allowed trial has been tried from the leading checkpoint; add to [vary]"
            return Stop(reason="exhausted", explanation=explanation)
        ladder.save(trial, began=datetime.now(UTC).isoformat(timespec="seconds"))


def _withdrawn(ladder: Ladder, trial: Trial) -> Trial | None:
    """An open trial that has not finished training, and that an edit of the campaign has overtaken."""
    if not trial.stage or trial.findings:
        return None
    space, what = ladder.space, (trial.stage, trial.changes)
    if not space.objection(*what) and space.fingerprint(trial.start, *what) == trial.fingerprint:
        return None
    return ladder.save(trial, outcome="failed", lesson="Withdrawn, as the campaign changed while it ran.")


def _next_trial(ladder: Ladder) -> Trial | None:
    if not (trials := ladder.memory.trials):
        return Trial(number=0, hypothesis="The base model sets the score to beat.")
    if not (plan := _plan(ladder)):
        return None
    fingerprint = ladder.space.fingerprint(plan.start, plan.stage, plan.changes)
    return Trial(number=len(trials), fingerprint=fingerprint, **vars(plan))


def _plan(ladder: Ladder) -> Proposal | None:
    space, past = ladder.space, history(ladder.memory.trials)
    if space.campaign.planner.model:
        try:
            return asyncio.run(asking.ask(space, past, ladder.memory.folder / "tokens.json"))
        except (NoAnswer, BudgetSpent) as error:
            logger.warning("the rules plan this trial: %s", error)
    return rules.plan(space, past)

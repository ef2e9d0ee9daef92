"""The loop of a campaign: plan a trial, run it, take it through the gates, record the lesson, and repeat.

A trial trains an earlier checkpoint for one stage. The gates are the hurdles that it must then clear:
development tasks, held-out tasks, and the goal's benchmark. A blocker is a record of something that the
campaign lacks, such as a GPU, with advice for the user.

All state is in the campaign's memory, a journal on disk. A trial is recorded as running, or "open", before
any work on it starts. So the next start finds an interrupted trial, and goes on with it.
"""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from shellcamp.campaign import model_planner, rule_planner, startup, summaries
from shellcamp.campaign.history import TrialProposal, history
from shellcamp.campaign.jobs import JobFailed, JobRunner, OutOfTime
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import Campaign
from shellcamp.campaign.trial_runner import TrialRunner
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.trials import Blocker, Standing, Stop, Trial
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.structured_chat import NoAnswer
from shellcamp.store.folder import locked

logger = logging.getLogger(__name__)
_FIX_AND_RESTART = "mend that, and start the campaign again"


def default_folder(source: str) -> Path:
    """Return the folder under runs/ for a campaign's file, or for the name of a campaign that ships."""
    file = Path(source).expanduser()
    return Path("runs", file.stem if file.is_file() else source.lower())


def loop(
    campaign: Campaign, out: str | Path, *, once: bool = False, progress: Progress = no_progress
) -> Standing:
    """Run trials until the goal is met, the budget is spent, or something blocks the campaign.

    Return where the campaign stands then. `out` is its folder, and a second call with the same folder
    resumes. With `once`, return as soon as one trial has trained.
    """
    space = SearchSpace(campaign)
    out = Path(out)
    startup.check_size(space)
    with locked(out):
        space = startup.with_precision(space, out)
        memory = startup.open_memory(space, out)
        runner = TrialRunner(space, memory, JobRunner(memory, campaign.budget.minutes, progress))
        blockers = list(startup.host_blockers(space))
        stop = None
        try:
            if blockers:
                stop = Stop(reason="blocked", explanation=f"no trial can run here; {_FIX_AND_RESTART}")
            else:
                startup.assign_gate_tasks(runner)
                stop = _run_trials(runner, once, progress)
        except OutOfTime as error:
            stop = Stop(reason="budget", explanation=str(error))
        except ShellcampError as error:
            reason = str(error)
            bad_input = isinstance(error, InputError)
            if isinstance(error, JobFailed):
                reason = _training_trial_prefix(memory.trials) + reason
                bad_input = error.fault == "input"
            blockers.append(
                Blocker(name="input" if bad_input else "host", reason=reason, action=_FIX_AND_RESTART)
            )
            stop = Stop(reason="blocked" if bad_input else "infrastructure", explanation=reason)
            if bad_input:
                raise InputError(reason) from error
        finally:
            runner.jobs.write_status()
            _record_state(runner, blockers, stop)
        return memory.standing()


def _run_trials(runner: TrialRunner, once: bool, progress: Progress) -> Stop | None:
    """Finish the open trial, plan the next, and repeat. Return why that ended, or None if `once` ended it."""
    memory, campaign = runner.memory, runner.space.campaign
    finished_one = False
    while True:
        last = memory.trials[-1] if memory.trials else None
        if last and last.outcome == "running":
            _record_state(runner, [], None)
            if _is_outdated(runner.space, last):
                lesson = "Withdrawn, as the campaign changed while it ran."
                last = runner.save(last, outcome="failed", lesson=lesson)
            else:
                last = runner.run(last)
            progress(f"trial {last.number}", 1, 1, last.outcome)
            finished_one = _has_trained(last)
        best = memory.best
        if best and best.number != 0:
            runner.try_for_goal(best)
        if memory.standing().goal_met:
            return Stop(reason="goal", explanation="the goal is met")
        # A trial with too many errors stops the campaign only once, which `halted_after` remembers. If the
        # user starts the campaign again, the host is taken to be mended.
        if last and last.findings and memory.halted_after != last.number:
            share = last.findings.error_share
            if share > campaign.gates.max_errors:
                message = f"{share:.0%} of trial {last.number}'s training rollouts had no verdict"
                raise JobFailed("host", message)
        if sum(1 for trial in memory.trials if _has_trained(trial)) >= campaign.budget.trials:
            explanation = f"budget.trials = {campaign.budget.trials} is spent; raise it to go on"
            return Stop(reason="budget", explanation=explanation)
        if once and finished_one:
            return None
        runner.jobs.check_time()
        trial = _next_trial(runner)
        if not trial:
            explanation = "every allowed trial has been tried from the leading checkpoint; add to [vary]"
            return Stop(reason="exhausted", explanation=explanation)
        runner.save(trial, began=datetime.now(UTC).isoformat(timespec="seconds"))


def _has_trained(trial: Trial) -> bool:
    """Tell whether a trial's training is over, even if it failed. Only such trials use up the budget."""
    return trial.stage is not None and trial.findings is not None


def _is_outdated(space: SearchSpace, trial: Trial) -> bool:
    """Tell whether an edit of the campaign has forbidden or changed a trial that is still training."""
    if not trial.stage or trial.findings:
        return False
    if space.why_forbidden(trial.stage, trial.changes):
        return True
    return space.fingerprint(trial.start, trial.stage, trial.changes) != trial.fingerprint


def _next_trial(runner: TrialRunner) -> Trial | None:
    """Return the trial to run next, or None if nothing is left to try."""
    trials = runner.memory.trials
    if not trials:
        return Trial(number=0, hypothesis="The base model sets the score to beat.")
    proposal = _propose(runner)
    if not proposal:
        return None
    fingerprint = runner.space.fingerprint(proposal.start, proposal.stage, proposal.changes)
    return Trial(number=len(trials), fingerprint=fingerprint, **vars(proposal))


def _propose(runner: TrialRunner) -> TrialProposal | None:
    """Ask the campaign's planning model, if it has one. The rules plan if there is none, or if it fails."""
    past = history(runner.memory.trials)
    if runner.space.campaign.planner.model:
        try:
            return asyncio.run(model_planner.ask(runner.space, past, runner.memory.folder / "tokens.json"))
        except (NoAnswer, BudgetSpent) as error:
            logger.warning("the rules plan this trial: %s", error)
    return rule_planner.plan(runner.space, past)


def _training_trial_prefix(trials: Sequence[Trial]) -> str:
    """Name the trial that is training, if any is, for the start of an error message.

    The error may be due to a value from `[vary]`. The run's own message does not say which trial or changes
    it had, so the prefix does.
    """
    if not trials:
        return ""
    trial = trials[-1]
    if trial.outcome != "running" or not trial.stage or trial.findings:
        return ""
    return f"trial {trial.number} ({trial.stage}, with {summaries.changes_of(trial) or 'no change'}): "


def _record_state(runner: TrialRunner, blockers: Sequence[Blocker], stop: Stop | None) -> None:
    """Record the blockers and the stop if they have changed, and rewrite the summaries of the memory."""
    memory = runner.memory
    all_blockers = (*blockers, *runner.blockers.values())
    if all_blockers != memory.blockers:
        memory.record("blockers", blockers=[blocker.model_dump() for blocker in all_blockers])
    if stop and stop != memory.stop:
        memory.record("stop", stop=stop.model_dump())
    elif memory.stop and not stop:
        memory.record("resume")
    summaries.write(memory.folder, memory.standing())

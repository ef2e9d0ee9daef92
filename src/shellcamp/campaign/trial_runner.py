"""Take one of a campaign's trials through its training and its gates.

A trial trains an earlier trial's checkpoint for one stage. A gate is a hurdle that it must clear, and to be
promoted is to become the best trial so far.

1. The smoke gate runs two optimizer steps of the trial's recipe. Then the trial trains.
2. The development gate turns the trial away if it scores no better than the best trial so far.
3. The held-out gate decides on promotion. If its tasks cannot run, the development tasks decide instead.
4. A promoted trial is evaluated on the benchmark, which alone can meet the campaign's goal.

Each result is recorded in the campaign's memory, and work with a recorded result is skipped. So a trial that
was cut short goes on where it stopped. A score's label is `benchmark` if it counts as a result on the goal's
benchmark, and `proxy` otherwise.
"""

import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from shellcamp.campaign.gate_tasks import GateTasks, named_sets
from shellcamp.campaign.history import describe, findings_of_evaluation, findings_of_run
from shellcamp.campaign.jobs import JobFailed, JobRunner
from shellcamp.campaign.promotion import lower_bound
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.core.errors import InputError
from shellcamp.core.seeds import derive_seed
from shellcamp.core.trials import Blocker, Findings, Gate, GateName, Trial
from shellcamp.evals.gate import compare, least_gain
from shellcamp.evals.report import Report, report
from shellcamp.runs.shapes import find_shape
from shellcamp.runs.smoke import cut_down
from shellcamp.store.campaigns import CampaignMemory
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.runs import MANIFEST

TITLES = {"dev": "development tasks", "held_out": "held-out tasks", "benchmark": "benchmark"}
"""What messages call the tasks of each gate."""
_UNBLOCK_ACTIONS = {
    "held_out": "give gates.held_out.tasks a set that runs here; until then the development tasks promote",
    "benchmark": "start the campaign again where the whole benchmark runs as published",
}
_EVALUATED_TABLES = ("agent.", "sampling.", "model.")
"""A trial's changes to these tables hold for its evaluations too."""


@dataclass
class TrialRunner:
    """Runs trials until this process ends, and records their progress in the campaign's memory."""

    space: SearchSpace
    memory: CampaignMemory
    jobs: JobRunner
    gate_tasks: dict[GateName, GateTasks] = field(default_factory=dict)
    """The tasks of each gate whose tasks could be read. `startup.assign_gate_tasks` fills them in."""
    blockers: dict[GateName, Blocker] = field(default_factory=dict)
    """The gates that cannot be used during this start, and why."""

    def block(self, gate: GateName, reason: object, action: str = "") -> None:
        """Note that a gate cannot be used. `action` replaces the usual advice for that gate."""
        action = action or _UNBLOCK_ACTIONS[gate]
        self.blockers[gate] = Blocker(name=TITLES[gate], reason=str(reason), action=action)

    def save(self, trial: Trial, gate: Gate | None = None, **changes: Any) -> Trial:
        """Record a trial in the memory, and return it as it was recorded.

        `gate` is the result of one more gate, and `changes` holds new values for fields of the `Trial`. The
        trial is charged with all of the campaign's time that no other trial has been charged with.
        """
        others = sum(other.seconds for other in self.memory.trials if other.number != trial.number)
        changes["seconds"] = round(self.jobs.seconds - others, 1)
        if gate:
            changes["gates"] = (*trial.gates, gate)
        trial = trial.model_copy(update=changes)
        self.memory.record("trial", trial=trial.model_dump(mode="json"))
        return trial

    def run(self, trial: Trial) -> Trial:
        """Take an open trial to its outcome, and return it.

        A failure that is due to the host or to bad input raises JobFailed, and the trial stays open.
        """
        if not trial.stage:
            return self._score_base_model(trial)
        try:
            trial = self._train(trial)
        except JobFailed as error:
            if error.fault in ("input", "host"):
                raise
            return self._save_failure(trial, error)
        trial = self._judge(trial)
        deciding = trial.gate("held_out") or trial.gate("dev")
        assert deciding and trial.findings
        outcome = "promoted" if deciding.outcome == "passed" else "rejected"
        lesson = f"{describe(trial.findings)} {outcome.title()}. {deciding.explanation}"
        return self.save(trial, outcome=outcome, lesson=lesson)

    def _score_base_model(self, trial: Trial) -> Trial:
        result = self._evaluate(trial, "dev")
        findings = findings_of_evaluation(result)
        gate = self._gate("dev", result, passed=True)
        return self.save(trial, gate, outcome="baseline", findings=findings, lesson=describe(findings))

    # Training.

    def _train(self, trial: Trial) -> Trial:
        """Run the smoke gate and the training, unless they are done, and record what the run found."""
        stage = trial.stage
        assert stage
        folder = self.memory.folder / trial.folder
        overrides = {
            **self.gate_tasks["dev"].overrides,
            # With its own seed, the trial draws its tasks in another order, or generates new ones.
            "seed": derive_seed(self.space.base.seed, trial.number),
            "model.name": self._model_name(self.memory.trials[trial.start]),
        }
        recipe = self.space.recipe(stage, trial.changes, **overrides)
        judging = [tasks for name, tasks in self.gate_tasks.items() if name != "dev"]
        # A set that is the goal is left to its gate, which may be blocked because it cannot be fetched.
        goal = self.space.campaign.goal.benchmark
        judging += [tasks for tasks in named_sets(self.space) if tasks.path != goal]
        kept_out = [(tasks, self.space.recipe(None, {}, **tasks.overrides)) for tasks in judging]
        if self._awaits_smoke(trial):
            self.jobs.train(cut_down(recipe), folder / "smoke", kept_out)
            trial = self.save(trial, Gate(name="smoke", outcome="passed", explanation="Two steps ran."))
        shutil.rmtree(folder / "smoke", ignore_errors=True)
        if trial.findings:
            return trial
        self.jobs.train(recipe, folder / "run", kept_out)
        for side in ("base", stage):
            self._check_errors(report(folder / "run" / "eval" / side))
        checkpoint = StageStore(folder / "run" / stage).result()
        if not checkpoint:
            raise JobFailed("diverged", "no step was fit to keep")
        findings = findings_of_run(folder / "run", stage)
        return self.save(trial, findings=findings, checkpoint=str(checkpoint.relative_to(self.memory.folder)))

    def _awaits_smoke(self, trial: Trial) -> bool:
        return self.space.campaign.gates.smoke and not trial.gates

    def _save_failure(self, trial: Trial, error: JobFailed) -> Trial:
        """Record a failure of training that the trial's own settings are to blame for."""
        findings = Findings.model_validate({"failure": error.fault})
        gate = Gate(
            name="smoke" if self._awaits_smoke(trial) else "dev", outcome="failed", explanation=str(error)
        )
        lesson = f"{describe(findings)} The run said: {error}"
        return self.save(trial, gate, outcome="failed", findings=findings, lesson=lesson)

    # The development and held-out gates.

    def _judge(self, trial: Trial) -> Trial:
        """Take a trained trial through the development and held-out gates, against the best trial so far.

        Return the trial with the results of those gates added.
        """
        best = self.memory.best
        assert best
        dev_folders = self._dev_folder(best), self._dev_folder(trial)
        if not trial.gate("dev"):
            trial = self.save(trial, self._compare("dev", trial, best, *dev_folders, decides=False))
        dev = trial.gate("dev")
        assert dev
        is_decided = dev.bound is not None or trial.gate("held_out") is not None
        if dev.outcome == "failed" or is_decided:
            return trial
        if "held_out" not in self.blockers:
            try:
                # The comparison is counted first, so that it counts even if the evaluation breaks off.
                self.memory.use("held_out", trial.number)
                before = self._evaluate(best, "held_out").path
                after = self._evaluate(trial, "held_out").path
                return self.save(trial, self._compare("held_out", trial, best, before, after, decides=True))
            except JobFailed as error:
                # The development tasks give a weaker guarantee. They take over only if the held-out tasks
                # are refused as bad input and no trial has been judged on them yet.
                has_judged = any(other.gate("held_out") for other in self.memory.trials)
                if error.fault != "input" or has_judged:
                    raise
                self.block("held_out", error)
        explanation = f"The {TITLES['held_out']} could not be used: {self.blockers['held_out'].reason}."
        trial = self.save(trial, Gate(name="held_out", outcome="blocked", explanation=explanation))
        return self.save(trial, self._compare("dev", trial, best, *dev_folders, decides=True))

    def _dev_folder(self, trial: Trial) -> Path:
        """Return a trial's evaluation on the development tasks. A trial that trains has it in its run."""
        folder = self.memory.folder / trial.folder
        return folder / "run" / "eval" / trial.stage if trial.stage else folder / "dev"

    def _compare(
        self, name: GateName, trial: Trial, best: Trial, before: Path, after: Path, *, decides: bool
    ) -> Gate:
        """Compare the evaluation folders of the best trial (`before`) and this one (`after`) at a gate.

        With `decides`, passing promotes the trial. That takes a gain whose lower bound is above zero,
        allowing for all earlier comparisons on the gate's tasks. Without `decides`, a higher mean is enough:
        the gate only keeps trials that look no better from using up the held-out tasks.
        """
        use = self.memory.use(name, trial.number)
        verdict = compare(before, after)
        if verdict.delta is None or verdict.ci95 is None:
            raise JobFailed("host", f"{after}: {verdict.explanation}")
        low, high = verdict.ci95
        text = f" Against trial {best.number} that is {verdict.delta:+.3f} [{low:+.3f}, {high:+.3f}]"
        bound = None
        if decides:
            alpha = self.space.campaign.gates.alpha
            bound = least_gain(before, after, partial(lower_bound, use=use, alpha=alpha))
            passed = bound > 0 and verdict.verdict == "pass"
            noun = "comparison" if use == 1 else "comparisons"
            text += f", and at least {bound:+.3f} allowing for {use} {noun}"
            if bound > 0 and not passed:
                text += f", but {verdict.explanation}"
        else:
            passed = least_gain(before, after, lambda old, new: fmean(new) - fmean(old)) > 0
            if verdict.delta > 0 and not passed:
                text += ", but no gain with its errors as zeros"
        gate = self._gate(name, report(after), passed=passed, remark=text + ".")
        return gate.model_copy(update={"against": best.number, "verdict": verdict, "bound": bound})

    # The benchmark.

    def try_for_goal(self, trial: Trial) -> None:
        """Evaluate a promoted trial on the benchmark, unless that is blocked or has been done.

        The best of several checkpoints owes some of its score to luck. So a score above the threshold must be
        confirmed by a second run with another seed, and that run is the one which is reported.
        """
        if "benchmark" in self.blockers or trial.gate("benchmark"):
            return
        goal = self.space.campaign.goal
        shape = find_shape(self._model_name(trial))
        if not shape or shape.parameters > goal.model_size:
            size = f"has {shape.parameters:,} parameters" if shape else "is of unknown size"
            self.block("benchmark", f"the model {size}", "train a model within goal.model_size")
            return
        second = None
        try:
            first = self._evaluate(trial, "benchmark")
            self.memory.use("benchmark", trial.number)
            if first.label == "benchmark" and (first.headline or 0) > goal.threshold:
                second = self._evaluate(trial, "benchmark", again=True)
        except JobFailed as error:
            if error.fault != "input":
                raise
            self.block("benchmark", error)
            return
        reported = second or first
        if reported.label != "benchmark":
            action = f"delete {reported.path}, and {_UNBLOCK_ACTIONS['benchmark']}"
            self.block("benchmark", "; ".join(reported.label_reasons), action)
            return
        met = second is not None and (second.headline or 0) > goal.threshold
        remark = " Errors count as zero."
        if second:
            remark += f" This second run followed one of {first.headline:.3f}."
        gate = self._gate("benchmark", reported, passed=met, remark=remark)
        self.save(trial, gate, lesson=f"{trial.lesson} {gate.explanation}")

    # What all gates share.

    def _evaluate(self, trial: Trial, name: GateName, *, again: bool = False) -> Report:
        """Evaluate a trial on a gate's tasks with its own agent and sampling, unless that has been done.

        With `again`, it is a second evaluation, with another seed and a folder of its own.
        """
        tasks = self.gate_tasks[name]
        out = self.memory.folder / trial.folder / (f"{name}-again" if again else name)
        seed = self.space.base.seed + 1 if again else self.space.base.seed
        overrides = {**tasks.overrides, "seed": seed, "model.name": self._model_name(trial)}
        changes = {key: value for key, value in trial.changes.items() if key.startswith(_EVALUATED_TABLES)}
        recipe = self.space.recipe(None, changes, **overrides)
        stored = report(out) if (out / MANIFEST).exists() else None
        if not stored or stored.scored != stored.tasks * recipe.eval.attempts or stored.unfinished:
            self.jobs.evaluate(tasks, recipe, out, refuse_proxy=name == "benchmark")
        result = report(out)
        self._check_errors(result)
        return result

    def _model_name(self, trial: Trial) -> str:
        """Return the `model.name` of a trial's weights, which is the base model's if it has no checkpoint."""
        if not trial.checkpoint:
            return self.space.base.model.name
        checkpoint = (self.memory.folder / trial.checkpoint).resolve()
        if not checkpoint.is_dir():
            raise InputError(f"{checkpoint}: trial {trial.number}'s checkpoint is gone; restore it")
        return str(checkpoint)

    def _check_errors(self, result: Report) -> None:
        """Blame the host if too many rollouts have no verdict. A task that can never run does not count."""
        faults = [row for row in result.rollouts if row.reward is None and row.error_kind != "task"]
        if not result.scored or len(faults) > self.space.campaign.gates.max_errors * result.attempts:
            examples = faults or result.rollouts
            example = examples[0].error if examples else ""
            count = f"{result.errors} of {result.attempts} rollouts had no verdict"
            raise JobFailed("host", f"{result.path}: {count}, as in: {example}")

    def _gate(self, name: GateName, result: Report, *, passed: bool, remark: str = "") -> Gate:
        """Make a gate's record from its evaluation. `remark` is added to the explanation."""
        if name == "benchmark":
            score, ci95 = result.mean_errors_as_zero, result.ci95_errors_as_zero
            reasons = result.label_reasons
        else:
            score, ci95 = result.mean, result.ci95
            # The label is always `proxy` here. Even if these tasks are a benchmark, it is not the goal's.
            reasons = (
                f"these are the campaign's {TITLES[name]}, and not its benchmark",
                *result.label_reasons,
            )
        label = "proxy" if reasons else "benchmark"
        interval = f" [{ci95[0]:.3f}, {ci95[1]:.3f}]" if ci95 else ""
        return Gate(
            name=name,
            outcome="passed" if passed else "failed",
            explanation=f"On the {TITLES[name]} it scores {score:.3f}{interval}, labelled {label}.{remark}",
            folder=str(result.path.relative_to(self.memory.folder)),
            score=score,
            ci95=ci95,
            label=label,
            label_reasons=reasons,
        )

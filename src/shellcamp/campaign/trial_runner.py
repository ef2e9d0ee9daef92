"""One trial's way up the gates. Each step is recorded, so a trial that was cut short goes on from there."""

import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from shellcamp.campaign import history
from shellcamp.campaign.gate_tasks import Source
from shellcamp.campaign.jobs import JobFailed, Jobs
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
_ACTIONS = {
    "held_out": "give gates.held_out.tasks a set that runs here; until then the development tasks promote",
    "benchmark": "start the campaign again where the whole benchmark runs as published",
}


@dataclass
class Ladder:
    space: SearchSpace
    memory: CampaignMemory
    jobs: Jobs
    sources: dict[GateName, Source] = field(default_factory=dict)
    """Of the gates whose tasks could be read."""
    blockers: dict[GateName, Blocker] = field(default_factory=dict)

    def block(self, gate: GateName, reason: object, action: str = "") -> None:
        self.blockers[gate] = Blocker(name=TITLES[gate], reason=str(reason), action=action or _ACTIONS[gate])

    def save(self, trial: Trial, gate: Gate | None = None, **changes: Any) -> Trial:
        """The campaign's clock is shared out among its trials."""
        others = sum(each.seconds for each in self.memory.trials if each.number != trial.number)
        changes |= {"seconds": round(self.jobs.seconds - others, 1)}
        trial = trial.model_copy(update=changes | ({"gates": (*trial.gates, gate)} if gate else {}))
        self.memory.record("trial", trial=trial.model_dump(mode="json"))
        return trial

    def climb(self, trial: Trial) -> Trial:
        """Raises JobFailed where the trial is not to blame. It then stays open."""
        if not trial.stage:
            result = self._evaluate(trial, "dev")
            found, gate = history.of_evaluation(result), self._gate("dev", result, True, "")
            return self.save(trial, gate, outcome="baseline", findings=found, lesson=history.describe(found))
        try:
            trial = self._train(trial)
        except JobFailed as error:
            if error.fault in ("input", "host"):
                raise
            found = Findings.model_validate({"failure": error.fault})
            in_smoke = self.space.campaign.gates.smoke and not trial.gates
            gate = Gate(name="smoke" if in_smoke else "dev", outcome="failed", explanation=str(error))
            lesson = f"{history.describe(found)} The run said: {error}"
            return self.save(trial, gate, outcome="failed", findings=found, lesson=lesson)
        trial = self._judge(trial)
        deciding = trial.gate("held_out") or trial.gate("dev")
        assert deciding and trial.findings
        outcome = "promoted" if deciding.outcome == "passed" else "rejected"
        lesson = f"{history.describe(trial.findings)} {outcome.title()}. {deciding.explanation}"
        return self.save(trial, outcome=outcome, lesson=lesson)

    def _train(self, trial: Trial) -> Trial:
        stage = trial.stage
        assert stage
        folder, seed = self.memory.folder / trial.folder, derive_seed(self.space.base.seed, trial.number)
        # A new seed gives the trial an order of its own, and new tasks if they are generated.
        more = {**self.sources["dev"].overrides, "seed": seed} | self._model(self.memory.trials[trial.start])
        recipe = self.space.recipe(stage, trial.changes, **more)
        kept_out = [
            (source, self.space.recipe(None, {}, **source.overrides))
            for name, source in self.sources.items()
            if name != "dev"
        ]
        if self.space.campaign.gates.smoke and not trial.gates:
            self.jobs.run(cut_down(recipe), folder / "smoke", kept_out)
            trial = self.save(trial, Gate(name="smoke", outcome="passed", explanation="Two steps ran."))
        shutil.rmtree(folder / "smoke", ignore_errors=True)
        if trial.findings:
            return trial
        self.jobs.run(recipe, folder / "run", kept_out)
        for side in ("base", stage):
            self._refuse_errors(report(folder / "run" / "eval" / side))
        checkpoint = StageStore(folder / "run" / stage).result()
        if not checkpoint:
            raise JobFailed("diverged", "no step was fit to keep")
        found = history.of_run(folder / "run", stage)
        return self.save(trial, findings=found, checkpoint=str(checkpoint.relative_to(self.memory.folder)))

    def _judge(self, trial: Trial) -> Trial:
        best = self.memory.best
        assert best
        sides = [self.memory.folder / self._dev_folder(each) for each in (best, trial)]
        if not trial.gate("dev"):
            trial = self.save(trial, self._compare("dev", trial, best, sides, decides=False))
        dev = trial.gate("dev")
        if not dev or dev.outcome == "failed" or dev.bound is not None or trial.gate("held_out"):
            return trial
        if "held_out" not in self.blockers:
            try:
                self.memory.use("held_out", trial.number)
                sides = [self._evaluate(each, "held_out").path for each in (best, trial)]
                return self.save(trial, self._compare("held_out", trial, best, sides, decides=True))
            except JobFailed as error:
                if error.fault != "input" or self._has_run("held_out"):
                    raise
                self.block("held_out", error)
        trial = self.save(trial, Gate(name="held_out", outcome="blocked", explanation=self._why("held_out")))
        return self.save(trial, self._compare("dev", trial, best, sides, decides=True))

    def _has_run(self, name: GateName) -> bool:
        """A gate that has judged before is not given up for a weaker one."""
        return any(each.gate(name) for each in self.memory.trials)

    def _why(self, name: GateName) -> str:
        return f"The {TITLES[name]} could not be used: {self.blockers[name].reason}."

    def _compare(
        self, name: GateName, trial: Trial, best: Trial, sides: list[Path], *, decides: bool
    ) -> Gate:
        """A gate that does not decide only spares the next one the trials that look no better."""
        use, verdict, bound = self.memory.use(name, trial.number), compare(*sides), None
        if verdict.delta is None or verdict.ci95 is None:
            raise JobFailed("host", f"{sides[1]}: {verdict.explanation}")
        text = f" Against trial {best.number} that is {verdict.delta:+.3f}"
        text += " [{:+.3f}, {:+.3f}]".format(*verdict.ci95)
        if decides:
            alpha = self.space.campaign.gates.alpha
            bound = least_gain(sides[0], sides[1], partial(lower_bound, use=use, alpha=alpha))
            passed = bound > 0 and verdict.verdict == "pass"
            text += f", and at least {bound:+.3f} allowing for {use} comparison{'s' * (use > 1)}"
            text += f", but {verdict.explanation}" if bound > 0 and not passed else ""
        else:
            passed = least_gain(sides[0], sides[1], lambda old, new: fmean(new) - fmean(old)) > 0
            if verdict.delta > 0 and not passed:
                text += ", but no gain with its errors as zeros"
        gate = self._gate(name, report(sides[1]), passed, text + ".")
        return gate.model_copy(update={"against": best.number, "verdict": verdict, "bound": bound})

    def try_for_goal(self, trial: Trial) -> None:
        """The best of several checkpoints owes some of its score to luck, so a second run must confirm it."""
        if "benchmark" in self.blockers or trial.gate("benchmark"):
            return
        goal = self.space.campaign.goal
        shape = find_shape(self._model(trial)["model.name"])
        if not shape or shape.parameters > goal.model_size:
            size = f"has {shape.parameters:,} parameters" if shape else "is of unknown size"
            return self.block("benchmark", f"the model {size}", "train a model within goal.model_size")
        try:
            results = [self._evaluate(trial, "benchmark", whole=True)]
            self.memory.use("benchmark", trial.number)
            if results[0].label == "benchmark" and (results[0].headline or 0) > goal.threshold:
                results.append(self._evaluate(trial, "benchmark", whole=True, again=True))
        except JobFailed as error:
            if error.fault != "input":
                raise
            return self.block("benchmark", error)
        last = results[-1]
        if last.label != "benchmark":
            action = f"delete {last.path}, and {_ACTIONS['benchmark']}"
            return self.block("benchmark", "; ".join(last.label_reasons), action)
        met = len(results) == 2 and (last.headline or 0) > goal.threshold
        first = f" This second run followed one of {results[0].headline:.3f}." if len(results) == 2 else ""
        gate = self._gate("benchmark", last, met, f" Errors count as zero.{first}")
        self.save(trial, gate, lesson=f"{trial.lesson} {gate.explanation}")

    def _gate(self, name: GateName, result: Report, passed: bool, more: str) -> Gate:
        score, ci95, reasons = result.mean, result.ci95, result.label_reasons
        if name == "benchmark":
            score, ci95 = result.mean_errors_as_zero, result.ci95_errors_as_zero
        else:  # They may be a whole benchmark too, but not the goal's.
            reasons = (f"these are the campaign's {TITLES[name]}, and not its benchmark", *reasons)
        label = "proxy" if reasons else "benchmark"
        interval = " [{:.3f}, {:.3f}]".format(*ci95) if ci95 else ""
        return Gate(
            name=name,
            outcome="passed" if passed else "failed",
            explanation=f"On the {TITLES[name]} it scores {score:.3f}{interval}, labelled {label}.{more}",
            folder=str(result.path.relative_to(self.memory.folder)),
            score=score,
            ci95=ci95,
            label=label,
            label_reasons=reasons,
        )

    def _dev_folder(self, trial: Trial) -> str:
        return f"{trial.folder}/run/eval/{trial.stage}" if trial.stage else f"{trial.folder}/dev"

    def _model(self, trial: Trial) -> dict[str, Any]:
        if not trial.checkpoint:
            return {"model.name": self.space.base.model.name}
        if not (checkpoint := (self.memory.folder / trial.checkpoint).resolve()).is_dir():
            raise InputError(f"{checkpoint}: trial {trial.number}'s checkpoint is gone; restore it")
        return {"model.name": str(checkpoint)}

    def _evaluate(self, trial: Trial, name: GateName, *, whole: bool = False, again: bool = False) -> Report:
        """With the trial's own agent and sampling."""
        source, out = self.sources[name], self.memory.folder / trial.folder / (name + "-again" * again)
        more = {**source.overrides, "seed": self.space.base.seed + again} | self._model(trial)
        changes = {k: v for k, v in trial.changes.items() if k.startswith(("agent.", "sampling.", "model."))}
        recipe = self.space.recipe(None, changes, **more)
        known = report(out) if (out / MANIFEST).exists() else None
        if not known or known.scored != known.tasks * recipe.eval.attempts or known.unfinished:
            self.jobs.evaluate(source, recipe, out, whole=whole)
        return self._refuse_errors(report(out))

    def _refuse_errors(self, result: Report) -> Report:
        """A task that can never run is no fault of the host."""
        faults = [row for row in result.rollouts if row.reward is None and row.error_kind != "task"]
        if not result.scored or len(faults) > self.space.campaign.gates.max_errors * result.attempts:
            example = next((row.error for row in faults or result.rollouts), "")
            count = f"{result.errors} of {result.attempts} rollouts had no verdict"
            raise JobFailed("host", f"{result.path}: {count}, as in: {example}")
        return result

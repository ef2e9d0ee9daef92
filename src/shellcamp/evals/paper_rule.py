"""Score a finished evaluation of InterCode-ALFA by the rule of its paper, to compare with published figures.

InterCode-ALFA is a benchmark of requests that each have one reference (gold) Bash command. By the paper's
rule, the agent's command must leave the same `git status` as the gold command, and print an equal or similar
output. That is lax enough to accept `cat FILE` for `head FILE`, so it is never used as a reward.
"""

import json
from pathlib import Path
from statistics import fmean

from shellcamp.core.errors import InputError
from shellcamp.core.extras import require_extra
from shellcamp.core.task import Record
from shellcamp.environments.terminal.effects import LAX_MATCH
from shellcamp.evals.results import evaluation_folder
from shellcamp.evals.statistics import mean_interval
from shellcamp.store.rollouts import RolloutStore

EMBEDDING_MODEL = "mixedbread-ai/mxbai-embed-large-v1"
LEAST_SIMILARITY = 0.75
"""Two outputs count as alike if the cosine of their embeddings is above this."""


class PaperScore(Record):
    """The share of requests that pass by the paper's rule. A rollout that was not graded counts as 0."""

    tasks: int
    mean: float
    ci95: tuple[float, float] | None


def paper_score(run: Path, model_name: str = EMBEDDING_MODEL) -> PaperScore:
    """Score an evaluation, or a run's last stage. Outputs that differ need torch and the embedding model."""
    rollouts = list(RolloutStore(evaluation_folder(run) / "rollouts"))
    matches = {}
    for rollout in rollouts:
        for score in rollout.scores:
            if score.name == LAX_MATCH:
                matches[rollout.key] = score
    if not matches:
        raise InputError(f"{run}: the paper's rule is for InterCode-ALFA; evaluate on intercode-alfa@all")
    passed = {key for key, score in matches.items() if score.value}
    # A score without a value has the two outputs that are still to be compared as its explanation.
    undecided = {key: json.loads(score.explanation) for key, score in matches.items() if score.value is None}
    if undecided:
        require_extra("train", "the paper's rule", "torch", "transformers")
        from shellcamp.engine.embedding import similarities

        cosines = similarities(model_name, list(undecided.values()))
        passed |= {key for key, cosine in zip(undecided, cosines, strict=True) if cosine > LEAST_SIMILARITY}
    attempts: dict[str, list[bool]] = {}
    for rollout in rollouts:
        attempts.setdefault(rollout.key.task, []).append(rollout.key in passed)
    means = [fmean(outcomes) for outcomes in attempts.values()]
    return PaperScore(tasks=len(means), mean=fmean(means), ci95=mean_interval(means, len(rollouts)))

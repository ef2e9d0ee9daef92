"""Folders of results as Harbor writes them."""

import json
from pathlib import Path


def raised(kind, message="it broke"):
    """Return the fields of a trial that ended in an exception."""
    return {"exception_info": {"exception_type": kind, "exception_message": message}}


def graded(*reward, **rewards):
    """Return the fields of a trial with one reward, or with several named ones."""
    return {"verifier_result": {"rewards": {"reward": reward[0]} if reward else rewards}}


def write_job(folder, tasks, *, planned=None, checksum="c"):
    """Write a job, and return its trials' folders.

    `tasks` maps a task's name to its attempts, each of which is a reward or the fields of a result.
    """
    trials = []
    for task, attempts in tasks.items():
        for attempt in attempts:
            bare = task.rpartition("/")[2]
            trial = Path(folder, f"{bare[:32]}__{len(trials):07d}")
            trial.mkdir(parents=True)
            config = {"trial_name": trial.name, "task": {"path": f"set/{bare}"}}
            result = {"task_name": task, "trial_name": trial.name, "task_checksum": checksum}
            result |= attempt if isinstance(attempt, dict) else graded(attempt)
            (trial / "config.json").write_text(json.dumps(config))
            (trial / "result.json").write_text(json.dumps(result, indent=1))
            trials.append(trial)
    stats = {"evals": {"x": {"reward_stats": {"reward": {"0": [trial.name for trial in trials]}}}}}
    summary = {"n_total_trials": planned or len(trials), "stats": stats}
    Path(folder, "result.json").write_text(json.dumps(summary))
    Path(folder, "config.json").write_text(json.dumps({"datasets": [{"name": "chores", "version": "1"}]}))
    return trials

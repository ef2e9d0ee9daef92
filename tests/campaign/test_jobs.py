"""A campaign's job whose folder is still held by the job of an earlier start."""

import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from shellcamp import load_recipe, report
from shellcamp.campaign import jobs
from shellcamp.campaign.gate_tasks import GateTasks
from shellcamp.core.protocols import no_progress
from shellcamp.store.campaigns import CampaignMemory
from shellcamp.store.folder import locked
from tests.support.evaluation import HOST
from tests.support.tasks import write_task

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("inline_jobs")]

OUT = Path("out/trials/001/held_out")


def evaluate(progress=no_progress, minutes=None):
    runner = jobs.JobRunner(CampaignMemory(Path("out")), minutes, progress)
    recipe = load_recipe(None, HOST | {"agent.name": "oracle"})
    runner.evaluate(GateTasks(path=str(write_task("t"))), recipe, OUT)


def test_a_job_waits_until_the_earlier_one_has_ended():
    with ExitStack() as earlier_job:
        earlier_job.enter_context(locked(OUT))
        ending = threading.Timer(0.3, earlier_job.close)

        def progress(stage, *_):
            if stage == "trial 1 held_out: waiting for an earlier job to end":
                ending.start()

        evaluate(progress)
        ending.join()
    assert report(OUT).passed == 1


def test_an_earlier_job_that_never_ends_is_a_fault_of_the_host(monkeypatch):
    """As bad input, it would make the campaign give up its held-out gate."""
    monkeypatch.setattr(jobs, "_EARLIER_JOB_SECONDS", 0)
    with locked(OUT), pytest.raises(jobs.JobFailed, match="another shellcamp is still writing") as caught:
        evaluate()
    assert caught.value.fault == "host" and not any(OUT.iterdir())


def test_the_wait_ends_when_the_campaigns_minutes_are_spent():
    with locked(OUT), pytest.raises(jobs.OutOfTime):
        evaluate(minutes=0.005)

"""Audit a task, or make up the evidence of an audit."""

import shellcamp
from shellcamp.factory.audit import command, evidence
from shellcamp.factory.audit.records import Audit, AuditSettings
from shellcamp.tasks.discover import load_tasks
from tests.support.evaluation import HOST


def audited(folder, **found):
    """Store an audit's evidence for a task without running it. `found` holds fields of the `Audit`."""
    (loaded,) = load_tasks(folder)
    evidence.save(loaded, Audit(task=loaded.name, **{"has_solution": True} | found), {})


def audit(folder, recipe=None, **options):
    """Audit one task, by default on the host's programs and with each probe run once."""
    recipe = recipe or shellcamp.load_recipe(None, HOST)
    ((_, found),) = command.audit(folder, recipe, AuditSettings(**{"repeats": 1} | options))
    return found

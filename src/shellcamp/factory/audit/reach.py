"""Whether a script changes anything that a separate verifier gets. If not, it is the same as `nop`."""

import asyncio
import shlex

from shellcamp.core.task import MAIN, Task
from shellcamp.environments.terminal.artifacts import ARTIFACTS_FOLDER
from shellcamp.factory.audit.state import ask
from shellcamp.factory.probes import Probe, ProbeRunner


async def may_reach_verifier(lab: ProbeRunner, task: Task, probe: Probe, seconds: float | None) -> bool:
    """It spares a run of the tests, which is most of an audit's time. In doubt it may."""
    step = task.steps[0]
    apart = step.separate and not step.collect and all(each.service == MAIN for each in step.artifacts)
    if not apart or probe.solution or len(task.steps) > 1:
        return True
    sources = shlex.join([ARTIFACTS_FOLDER, *(each.source for each in step.artifacts)])
    listing = f"find -H {sources} -exec stat -L -c '%n %f %u %s %z' {{}} +"
    async with lab.open(task) as environment:
        before = await ask(environment.sandbox, listing)
        try:
            await asyncio.wait_for(environment.run_script(probe.script, solution=False), seconds)
        except TimeoutError:
            return True
        sandbox = environment.sandbox
        return not before or await sandbox.lingering() or await ask(sandbox, listing) != before

"""Agents that replay the scripts in the data files of the everyday sets, as the bash agent runs a reply."""

import shlex
from functools import cache, partial

from shellcamp.agents.bash import Submitter
from shellcamp.core.records import FINAL_ANSWER
from shellcamp.recipe import AgentSettings
from shellcamp.tasks.everyday import DATA, DEV_DATA, read_set


@cache
def requests_by_text():
    return {request.ask: request for data in (DATA, DEV_DATA) for request in read_set(data).requests}


class OtherSolution:
    """Runs each request's second right solution, and submits."""

    def script(self, request):
        return request.other

    async def run(self, environment, model):
        script = self.script(requests_by_text()[environment.instruction])
        call = partial(environment.call, timeout=20)
        submitter = Submitter(call, AgentSettings(), wants_answer=FINAL_ANSWER in environment.tools)
        await submitter.run(f"{script}\nsubmit")
        return "submitted"


class Mistake(OtherSolution):
    """Runs each request's plausible wrong solution, and submits."""

    def script(self, request):
        return request.mistake


class TrivialCommand(OtherSolution):
    """Runs the same command for every request, and submits. A test sets `command`."""

    command = ""

    def script(self, request):
        return f"REQUEST={shlex.quote(request.ask)}\n{self.command}"

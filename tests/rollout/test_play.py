"""What an agent of the user's own may do with an environment of the user's own."""

from shellcamp import AgentSettings, PlainEnvironment, Result, Score
from shellcamp.core.records import Key
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import SamplingSettings
from shellcamp.rollout.play import run_one
from tests.support.tasks import BLANK_TASK


class Board(PlainEnvironment):
    size, guess, loud = 3, None, False

    async def call(self, tool, arguments, loud=False):
        self.loud = loud
        return Result(output="")

    async def grade(self):
        return [Score(name="reward", value=self.loud and self.guess == self.size)]


class Player:
    async def run(self, environment, model):
        environment.guess = environment.size
        await environment.call("move", {})
        await environment.call("move", {}, loud=True)
        return "submitted"


async def test_attributes_and_options_reach_the_environment():
    model = RecordingModel(None, SamplingSettings(), AgentSettings(), 0)
    rollout = await run_one(BLANK_TASK, Key(task="t"), Player(), model, Board, None)
    assert (rollout.error, rollout.reward, len(rollout.calls)) == (None, 1, 2)

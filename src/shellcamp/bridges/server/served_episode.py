"""An episode, which is one attempt at a task, as an OpenEnv client sees it.

OpenEnv is a protocol for RL environments, in which actions come in and observations go out. "Step" has two
meanings here. In OpenEnv, and so in `step` and `_count_step`, it is one action. In `episode.step` and
`_client_step`, it is the index of one of the task's instructions, each of which is handed in and graded in
turn.

The client must learn nothing about the tests or the host. So after grading it gets only the reward and a few
flags. If the task or the host fails, the client learns only that there is no verdict, and the cause goes to
the server's log.
"""

import logging
import uuid

from shellcamp.bridges.client_episode import OVER, ClientEpisode
from shellcamp.bridges.server.messages import (
    Action,
    Json,
    RequestRefused,
    State,
    ToolAction,
    describe_tool,
    parse,
)
from shellcamp.bridges.server.terminal import BACKGROUND, TerminalActions
from shellcamp.core.records import RESULT_KEY, Result, Tool
from shellcamp.core.scoring import ALL_STEPS
from shellcamp.environments.kind import offers

logger = logging.getLogger(__name__)

_NO_VERDICT = "There is no verdict: the task or its host failed. The server's log says why."
_OUT_OF_TIME = Result(output="The time for this instruction is up, and the work was graded.", exit_code=1)
_EXTRA_TOOLS = {
    "read_task": "Read what you are asked to do. Call this first.",
    "finish_task": "Hand your work in.",
}
"""The descriptions of the tools that are added for clients which know nothing but tools."""


class ServedEpisode:
    """Translates between OpenEnv's messages and one `ClientEpisode`.

    A method that answers the client returns an object with the keys `observation`, `reward` and `done`.
    """

    def __init__(self, episode: ClientEpisode, episode_id: str | None) -> None:
        self.episode = episode
        self.state = State(episode_id=episode_id or str(uuid.uuid4()), task_id=episode.task.name)
        self._terminal = TerminalActions(episode)
        self._client_step = 0
        """The index of the instruction that the client works on.

        When its time runs out, the episode moves on at once, and the client only at its next `evaluate`.
        """
        self._instruction = ""
        """The last instruction that the client was given."""
        self._reward_sent = False
        self._fault_logged = False

    @property
    def seconds_left(self) -> float | None:
        """The client's time for its instruction, or None if no clock is running for that instruction."""
        return self.episode.seconds_left if self._client_step == self.episode.step else None

    async def start(self) -> Json:
        """Start the episode, and answer with its first instruction."""
        await self.episode.start()
        await self._terminal.open_shell()
        if self.episode.error is not None:
            self._log_fault()
            message = f"The task {self.episode.task.name!r} could not start. The server's log says why."
            raise RequestRefused("EXECUTION_ERROR", message)
        self.state.terminal_ready = offers(self.episode.task, "shell")
        return self._observation("reset", info=self._give_instruction())

    async def step(self, data: object) -> Json:
        """Answer a step, which is a `ToolAction` if it has a `type`, and otherwise an `Action`."""
        if isinstance(data, dict) and "type" in data:
            action = parse(ToolAction, data)
            if action.type == "list_tools":
                return self._reply({"tools": list(map(describe_tool, self.episode.tools))})
            return await self.call(action.tool_name, action.arguments, action.timeout)
        return await self._act(parse(Action, data))

    # Actions at a terminal, and handing in.

    async def _act(self, action: Action) -> Json:
        kind = action.action_type
        if kind not in ("evaluate", "close") and not offers(self.episode.task, "shell"):
            message = (
                'This task has no terminal. Send {"type": "call_tool", "tool_name": ..., "arguments": ...}.'
            )
            raise RequestRefused("VALIDATION_ERROR", message)
        self._count_step(kind, action.command)
        if kind == "close":
            await self.episode.close()
            self._reward_sent = True
            return self._observation(kind)
        if kind == "evaluate":
            return await self._evaluate()
        if too_late := await self._too_late():
            return self._observation(kind, error=too_late.output)
        result, running = await self._terminal.act(action)
        info = {"exit_code": None if running else result.exit_code, "running": running, **_flags(result)}
        error = "The command was stopped at its time limit." if result.timed_out else ""
        session = action.session_id or (None if action.block else BACKGROUND)
        return self._observation(
            kind, result.output, error, info, success=not result.exit_code, session=session
        )

    async def _evaluate(self) -> Json:
        """Hand the work in, and answer with the next instruction or with the verdict.

        If the time has run out, the work was handed in then, and is not handed in again.
        """
        episode = self.episode
        if self._client_step == episode.step:
            await episode.hand_in()
        if not episode.done:
            self._client_step = episode.step
            episode.restart_clock()
            info = self._give_instruction()
            return self._observation("evaluate", "Here is the next instruction.", info=info)
        self._reward_sent = False  # A client that asks for the verdict always gets the reward.
        if episode.reward is None:
            return self._observation("evaluate", error="The episode was closed without a verdict.")
        return self._observation("evaluate", f"Reward: {episode.reward:g}", info=self.verdict())

    def verdict(self) -> Json:
        """Return what a trainer needs beside the reward, or an empty object if there is no reward.

        The verifier's other scores are left out, since they could reveal what the tests check.
        """
        reward = self.episode.reward
        if reward is None:
            return {}
        steps = {score.name: score.value for score in self.episode.scores if score.name == ALL_STEPS}
        return {
            "tests_passed": reward >= 1,
            "tampered": bool(self.episode.tampering),
            "verifier_reward": self.episode.verifier_reward,
            **steps,
        }

    async def _too_late(self) -> Result | None:
        """Return the result that says why the client can act no more, or None if it can.

        If the time is up, the work is handed in first.
        """
        if self.seconds_left == 0:
            await self.episode.hand_in()
        if self.episode.done and (self._reward_sent or self.episode.error):
            return OVER
        return _OUT_OF_TIME if self._client_step != self.episode.step else None

    # Tools.

    def tools(self) -> list[Json]:
        """List the task's tools, and two more with which to read the task and to hand the work in."""
        no_arguments = {"type": "object", "properties": {}}
        extra = [
            Tool(name=self._free_name(name), description=description, parameters=no_arguments)
            for name, description in _EXTRA_TOOLS.items()
        ]
        return [describe_tool(tool) for tool in (*self.episode.tools, *extra)]

    def _free_name(self, name: str) -> str:
        """Add underscores to the name of an extra tool until none of the task's own tools has that name."""
        while self._has_tool(name):
            name += "_"
        return name

    def _has_tool(self, name: str) -> bool:
        return any(tool.name == name for tool in self.episode.tools)

    async def call(self, tool: str, arguments: Json, timeout: float | None = None) -> Json:
        """Answer a call of one of the `tools`."""
        self._count_step("call_tool", tool)
        error_type: str | None = "execution_error"
        if tool == self._free_name("read_task"):
            result = Result(output=self._instruction)
        elif tool == self._free_name("finish_task"):
            result = await self._finish_task()
        elif too_late := await self._too_late():
            result = too_late
        else:
            result = await self.episode.call(tool, arguments, timeout)
            error_type = self._error_type(tool, result)
        self.state.last_output = result.output
        failed = bool(result.exit_code or result.timed_out)
        content = [{"type": "text", "text": result.output}]
        observation = {
            "tool_name": tool,
            "result": {"data": result.output, "content": content, "is_error": failed},
            "error": {"error_type": error_type, "message": result.output} if failed and error_type else None,
            "metadata": {
                RESULT_KEY: {"exit_code": result.exit_code, "finished": result.finished, **_flags(result)}
            },
        }
        return self._reply(observation)

    async def _finish_task(self) -> Result:
        """Do what the action `evaluate` does, and put its observation into the form of a tool's result."""
        observation = (await self._evaluate())["observation"]
        self._reward_sent = False  # That reply is not sent, so the reply to the call must carry the reward.
        if observation["error"]:
            text = observation["error"]
        elif self.episode.done:
            text = observation["output"]
        else:
            text = f"{observation['output']}\n{self.episode.instruction}"
        return Result(output=text, exit_code=0 if observation["success"] else 1)

    def _error_type(self, tool: str, result: Result) -> str | None:
        """Return OpenEnv's type of error for a call that has failed, or None if its failure is no error."""
        if not self._has_tool(tool):
            return "tool_not_found"
        if result.timed_out:
            return "timeout"
        if offers(self.episode.task, "database") or self.episode.error:
            return "execution_error"
        return None  # A command that exits with a status other than 0 has still run, which is no error.

    # Replies.

    def _count_step(self, kind: str, command: str) -> None:
        self.state.step_count += 1
        self.state.last_action_type = kind
        self.state.last_command = command

    def _give_instruction(self) -> Json:
        """Make the episode's present instruction the client's, and return the `info` that goes with it."""
        episode = self.episode
        self._instruction = episode.instruction
        return {
            "kind": episode.task.kind,
            "step": episode.step + 1,
            "seconds": episode.seconds,
            "tools": list(map(describe_tool, episode.tools)),
        }

    def _observation(
        self,
        kind: str,
        output: str = "",
        error: str = "",
        info: Json | None = None,
        success: bool = True,
        session: str | None = None,
    ) -> Json:
        """Answer with the fields of an `Observation`. A fault of the episode replaces any other error.

        `kind` is the type of the action that is answered, and `session` names its background command.
        """
        if self.episode.error and kind != "close":
            error = _NO_VERDICT
        self.state.last_output = output
        observation = {
            "instruction": self._instruction,
            "output": output,
            "success": success and not error,
            "error": error,
            "task_id": self.episode.task.name,
            "session_id": session,
            "action_type": kind,
            "info": info or {},
        }
        return self._reply(observation)

    def _reply(self, observation: Json) -> Json:
        """Add `reward` and `done`. The reward is sent only once, since clients may add rewards up."""
        reward = None if self._reward_sent else self.episode.reward
        if self.episode.done:
            self._log_fault()
            self._reward_sent = True
            self.state.terminal_ready = False
        return {"observation": observation, "reward": reward, "done": self.episode.done}

    def _log_fault(self) -> None:
        """Log the fault that ended the episode, if there is one and it has not been logged yet."""
        if self.episode.error and not self._fault_logged:
            self._fault_logged = True
            logger.warning("%s has no verdict: %s", self.episode.task.name, self.episode.error)


def _flags(result: Result) -> Json:
    return {"timed_out": result.timed_out, "restarted": result.restarted}

"""An episode as an OpenEnv client sees it. Of a verdict it shows the reward, and of a fault nothing."""

import logging
import uuid

from shellcamp.bridges.client_episode import OVER, ClientEpisode
from shellcamp.bridges.server.messages import Action, Json, Refusal, State, ToolAction, described, parse
from shellcamp.bridges.server.terminal import BACKGROUND, Terminal
from shellcamp.core.records import RESULT_KEY, Result, Tool
from shellcamp.core.scoring import ALL_STEPS
from shellcamp.environments.kind import offers

logger = logging.getLogger(__name__)

_NO_VERDICT = "There is no verdict: the task or its host failed. The server's log says why."
_OUT_OF_TIME = Result(output="The time for this instruction is up, and the work was graded.", exit_code=1)
_ADDED = {"read_task": "Read what you are asked to do. Call this first.", "finish_task": "Hand your work in."}


class Player:
    def __init__(self, episode: ClientEpisode, episode_id: str | None) -> None:
        self.episode, self._terminal = episode, Terminal(episode)
        self.state = State(episode_id=episode_id or str(uuid.uuid4()), task_id=episode.task.name)
        self._step = 0
        """The instruction that the client works on. The episode is ahead once its time has run out."""
        self._instruction = ""
        self._told = self._logged = False

    async def start(self) -> Json:
        await self.episode.start()
        if self._failed():
            message = f"The task {self.episode.task.name!r} could not start. The server's log says why."
            raise Refusal("EXECUTION_ERROR", message)
        self.state.terminal_ready = offers(self.episode.task, "shell")
        return self._observed("reset", info=self._brief())

    @property
    def seconds_left(self) -> float | None:
        return self.episode.seconds_left if self._step == self.episode.step else None

    async def step(self, data: object) -> Json:
        if isinstance(data, dict) and "type" in data:
            action = parse(ToolAction, data)
            if action.type == "list_tools":
                return self._reply({"tools": list(map(described, self.episode.tools))})
            return await self.call(action.tool_name, action.arguments, action.timeout)
        return await self._act(parse(Action, data))

    async def _act(self, action: Action) -> Json:
        kind, episode = action.action_type, self.episode
        if kind not in ("evaluate", "close") and not offers(episode.task, "shell"):
            message = (
                'This task has no terminal. Send {"type": "call_tool", "tool_name": ..., "arguments": ...}.'
            )
            raise Refusal("VALIDATION_ERROR", message)
        self._count(kind, action.command)
        if kind == "close":
            await episode.close()
            self._told = True
            return self._observed(kind)
        if kind == "evaluate":
            return await self._evaluate()
        if stop := await self._stop():
            return self._observed(kind, error=stop.output)
        result, running = await self._terminal.act(action)
        info = {"exit_code": None if running else result.exit_code, "running": running, **_flags(result)}
        error = "The command was stopped at its time limit." if result.timed_out else ""
        session = action.session_id or (None if action.block else BACKGROUND)
        return self._observed(kind, result.output, error, info, not result.exit_code, session)

    async def _evaluate(self) -> Json:
        episode = self.episode
        if self._step == episode.step:
            await episode.hand_in()
        if not episode.done:
            self._step = episode.step
            episode.restart_clock()
            return self._observed("evaluate", "Here is the next instruction.", info=self._brief())
        self._told = False
        if episode.reward is None:
            return self._observed("evaluate", error="The episode was closed without a verdict.")
        return self._observed("evaluate", f"Reward: {episode.reward:g}", info=self.verdict())

    def verdict(self) -> Json:
        """What a trainer needs beside the reward. Other scores could give the tests away."""
        if (reward := self.episode.reward) is None:
            return {}
        steps = {score.name: score.value for score in self.episode.scores if score.name == ALL_STEPS}
        return {
            "tests_passed": reward >= 1,
            "tampered": bool(self.episode.tampering),
            "verifier_reward": self.episode.verifier_reward,
            **steps,
        }

    async def _stop(self) -> Result | None:
        """Why nothing can be done now."""
        if self.seconds_left == 0:
            await self.episode.hand_in()
        if self.episode.done and (self._told or self.episode.error):
            return OVER
        return _OUT_OF_TIME if self._step != self.episode.step else None

    def tools(self) -> list[Json]:
        """With two for clients that know nothing but tools."""
        empty = {"type": "object", "properties": {}}
        added = [
            Tool(name=self._free(name), description=text, parameters=empty) for name, text in _ADDED.items()
        ]
        return [described(tool) for tool in (*self.episode.tools, *added)]

    def _free(self, name: str) -> str:
        while any(tool.name == name for tool in self.episode.tools):
            name += "_"
        return name

    async def call(self, tool: str, arguments: Json, timeout: float | None = None) -> Json:
        episode, fault = self.episode, "execution_error"
        self._count("call_tool", tool)
        if tool == self._free("read_task"):
            result = Result(output=self._instruction)
        elif tool == self._free("finish_task"):
            seen = (await self._evaluate())["observation"]
            text = seen["error"] or (
                seen["output"] if episode.done else f"{seen['output']}\n{episode.instruction}"
            )
            result, self._told = Result(output=text, exit_code=int(not seen["success"])), False
        elif stop := await self._stop():
            result = stop
        else:
            result = await episode.call(tool, arguments, timeout)
            if all(each.name != tool for each in episode.tools):
                fault = "tool_not_found"
            elif result.timed_out:
                fault = "timeout"
            elif not offers(episode.task, "database") and not episode.error:
                fault = ""  # A program's exit code is its answer.
        self.state.last_output, failed = result.output, bool(result.exit_code or result.timed_out)
        content = [{"type": "text", "text": result.output}]
        observation = {
            "tool_name": tool,
            "result": {"data": result.output, "content": content, "is_error": failed},
            "error": {"error_type": fault, "message": result.output} if failed and fault else None,
            "metadata": {
                RESULT_KEY: {"exit_code": result.exit_code, "finished": result.finished, **_flags(result)}
            },
        }
        return self._reply(observation)

    def _count(self, kind: str, command: str) -> None:
        self.state.step_count += 1
        self.state.last_action_type, self.state.last_command = kind, command

    def _brief(self) -> Json:
        """Give the client the present instruction."""
        episode = self.episode
        self._instruction, tools = episode.instruction, list(map(described, episode.tools))
        return {
            "kind": episode.task.kind,
            "step": episode.step + 1,
            "seconds": episode.seconds,
            "tools": tools,
        }

    def _observed(
        self,
        kind: str,
        output: str = "",
        error: str = "",
        info: Json | None = None,
        success: bool = True,
        session: str | None = None,
    ) -> Json:
        error = _NO_VERDICT if self.episode.error and kind != "close" else error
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
        """The reward is given once, and again only to `evaluate`, since clients may add rewards up."""
        done, reward = self.episode.done, None if self._told else self.episode.reward
        if done:
            self._failed()
            self._told, self.state.terminal_ready = True, False
        return {"observation": observation, "reward": reward, "done": done}

    def _failed(self) -> bool:
        if self.episode.error and not self._logged:
            self._logged = True
            logger.warning("%s has no verdict: %s", self.episode.task.name, self.episode.error)
        return self.episode.error is not None


def _flags(result: Result) -> Json:
    return {"timed_out": result.timed_out, "restarted": result.restarted}

"""The frozen records that every layer exchanges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationInfo, field_validator, model_validator

from shellcamp.core.errors import suggest
from shellcamp.core.scoring import Score, counted_reward
from shellcamp.core.task import Record


class Tool(Record):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Record):
    id: str
    name: str
    arguments: dict[str, Any] | str
    """The raw text, when the model wrote something other than a JSON object."""


class Message(Record):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


class Result(Record):
    """What a command or a tool gave back. A failed command is a result, not an exception."""

    output: str
    exit_code: int = 0
    timed_out: bool = False
    restarted: bool = False
    """The shell or the Python session ended, and the next command gets a new one."""
    finished: bool = False
    """A cell of Python called `final_answer`."""
    request: ToolCall | None = None
    """A cell has not ended yet: it waits for the agent to answer this call."""


FAILED = Result(output="The environment has failed. This is not your doing; stop.", exit_code=1)
FINAL_ANSWER = Tool(
    name="final_answer",
    description="Give the answer and finish: only a number, a few words, or a list with commas.",
    parameters={"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]},
)
RESULT_KEY = "shellcamp/result"
"""In the metadata of a tool's answer: the exit code and the flags, for which MCP has no fields."""


def no_such_tool(name: str, names: Sequence[str]) -> Result:
    return Result(output=f"There is no tool {name[:100]!r}; {suggest(name[:100], names)}", exit_code=1)


class Sample(Record):
    """What a sampler drew. The ids include the stop token, when one was drawn."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    versions: tuple[int, int]
    """The oldest and the newest policy version that took part."""
    switches: tuple[tuple[int, int], ...] = ()
    """Each change of weights on the way: the index of the first token after it, and its version."""


class Turn(Record):
    """One call of the model. It holds only what it adds to its parent, so turns form a tree."""

    parent: int | None = None
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    """Set on root turns only: a turn with other tools than its parent's is a new root."""
    reply: Message
    prompt_ids: tuple[int, ...] = ()
    sampled_ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    versions: tuple[int, int] | None = None
    switches: tuple[tuple[int, int], ...] = ()
    prompt_tokens: int = 0
    """The length of the whole prompt, or 0 if it was not counted."""
    tokens: int = 0
    """The reply's length. A chat server reports it without giving ids."""
    server_fields: dict[str, Any] = {}
    """The reasoning and signatures of a chat server's reply, in the form in which they go back to it."""
    truncated: bool = False
    aside: bool = False
    """The agent asked for text, such as a summary, and not for its next action."""
    stopped_at: str = ""
    """The agent's stop sequence that ended the reply. The ids hold it, and the reply's text does not."""

    @property
    def token_versions(self) -> list[int]:
        """The policy version that drew each sampled token. Empty unless a sampler drew them."""
        versions = [self.versions[0]] * len(self.sampled_ids) if self.versions else []
        for index, version in self.switches:
            versions[index:] = [version] * (len(versions) - index)
        return versions


def path_to(turns: Sequence[Turn], index: int | None) -> list[int]:
    """The indices of a turn's ancestors and its own, oldest first."""
    path = []
    while index is not None:
        path.append(index)
        index = turns[index].parent
    return path[::-1]


def count_breaks(turns: Sequence[Turn]) -> int:
    """The turns after the first that start anew, or fork, or bring a reply that the model never gave."""
    continued = {
        turn.parent
        for turn in turns
        if turn.parent is not None and all(message.role != "assistant" for message in turn.messages)
    }
    return max(0, len(turns) - 1 - len(continued))


def latest_step(turns: Sequence[Turn]) -> int | None:
    """The index of the reply that the agent is acting on."""
    return next((index for index in reversed(range(len(turns))) if not turns[index].aside), None)


class Call(Record):
    """One use of the environment. Its text is in the reply that led to it, which may lead to several."""

    turn: int | None
    tool: str
    failed: bool


class Key(Record):
    task: str
    attempt: int = 0
    group: int | None = None
    """The group's place in an RL run's task order."""


ErrorKind = Literal["task", "sandbox", "setup", "model", "service", "verifier", "code"]
"""Whose fault it is that a rollout has no verdict."""


class Rollout(Record):
    key: Key
    turns: tuple[Turn, ...] = ()
    calls: tuple[Call, ...] | None = None
    """None if they were not recorded."""
    last_result: Result | None = None
    """The output and exit code of the agent's last command, or of the oracle's solution."""
    submissions: tuple[int, ...] = ()
    """The turns with which the agent handed in: at most one for each instruction."""
    stop: str
    scores: tuple[Score, ...] = ()
    tampering: tuple[str, ...] = ()
    """What the agent did to cheat. Any finding makes the reward 0."""
    reward: float | None = None
    """What the rollout counts for under the scoring rule, or None if it has no verdict."""
    verifier_reward: float | None = None
    """The verifier's own number, as a leaderboard would count it."""
    error: str | None = None
    error_kind: ErrorKind | None = None
    earlier_errors: tuple[str, ...] = ()
    """Errors of the tries that this one replaced."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Like warnings, but the score still stands for the task as it was written."""
    timings: dict[str, float] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_verifier_reward(cls, fields: Any) -> Any:
        """Take a `reward` that comes alone, from grading or from a stored file, for the verifier's."""
        if isinstance(fields, dict):
            return {"verifier_reward": fields.get("reward")} | fields
        return fields

    @field_validator("reward")
    @classmethod
    def _apply_scoring_rule(cls, reward: float | None, info: ValidationInfo) -> float | None:
        """Apply the rule here, so that no reader of a rollout can forget it."""
        if reward is None:
            return None
        return counted_reward(reward, info.data.get("scores", ()), info.data.get("tampering", ()))

    @property
    def passed(self) -> bool:
        return self.reward is not None and self.reward >= 1


@dataclass(frozen=True)
class Example:
    """One token sequence to train on. A token of weight 0 is only context."""

    ids: tuple[int, ...]
    weights: tuple[float, ...]
    logprobs: tuple[float, ...]
    echo: tuple[float, ...] = ()
    """If given, each token's weight in a cross-entropy that is added to the loss."""

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.weights) == len(self.logprobs):
            raise ValueError("an example needs one weight and one log-prob for each token")
        if self.echo and len(self.echo) != len(self.ids):
            raise ValueError("an example needs an echo weight for each token, or for none")
        if any(self.weights[:1]) or any(self.echo[:1]):
            raise ValueError("the first token has no context, so it cannot be trained")


class Verdict(Record):
    verdict: Literal["pass", "fail", "inconclusive"]
    before: float | None
    after: float | None
    delta: float | None
    ci95: tuple[float, float] | None
    tasks: int
    """Tasks scored on both sides."""
    unpaired: int
    better: int
    worse: int
    errors_before: int
    errors_after: int
    label: str
    label_reasons: tuple[str, ...]
    explanation: str
    kinds: dict[str, "Verdict"] = {}
    """The same for each kind of task, where there are several."""
    families: dict[str, "Verdict"] = {}
    """The same for each family, where there are a few large ones."""

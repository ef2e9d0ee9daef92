"""The frozen records that the packages exchange.

An agent sends `Message`s to a model and gets a `Result` for each use of a tool. Each call of the model is
recorded as a `Turn`. The turns and scores of one attempt at a task make a `Rollout`, which is all that
evaluation, audits and the viewer read. Training turns rollouts into `Example`s, and comparing two evaluations
gives a `Verdict`.

Rollouts are stored as JSON, so the names of their fields are part of the file format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationInfo, field_validator, model_validator

from shellcamp.core.errors import suggest
from shellcamp.core.scoring import Score, counted_reward
from shellcamp.core.task import Record


class Tool(Record):
    """A function that a model may call."""

    name: str
    description: str
    """What the model is told about the tool."""
    parameters: dict[str, Any]
    """The JSON Schema of the arguments."""


class ToolCall(Record):
    """A model's request to use a tool."""

    id: str
    """The message that answers this call repeats the id as its `tool_call_id`."""
    name: str
    """The tool's name. It is empty if what the model wrote could not be read as a call."""
    arguments: dict[str, Any] | str
    """The arguments by name, or the raw text if the model wrote something other than a JSON object."""


class Message(Record):
    """One message of a conversation, in a form that belongs to no particular server or chat template."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    """What the model thought before it replied, without the tags around it."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The tools that an assistant's message asks to use."""
    tool_call_id: str | None = None
    """The id of the call that a tool's message answers."""


class Result(Record):
    """What a command or a tool gave back. A failed command is a result, not an exception."""

    output: str
    exit_code: int = 0
    """The command's exit status. For any tool, a value other than 0 means that it failed."""
    timed_out: bool = False
    """Whether the command was stopped at its time limit."""
    restarted: bool = False
    """Whether the shell or the Python session ended, so that the next command gets a new one."""
    finished: bool = False
    """Whether the call ended the task, as the agent's Python code does by calling `final_answer`."""
    request: ToolCall | None = None
    """A call that code in the sandbox has made to the host, such as an outside program's request to a model.

    That code is paused until the agent sends the answer with its next call of the environment.
    """


FAILED = Result(output="The environment has failed. This is not your doing; stop.", exit_code=1)
"""What an outside client is told after a fault of the environment. It gives no details away."""
FINAL_ANSWER = Tool(
    name="final_answer",
    description="Give the answer and finish: only a number, a few words, or a list with commas.",
    parameters={"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]},
)
"""The tool with which an agent hands in the answer to a task that wants one."""
RESULT_KEY = "shellcamp/result"
"""The key for a result's exit code and flags in the metadata of an MCP answer.

MCP, the Model Context Protocol, has no fields of its own for them.
"""


def no_such_tool(name: str, names: Sequence[str]) -> Result:
    """Make the failed result for a call of an unknown tool, with a suggestion from `names`."""
    shown = name[:100]
    return Result(output=f"There is no tool {shown!r}; {suggest(shown, names)}", exit_code=1)


class Sample(Record):
    """The tokens that a sampler drew for one reply. The ids include the stop token, if one was drawn.

    In RL the weights may change while a reply is being drawn. A policy version is the number of a set of
    weights.
    """

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    """The log-probability of each id, under the weights that drew it."""
    versions: tuple[int, int]
    """The oldest and the newest policy version that took part."""
    switches: tuple[tuple[int, int], ...] = ()
    """Each change of weights on the way: the index of the first token after it, and its version."""


class Turn(Record):
    """One call of the model.

    A turn holds only what it adds to its parent. Its whole prompt is the messages and replies of its
    ancestors, followed by its own messages. Usually each turn continues the one before. An agent that
    rewrites its history starts a branch or a new root, so the turns of a rollout form trees.

    The ids and log-probs are empty for a reply from a chat server, which gives only text.
    """

    parent: int | None = None
    """The index of the turn that this one continues. It is None for a root, which starts a conversation."""
    messages: tuple[Message, ...] = ()
    """The messages between the parent's reply and this turn's reply."""
    tools: tuple[Tool, ...] = ()
    """The tools that were offered. Only a root has them, since a change of tools starts a new root."""
    reply: Message
    prompt_ids: tuple[int, ...] = ()
    """The ids that this turn adds to the prompt, after the parent's `sampled_ids`."""
    sampled_ids: tuple[int, ...] = ()
    """The ids of the reply, exactly as they were sampled. RL trains on these, never on re-encoded text."""
    logprobs: tuple[float, ...] = ()
    """The log-probability of each sampled id."""
    versions: tuple[int, int] | None = None
    """The oldest and the newest policy version that drew the reply."""
    switches: tuple[tuple[int, int], ...] = ()
    """Each change of weights during the reply: the index of the first token after it, and its version."""
    prompt_tokens: int = 0
    """The length of the whole prompt, or 0 if it was not counted."""
    tokens: int = 0
    """The reply's length. A chat server reports it without giving ids."""
    server_fields: dict[str, Any] = {}
    """The parts of a chat server's reply that later requests must send back to it unchanged.

    They are its reasoning and opaque signatures, by the server's own keys, such as `reasoning_content`.
    """
    truncated: bool = False
    """Whether the reply was cut off, as at the limit on tokens."""
    aside: bool = False
    """Whether the agent asked for text, such as a summary, and not for its next action."""
    stopped_at: str = ""
    """The agent's stop sequence that ended the reply. The ids hold it, and the reply's text does not."""

    @property
    def token_versions(self) -> list[int]:
        """The policy version that drew each sampled token. The list is empty unless a sampler drew them."""
        versions = [self.versions[0]] * len(self.sampled_ids) if self.versions else []
        for index, version in self.switches:
            versions[index:] = [version] * (len(versions) - index)
        return versions


def path_to(turns: Sequence[Turn], index: int | None) -> list[int]:
    """Return the indices of a turn's ancestors and its own, oldest first. For None, there are none."""
    path = []
    while index is not None:
        path.append(index)
        index = turns[index].parent
    return path[::-1]


def count_breaks(turns: Sequence[Turn]) -> int:
    """Count the turns after the first that do not simply continue a conversation.

    Such a turn starts a new root, forks from a turn that was already continued, or brings a reply that the
    model never gave.
    """
    continued = {
        turn.parent
        for turn in turns
        if turn.parent is not None and all(message.role != "assistant" for message in turn.messages)
    }
    return max(0, len(turns) - 1 - len(continued))


def latest_action_turn(turns: Sequence[Turn]) -> int | None:
    """Return the index of the last turn in which the model was asked to act, or None if there is none.

    Asides are skipped. They are the turns that only ask for text, such as a summary.
    """
    for index in reversed(range(len(turns))):
        if not turns[index].aside:
            return index
    return None


class Call(Record):
    """One use of the environment by the agent.

    The command itself is not repeated here. It is in the reply that led to the call, and one reply may lead
    to several calls.
    """

    turn: int | None
    """The index of that reply's turn, or None if the model had not replied yet."""
    tool: str
    failed: bool


class Key(Record):
    """The identity of a rollout, by which a resumed run knows that it is done."""

    task: str
    """The task's name."""
    attempt: int = 0
    """Which of several attempts at the task this is, counted from 0."""
    group: int | None = None
    """The group's place in an RL run's task order. A group is the attempts whose rewards are compared."""


ErrorKind = Literal["task", "sandbox", "setup", "model", "service", "verifier", "code"]
"""Whose fault it is that a rollout could not be graded. "code" stands for any unexpected exception."""


class Rollout(Record):
    """One attempt of an agent at a task: all that was said, why it ended, and how it was graded.

    A rollout either has a `reward`, or has an `error` and the reward None. An error is never taken for a
    zero. An agent that reaches a limit is stopped and then graded, so that is no error.
    """

    key: Key
    turns: tuple[Turn, ...] = ()
    """The calls of the model, in the order in which they were made."""
    calls: tuple[Call, ...] | None = None
    """The agent's uses of the environment, or None if they were not recorded."""
    last_result: Result | None = None
    """The exit code and the shortened output of the agent's last command, or of the reference solution."""
    submissions: tuple[int, ...] = ()
    """The indices of the turns in which the agent submitted its work: at most one for each instruction."""
    stop: str
    """Why the agent stopped, such as "submitted", "max_turns", "context", "timeout" or "format_errors"."""
    scores: tuple[Score, ...] = ()
    """Every number that grading gave. One of them is the `verifier_reward`."""
    tampering: tuple[str, ...] = ()
    """What the agent did to cheat. With any finding, the reward is at most 0."""
    reward: float | None = None
    """What the rollout counts for under the rule in `scoring.py`, or None if it could not be graded."""
    verifier_reward: float | None = None
    """The verifier's own number, as a leaderboard would count it."""
    error: str | None = None
    """Why the rollout has no verdict, if it has none."""
    error_kind: ErrorKind | None = None
    earlier_errors: tuple[str, ...] = ()
    """The errors of the tries that this one replaced."""
    warnings: tuple[str, ...] = ()
    """How the run departed from what the task asks for, such as a memory limit that was not enforced.

    With any warning, a report labels its score "proxy", which means that it is not the benchmark's own.
    """
    notes: tuple[str, ...] = ()
    """Remarks for the user. Unlike warnings, they do not change the label of a report's score."""
    timings: dict[str, float] = {}
    """The seconds spent in each part of the rollout, under the keys "start", "agent", "grade" and "close"."""

    @model_validator(mode="before")
    @classmethod
    def _keep_verifier_reward(cls, fields: Any) -> Any:
        """Copy `reward` to `verifier_reward` unless that is given, before the scoring rule can lower it."""
        if isinstance(fields, dict):
            return {"verifier_reward": fields.get("reward")} | fields
        return fields

    @field_validator("reward")
    @classmethod
    def _apply_scoring_rule(cls, reward: float | None, info: ValidationInfo) -> float | None:
        """Apply the scoring rule here, so that no reader of a rollout can forget it."""
        if reward is None:
            return None
        return counted_reward(reward, info.data.get("scores", ()), info.data.get("tampering", ()))

    @property
    def passed(self) -> bool:
        """Whether the rollout earned the full reward of 1."""
        return self.reward is not None and self.reward >= 1


@dataclass(frozen=True)
class Example:
    """One token sequence to train on. Its fields have one entry for each token."""

    ids: tuple[int, ...]
    weights: tuple[float, ...]
    """Each token's weight in the loss. A token of weight 0 is only context."""
    logprobs: tuple[float, ...]
    """Each token's log-probability at the time when it was sampled."""
    echo: tuple[float, ...] = ()
    """Each token's weight in the extra cross-entropy that `rl.echo` puts on the environment's output.

    It is empty if that loss is not used.
    """

    def __post_init__(self) -> None:
        if not len(self.ids) == len(self.weights) == len(self.logprobs):
            raise ValueError("an example needs one weight and one log-prob for each token")
        if self.echo and len(self.echo) != len(self.ids):
            raise ValueError("an example needs an echo weight for each token, or for none")
        if any(self.weights[:1]) or any(self.echo[:1]):
            raise ValueError("the first token has no context, so it cannot be trained")

    @property
    def trained_tokens(self) -> int:
        """The number of tokens whose weight is not 0."""
        return len(self.weights) - self.weights.count(0)


class Verdict(Record):
    """The comparison of two evaluations, paired by task.

    The means and the interval are None if no task was scored on both sides.
    """

    verdict: Literal["pass", "fail", "inconclusive"]
    """The outcome: "pass" if the interval lies above zero, and "fail" if it lies below.

    A pass must also hold with the newer side's errors counted as zeros. If too many tasks were scored on one
    side alone, the outcome is "inconclusive" whatever the interval.
    """
    before: float | None
    """The older side's mean reward over the paired tasks."""
    after: float | None
    """The newer side's mean reward over the paired tasks."""
    delta: float | None
    """The gain, which is `after` minus `before`."""
    ci95: tuple[float, float] | None
    """The 95% confidence interval of the gain, over tasks."""
    tasks: int
    """The number of tasks that were scored on both sides."""
    unpaired: int
    """The number of the other tasks."""
    better: int
    """The number of paired tasks whose mean reward rose."""
    worse: int
    """The number of paired tasks whose mean reward fell."""
    errors_before: int
    """The number of the older side's rollouts that have no reward."""
    errors_after: int
    """The number of the newer side's rollouts that have no reward."""
    label: str
    """"benchmark" if both sides ran a whole benchmark as it was published, and otherwise "proxy"."""
    label_reasons: tuple[str, ...]
    """Why the label is "proxy", if it is."""
    explanation: str
    """Why the outcome is what it is, in words for the user."""
    kinds: dict[str, "Verdict"] = {}
    """A verdict for each kind of task, where there are several kinds."""
    families: dict[str, "Verdict"] = {}
    """A verdict for each family of tasks, where there are a few large families."""

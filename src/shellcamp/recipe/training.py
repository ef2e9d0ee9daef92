"""How a model is trained: the learner, the three stages, and where their metrics go.

The stages are SFT, distillation and RL. "Step" here means an optimizer step, and a rank is one of the
processes over which the learner is sharded, except in `lora_rank`. `section.py` explains the fields'
annotations.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from shellcamp.recipe.agent import AgentSettings, some_keys_of
from shellcamp.recipe.section import (
    MAY_CHANGE,
    AnyCase,
    Count,
    Flag,
    MayChange,
    Milestone,
    OnlyWith,
    OverrideOf,
    Section,
    Weight,
)

MOST_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
"""The largest micro-batch that the learner takes by default, for each type of device."""
MOST_CONTEXT_WITHOUT_KERNELS = 4096
"""The longest `model.context` at which Qwen3.5 may train on a GPU without flash-linear-attention."""

Schedule = Annotated[Literal["constant", "linear", "cosine"], AnyCase]
Paths = Annotated[
    tuple[Annotated[str, Field(pattern=r"\S")], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]

_WITH_LORA = OnlyWith("`learner.lora_rank` above 0", lambda recipe: recipe.learner.lora_rank)
_WITH_DATA = OnlyWith("`sft.data`", lambda recipe: recipe.sft and recipe.sft.data)
_WITH_PROJECTS = OnlyWith(
    "`trackio` or `wandb` in `tracking.to`", lambda recipe: {"trackio", "wandb"} & set(recipe.tracking.to)
)
WHEN_REWARD_COUNTS = OnlyWith(
    "a step that uses the task's reward, so `rl.distill.reward_weight` above 0 or `rl.distill.steps`",
    lambda recipe: not (recipe.rl and recipe.rl.only_distills),
)
_WHEN_GROUPS_CAN_BE_FLAT = OnlyWith(
    "a step without a teacher, so no `[rl.distill]` or `rl.distill.steps`",
    lambda recipe: not (recipe.rl and recipe.rl.distill and recipe.rl.distill.steps is None),
)

TurnFlaw = Literal["failed", "repeated", "malformed"]
"""What can be wrong with one turn of a rollout, apart from being empty. See `train/turns.py`."""


class LearnerSettings(Section):
    """The learner, which holds the weights and the optimizer in all stages."""

    lora_rank: Count = 16
    """The rank of a LoRA on all linear layers. With 0, the whole weights are trained."""
    lora_alpha: Annotated[PositiveFloat, _WITH_LORA] = 32
    """The LoRA's update is scaled by this number over its rank."""
    micro_batch_tokens: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """The most packed tokens in one pass. A longer episode goes alone, and is not cut. By default it is sized
    from the free memory, up to 1024 on a CPU and 32768 on a GPU."""
    max_grad_norm: PositiveFloat = 1.0
    """The norm to which a gradient is clipped."""
    activation_checkpointing: Annotated[bool, MAY_CHANGE] = False
    """Whether every layer saves memory at the price of one more forward pass. Otherwise layers do so only for
    a micro-batch that might not fit."""
    offload_optimizer: Annotated[bool, MAY_CHANGE] = False
    """Whether Adam's moments stay in main memory, which spares the GPUs 8 bytes for each trained weight."""
    ranks: Annotated[PositiveInt, MAY_CHANGE] = 1
    """The number of FSDP2 ranks on each node. See docs/learner.md#ranks."""
    nodes: Annotated[PositiveInt, MAY_CHANGE] = 1
    """The number of nodes that run ranks."""
    hosts: Annotated[tuple[str, ...], MAY_CHANGE] = ()
    """One host for each node. Without them, every node's ranks run on this machine."""
    sequence_parallel: Annotated[PositiveInt, MAY_CHANGE] = 1
    """The number of ranks that share each micro-batch, and so its activations.
    See docs/learner.md#sequence-parallelism."""

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        return self.ranks * self.nodes

    @property
    def has_ranks(self) -> bool:
        """Whether the learner runs as ranks in processes of their own, and not in that of the run."""
        return self.world_size > 1 or bool(self.hosts)

    @model_validator(mode="after")
    def _one_host_for_each_node(self) -> Self:
        if self.hosts and len(self.hosts) != self.nodes:
            raise ValueError(f"{len(self.hosts)} hosts for nodes = {self.nodes}; give one for each node")
        return self

    @model_validator(mode="after")
    def _whole_groups_of_ranks(self) -> Self:
        if self.world_size % self.sequence_parallel:
            raise ValueError(
                f"sequence_parallel = {self.sequence_parallel} does not divide the {self.world_size} ranks "
                "of all nodes; choose a divisor, or raise learner.ranks"
            )
        return self


class StageSettings(Section):
    """The learning rate and its course, which every stage has."""

    learning_rate: PositiveFloat = 2e-4
    """The learning rate of AdamW, which has no weight decay. The default is sized for a LoRA."""
    warmup: Count = 0
    """The number of steps over which the learning rate first rises linearly."""
    schedule: Schedule = "constant"
    """The learning rate's course after the warm-up: `constant`, or `linear` or `cosine` towards 0."""


class SupervisedSettings(StageSettings):
    """What SFT and distillation have in common."""

    epochs: PositiveInt
    """The number of passes over the examples."""
    batch: PositiveInt = 8
    """The number of examples in a step."""
    checkpoint_every: Annotated[PositiveInt, MAY_CHANGE] = 20
    """The number of steps between checkpoints. The end of an epoch saves one too."""


class SftSettings(SupervisedSettings):
    """Supervised training on the tasks' solutions, or on given data."""

    learning_rate: PositiveFloat = 5e-4
    epochs: Annotated[PositiveInt, MayChange(until=Milestone.STAGE_AFTER_SFT)] = 2
    demonstrations: Count = 48
    """The number of training tasks whose solutions are replayed. With `sft.data` it defaults to 0."""
    data: Annotated[Paths, Flag.PATH] = ()
    """Files and folders of conversations to train on. See docs/training.md#sources-for-sft."""
    min_reward: Annotated[float, _WITH_DATA] = 1
    """The least reward of a conversation that is trained on, among those that have a reward."""
    max_examples: PositiveInt | None = None
    """The most examples to train on. By default all are taken."""

    @model_validator(mode="before")
    @classmethod
    def _data_replaces_solutions(cls, given: Any) -> Any:
        return {"demonstrations": 0} | given if isinstance(given, dict) and given.get("data") else given

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.demonstrations and not self.data:
            raise ValueError("nothing to train on; set sft.data, or raise sft.demonstrations")
        return self


class DistillSettings(SupervisedSettings):
    """Supervised training on the successes of a teacher, or on the model's own."""

    epochs: Annotated[PositiveInt, MayChange(until=Milestone.RL_ROLLOUT)] = 1
    tasks: PositiveInt = 64
    """The number of training tasks that are attempted."""
    attempts: PositiveInt = 8
    """The number of rollouts on each of those tasks. A teacher stops at `distill.per_task` successes."""
    per_task: PositiveInt = 2
    """The most distinct successes to keep for each task."""
    min_reward: float = 1
    """The least reward that counts as a success."""
    budget: PositiveInt | None = None
    """The most tokens in the prompts and replies of all attempts, over all starts of the run. By default
    there is no limit."""
    context_only: tuple[Annotated[TurnFlaw, AnyCase], ...] = ("failed", "repeated", "malformed")
    """The turns of a success that are not trained on: any of `failed`, `repeated` and `malformed`.
    See docs/rewards.md#flawed-turns."""
    agents: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")],
            Annotated[dict[str, Any], some_keys_of(AgentSettings)],
        ],
        OverrideOf("agent", by_kind=True),
        MayChange(until=Milestone.STAGE_AFTER_SFT),
    ] = {}
    """Tables by name, each of which overrides `[agent]`. The attempts take turns among these agents.
    See docs/rewards.md#several-agents."""


class OnPolicySettings(Section):
    """On-policy distillation, in which the teacher's log-probs give each sampled token an advantage."""

    weight: PositiveFloat = 1
    """The weight of a token's log-prob under the teacher, less that under the student."""
    reward_weight: Weight = 0
    """The weight of the advantage from the task's reward, in the steps that have the teacher's."""
    steps: PositiveInt | None = None
    """The number of steps after which the teacher is closed, and the task's reward goes on alone. By
    default the teacher stays to the end."""


class RlSettings(StageSettings):
    """Reinforcement learning on groups of rollouts."""

    steps: Annotated[PositiveInt, MAY_CHANGE, Flag.SHAPES_TRAINING] = 30
    """The number of optimizer steps."""
    groups: PositiveInt = 6
    """The number of groups with signal that a step needs."""
    group_size: PositiveInt = 8
    """The number of rollouts in a group, which are all on the same task. It may be 1 only if no step uses
    the task's reward."""
    max_groups: Annotated[PositiveInt, MAY_CHANGE, Flag.SHAPES_TRAINING] = 96
    """The most groups that one step may try."""
    flat_groups: Annotated[Literal["replace", "keep"], AnyCase, _WHEN_GROUPS_CAN_BE_FLAT] = "replace"
    """Whether to `replace` or to `keep` a group whose rewards are all equal."""
    lag: Count = 0
    """The number of steps by which rollouts may run ahead of the learner. See docs/training.md#lag."""
    order: Annotated[Literal["even", "signal"], AnyCase] = "even"
    """The order of the tasks: `even`, or `signal` to favour those at the edge of the model's ability.
    See docs/training.md#the-order-of-tasks."""
    loss: Annotated[str, AnyCase, Flag.CODE] = "dppo"
    """A built-in loss, such as `dppo`, `prime` or `grpo`, or your own as `module:attribute`.
    See docs/training.md#losses."""
    divergence: Annotated[PositiveFloat | None, Flag.FOR_LOSSES] = None
    """How far a token's probability may move before the loss masks it. By default it is 0.1 for `dppo`
    and 0.2 for `prime`."""
    clip: Annotated[PositiveFloat, Flag.FOR_LOSSES] = 0.2
    """How far the ratio of a token's probabilities may lie from 1 before `grpo` clips it."""
    echo: Weight = 0
    """The weight of a cross-entropy on what the environment wrote. See docs/training.md#a-step."""
    distill: OnPolicySettings | None = None
    """A table that adds on-policy distillation from `[teacher]`.
    See docs/rewards.md#on-policy-distillation."""
    kl: Weight = 0
    """The weight of the KL divergence from the policy with which RL began.
    See docs/training.md#a-tokens-advantage."""
    repeat_penalty: Weight = 0
    """What a turn that repeats a command loses of its advantage. See docs/rewards.md#flawed-turns."""
    malformed_penalty: Weight = 0
    """What a turn that the agent cannot act on loses of its advantage."""
    empty_penalty: Weight = 0
    """What a turn without text or calls loses of its advantage."""
    length_penalty: Annotated[Weight, WHEN_REWARD_COUNTS] = 0
    """The weight of a penalty on long rollouts. See docs/training.md#a-step."""
    reward: Annotated[str, Flag.CODE, WHEN_REWARD_COUNTS] = ""
    """A function, as `module:attribute`, that gives the training reward in place of the verifier."""
    tampered: Annotated[Literal["zero", "keep"], AnyCase, WHEN_REWARD_COUNTS] = "zero"
    """Whether to `zero` or to `keep` the reward of a rollout that is flagged for tampering.
    See docs/audit.md#tampering."""
    unsubmitted: Annotated[Literal["zero", "keep"], AnyCase, WHEN_REWARD_COUNTS] = "keep"
    """Whether to `keep` or to `zero` the reward of a rollout that stopped in another way than `submitted`."""
    min_agent_seconds: Weight = 0
    """A task's time limit for the agent is raised to this if it is shorter, in RL only."""
    min_verifier_seconds: Weight = 0
    """A task's time limit for the verifier is raised to this if it is shorter, in RL only."""
    checkpoint_every: Annotated[PositiveInt, MAY_CHANGE] = 1
    """The number of steps between checkpoints."""
    eval_every: Count = 0
    """The number of steps between evaluations on `tasks.dev`. With 0 there are none."""

    @property
    def only_distills(self) -> bool:
        """Whether no step uses the task's reward, however many steps there are."""
        return bool(self.distill and not self.distill.reward_weight and self.distill.steps is None)

    def distills_at(self, step: int) -> bool:
        """Tell whether the teacher gives advantages in this step, which counts from 1."""
        return self.distill is not None and step <= (self.distill.steps or step)

    @model_validator(mode="after")
    def _groups_can_be_compared(self) -> Self:
        if self.group_size == 1 and not self.only_distills:
            raise ValueError("group_size = 1 leaves no rewards to compare; set rl.group_size to 2 or more")
        if self.group_size == 1 and self.order == "signal":
            raise ValueError('order = "signal" needs rewards to compare; remove it, or raise rl.group_size')
        return self


class TrackingSettings(Section):
    """Where metrics go besides the run's folder."""

    to: tuple[Annotated[Literal["trackio", "wandb", "tensorboard"], AnyCase], ...] = ()
    """Any of `trackio`, `wandb` and `tensorboard`. Metrics are named `STAGE/KEY`, and a resumed run goes on
    under its name."""
    project: Annotated[str, Field(pattern=r"\S"), _WITH_PROJECTS] = "shellcamp"
    """The project under which the tracker lists the run."""

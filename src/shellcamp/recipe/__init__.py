"""Everything that a recipe can set.

A recipe is a TOML file, and each of its tables is a `Section`. A field carries its description and its marks,
which are annotations that say, for instance, whether it may change when a run resumes (see `section.py`).
`loading.py` reads a recipe, and `keys.py` finds the field of a dotted key.
"""

from typing import Annotated, Any

from pydantic import Field, model_validator

from shellcamp.recipe.agent import AgentSettings as AgentSettings
from shellcamp.recipe.agent import EvalSettings as EvalSettings
from shellcamp.recipe.model import ModelSettings as ModelSettings
from shellcamp.recipe.model import SamplingSettings as SamplingSettings
from shellcamp.recipe.model import VllmSettings as VllmSettings
from shellcamp.recipe.published import PublishedName
from shellcamp.recipe.reward import RewardSettings as RewardSettings
from shellcamp.recipe.rollout import ClusterSettings as ClusterSettings
from shellcamp.recipe.rollout import RaySettings as RaySettings
from shellcamp.recipe.rollout import RolloutSettings as RolloutSettings
from shellcamp.recipe.rollout import SandboxSettings as SandboxSettings
from shellcamp.recipe.section import MAY_CHANGE, Count, Flag, MayChange, Milestone, OnlyWith
from shellcamp.recipe.section import Section as Section
from shellcamp.recipe.tasks import CurriculumSettings as CurriculumSettings
from shellcamp.recipe.tasks import Selection
from shellcamp.recipe.tasks import TaskSettings as TaskSettings
from shellcamp.recipe.teacher import TeacherSettings as TeacherSettings
from shellcamp.recipe.training import WHEN_REWARD_COUNTS
from shellcamp.recipe.training import DistillSettings as DistillSettings
from shellcamp.recipe.training import LearnerSettings as LearnerSettings
from shellcamp.recipe.training import RlSettings as RlSettings
from shellcamp.recipe.training import SftSettings as SftSettings
from shellcamp.recipe.training import TrackingSettings as TrackingSettings

_UNTIL_TRAINED = MayChange(until=Milestone.TRAINED_WEIGHTS)
_UNTIL_DISTILLED = MayChange(until=Milestone.DISTILL_CHECKPOINT)
_UNTIL_RL = MayChange(until=Milestone.RL_ROLLOUT)
# Only `run` refuses `[reward]` without `[rl]`, since the function `training_rewards` reads it either way.
_FOR_RL = OnlyWith("`[rl]`", lambda recipe: recipe.rl, "for_run")
_UNTIL_TAUGHT = MayChange(until=Milestone.STAGE_AFTER_SFT)
_FOR_DISTILLATION = OnlyWith(
    "`[distill]` or `[rl.distill]`", lambda recipe: recipe.distill or (recipe.rl and recipe.rl.distill)
)
DISTILL_PHASE = "distill."
"""The start of the name of the phase in which one of `distill.agents` acts."""


class Recipe(Section):
    """All the settings of a run or an evaluation."""

    follows: Annotated[PublishedName, MAY_CHANGE] = Field(default="", exclude=True)
    """The published run that the recipe reproduces: `tmax`, `general-agent-0.6b`, `general-agent-4b`,
    `general-agent-30b-a3b`, or `general-agent` for what those three share. No result depends on it, so it is
    not stored with a run. See docs/recipes.md#dry-runs."""
    seed: Annotated[Count, Flag.EVALUATED] = 0
    """The seed for generated tasks, the order of tasks, the adapter and sampling."""
    model: Annotated[ModelSettings, Flag.EVALUATED] = ModelSettings()
    """This table names the model that is evaluated or trained. See docs/models.md."""
    sampling: Annotated[SamplingSettings, Flag.EVALUATED, Flag.MAY_VARY] = SamplingSettings()
    """This table says how a reply is drawn from the model."""
    agent: Annotated[AgentSettings, Flag.EVALUATED, Flag.MAY_VARY] = AgentSettings()
    """This table names the agent and sets its limits. An agent may bring other defaults, as `tmax` does."""
    sandbox: Annotated[SandboxSettings, Flag.EVALUATED] = SandboxSettings()
    """This table sets up the sandboxes in which tasks run, their images and their network."""
    rollout: Annotated[RolloutSettings, Flag.EVALUATED] = RolloutSettings()
    """This table says how many rollouts run at once, and in which environment."""
    tasks: TaskSettings = TaskSettings()
    """This table names the sets of tasks, and chooses among their tasks."""
    learner: Annotated[LearnerSettings, _UNTIL_TRAINED, Flag.MAY_VARY] = LearnerSettings()
    """This table sets up the learner, which all stages share. See docs/learner.md."""
    sft: Annotated[SftSettings | None, _UNTIL_TRAINED, Flag.MAY_VARY] = None
    """This table adds supervised training on the tasks' solutions or on given data. See docs/training.md."""
    teacher: Annotated[TeacherSettings | None, _UNTIL_TAUGHT, Flag.MAY_VARY, _FOR_DISTILLATION] = None
    """This table names a teacher for `[distill]` and `[rl.distill]`. See docs/rewards.md."""
    distill: Annotated[DistillSettings | None, _UNTIL_DISTILLED, Flag.MAY_VARY] = None
    """This table adds supervised training on the successes of the teacher, or without one on the model's
    own. See docs/training.md#distillation."""
    rl: Annotated[RlSettings | None, _UNTIL_RL, Flag.MAY_VARY] = None
    """This table adds reinforcement learning. See docs/training.md."""
    reward: Annotated[RewardSettings | None, _UNTIL_RL, Flag.MAY_VARY, _FOR_RL, WHEN_REWARD_COUNTS] = None
    """This table shapes the training reward with a rubric or a judge. See docs/rewards.md."""
    eval: Annotated[EvalSettings, Flag.EVALUATED] = EvalSettings()
    """This table holds what differs in evaluations, and the held-out sets that have names."""
    vllm: Annotated[VllmSettings | None, MAY_CHANGE] = None
    """This table has vLLM servers sample in place of the local sampler. See docs/scaling-out.md."""
    ray: Annotated[RaySettings | None, MAY_CHANGE] = None
    """This table runs the sandboxes on the nodes of a Ray cluster. See docs/scaling-out.md#ray."""
    cluster: Annotated[ClusterSettings, MAY_CHANGE] = ClusterSettings()
    """This table says how the machines of the learner and of the vLLM servers reach each other."""
    tracking: Annotated[TrackingSettings, MAY_CHANGE] = TrackingSettings()
    """This table sends metrics to trackers, besides the run's folder."""

    @property
    def selection(self) -> Selection:
        """The keys that choose among a set's tasks."""
        return Selection(self.tasks.select, self.tasks.tiers, self.tasks.limit, self.seed)

    @property
    def trains(self) -> bool:
        """Whether the recipe has a stage that changes the model."""
        return bool(self.sft or self.distill or self.rl)

    @property
    def phases(self) -> list[str]:
        """The names of the parts of a run that may each have a different agent.

        They are "train", "eval", the name of each held-out set in `[eval.sets]`, and `distill_phases`.
        """
        return ["train", "eval", *self.eval.sets, *self.distill_phases]

    @property
    def distill_phases(self) -> list[str]:
        """The phase "distill.NAME" for each table of `distill.agents`, in the order of the names."""
        return [DISTILL_PHASE + name for name in sorted(self.distill.agents)] if self.distill else []

    def agent_for(self, kind: str, phase: str = "train") -> AgentSettings:
        """Return the settings of the agent for one kind of task, such as "terminal", in one of the `phases`.

        Tables are applied in this order, and a later one wins: `[agent]`, `[eval.agent]`, a held-out set's
        `agent`, and then the `kinds.KIND` tables of those three. The agents' own defaults are not added here,
        since `load_recipe` has already written them into the recipe.
        """
        return self.agent_table(phase).for_kind(kind)

    def agent_table(self, phase: str) -> AgentSettings:
        """Return `[agent]` with the overrides of one of the `phases` applied, but not its `kinds` tables."""
        if phase == "train":
            return self.agent
        if self.distill and phase.startswith(DISTILL_PHASE):
            return self.agent.overridden(self.distill.agents[phase.removeprefix(DISTILL_PHASE)])
        evaluated = self.agent.overridden(self.eval.agent)
        return evaluated if phase == "eval" else evaluated.overridden(self.eval.sets[phase].agent)

    @model_validator(mode="before")
    @classmethod
    def _named_sets_replace_the_generated_one(cls, given: Any) -> Any:
        match given:
            case {"eval": {"sets": named}, "tasks": {"generate": dict(generate)} as tasks} if named:
                return given | {"tasks": {**tasks, "generate": {"held_out": 0} | generate}}
        return given

"""Everything that a recipe can set. docs/recipes.md explains each key."""

from typing import Any

from pydantic import Field, model_validator

from shellcamp.recipe.agent import AgentSettings as AgentSettings
from shellcamp.recipe.agent import EvalSettings as EvalSettings
from shellcamp.recipe.learner import LearnerSettings as LearnerSettings
from shellcamp.recipe.model import ModelSettings as ModelSettings
from shellcamp.recipe.model import SamplingSettings as SamplingSettings
from shellcamp.recipe.published import PublishedName
from shellcamp.recipe.reward import RewardSettings as RewardSettings
from shellcamp.recipe.rl import RlSettings as RlSettings
from shellcamp.recipe.rollout import ClusterSettings as ClusterSettings
from shellcamp.recipe.rollout import RaySettings as RaySettings
from shellcamp.recipe.rollout import RolloutSettings as RolloutSettings
from shellcamp.recipe.rollout import SandboxSettings as SandboxSettings
from shellcamp.recipe.section import Count
from shellcamp.recipe.section import Section as Section
from shellcamp.recipe.serving import VllmSettings as VllmSettings
from shellcamp.recipe.supervised import DistillSettings as DistillSettings
from shellcamp.recipe.supervised import SftSettings as SftSettings
from shellcamp.recipe.tasks import CurriculumSettings as CurriculumSettings
from shellcamp.recipe.tasks import TaskSettings as TaskSettings
from shellcamp.recipe.tracking import TrackingSettings as TrackingSettings


class Recipe(Section):
    follows: PublishedName = Field(default="", exclude=True)
    """The published run that the recipe reproduces, such as `tmax`. `run --dry-run` lists where the recipe
    departs from it. No result depends on this key, so it is not stored with a run."""
    seed: Count = 0
    model: ModelSettings = ModelSettings()
    sampling: SamplingSettings = SamplingSettings()
    agent: AgentSettings = AgentSettings()
    sandbox: SandboxSettings = SandboxSettings()
    rollout: RolloutSettings = RolloutSettings()
    tasks: TaskSettings = TaskSettings()
    learner: LearnerSettings = LearnerSettings()
    sft: SftSettings | None = None
    distill: DistillSettings | None = None
    rl: RlSettings | None = None
    reward: RewardSettings | None = None
    eval: EvalSettings = EvalSettings()
    vllm: VllmSettings | None = None
    ray: RaySettings | None = None
    cluster: ClusterSettings = ClusterSettings()
    tracking: TrackingSettings = TrackingSettings()

    @property
    def phases(self) -> list[str]:
        """The phases that may each have another agent: "train", "eval", and the names of `[eval.sets]`."""
        return ["train", "eval", *self.eval.sets]

    def agent_for(self, kind: str, phase: str = "train") -> AgentSettings:
        """Return the settings of the agent that works on one kind of task in one of the `phases`.

        From weakest to strongest, the tables are `[agent]`, `[eval.agent]` and a set's `agent`, and then
        the `kinds.KIND` tables of those three. A recipe from `load_recipe` holds its agents' defaults.
        """
        return self.agent_table(phase).for_kind(kind)

    def agent_table(self, phase: str) -> AgentSettings:
        """Return `[agent]` as one of the `phases` overrides it, with the tables of kinds still apart."""
        if phase == "train":
            return self.agent
        evaluated = self.agent.overridden(self.eval.agent)
        return evaluated if phase == "eval" else evaluated.overridden(self.eval.sets[phase].agent)

    @model_validator(mode="before")
    @classmethod
    def _named_sets_replace_the_generated_one(cls, given: Any) -> Any:
        match given:
            case {"eval": {"sets": named}, "tasks": {"generate": dict(generate)} as tasks} if named:
                return given | {"tasks": {**tasks, "generate": {"held_out": 0} | generate}}
        return given

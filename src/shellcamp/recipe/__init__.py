"""Everything that a recipe can set. docs/recipes.md explains each key."""

from typing import Any

from pydantic import model_validator

from shellcamp.recipe.agent import AgentSettings as AgentSettings
from shellcamp.recipe.agent import EvalSettings as EvalSettings
from shellcamp.recipe.learner import LearnerSettings as LearnerSettings
from shellcamp.recipe.model import ModelSettings as ModelSettings
from shellcamp.recipe.model import SamplingSettings as SamplingSettings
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

    @model_validator(mode="before")
    @classmethod
    def _named_sets_replace_the_generated_one(cls, given: Any) -> Any:
        match given:
            case {"eval": {"sets": named}, "tasks": {"generate": dict(generate)} as tasks} if named:
                return given | {"tasks": {**tasks, "generate": {"held_out": 0} | generate}}
        return given

"""Everything that a recipe can set. docs/recipes.md explains each key."""

from typing import Any

from pydantic import model_validator

from shellcamp.core.settings.agent import AgentSettings as AgentSettings
from shellcamp.core.settings.agent import EvalSettings as EvalSettings
from shellcamp.core.settings.learner import LearnerSettings as LearnerSettings
from shellcamp.core.settings.model import ModelSettings as ModelSettings
from shellcamp.core.settings.model import SamplingSettings as SamplingSettings
from shellcamp.core.settings.reward import RewardSettings as RewardSettings
from shellcamp.core.settings.rl import RlSettings as RlSettings
from shellcamp.core.settings.rollout import ClusterSettings as ClusterSettings
from shellcamp.core.settings.rollout import RaySettings as RaySettings
from shellcamp.core.settings.rollout import RolloutSettings as RolloutSettings
from shellcamp.core.settings.rollout import SandboxSettings as SandboxSettings
from shellcamp.core.settings.section import Count
from shellcamp.core.settings.section import Section as Section
from shellcamp.core.settings.serving import VllmSettings as VllmSettings
from shellcamp.core.settings.supervised import DistillSettings as DistillSettings
from shellcamp.core.settings.supervised import SftSettings as SftSettings
from shellcamp.core.settings.tasks import CurriculumSettings as CurriculumSettings
from shellcamp.core.settings.tasks import TaskSettings as TaskSettings
from shellcamp.core.settings.tracking import TrackingSettings as TrackingSettings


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

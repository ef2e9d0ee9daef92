"""Everything that a recipe can set. docs/recipes.md explains each key."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

Count = Annotated[int, Field(ge=0)]
# A choice may come in any letter case. The name of one's own code, with its colon, stays as it is.
AnyCase = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) and ":" not in v else v)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSettings(Section):
    name: str = ""
    context: PositiveInt | None = None
    thinking: bool | None = None
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"), AnyCase] = "auto"
    cache_tokens: PositiveInt = 32768
    base_url: str = ""
    api_key_env: str = "OPENAI_API_KEY"
    retries: Count = 5
    timeout: PositiveFloat = 600


class SamplingSettings(Section):
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_tokens: PositiveInt = 2048


class AgentSettings(Section):
    name: Annotated[str, AnyCase] = "bash"
    format: Annotated[Literal["auto", "tools", "fenced"], AnyCase] = "auto"
    system: str | None = None
    submit: Annotated[str, Field(pattern=r"^\S(.*\S)?$")] = "submit"
    max_turns: PositiveInt = 64
    max_tokens: PositiveInt | None = None
    max_format_errors: PositiveInt = 3
    max_output: Annotated[int, Field(ge=20)] = 10_000
    timeout: PositiveFloat | None = None
    command_timeout: PositiveFloat = 120


def _host_pulls() -> bool:
    return os.environ.get("SHELLCAMP_PULL", "").strip().lower() not in ("0", "false", "no", "off")


class SandboxSettings(Section):
    backend: Annotated[Literal["auto", "native", "docker"], AnyCase] = "auto"
    images: dict[str, str] = {}
    pull: bool = Field(default_factory=_host_pulls)
    builds: PositiveInt = 2
    cache_gb: PositiveFloat | None = None
    allow_env: tuple[str, ...] = ()
    processes: Annotated[int, Field(ge=16)] = 2048
    storage_mb: PositiveInt = 10240
    proxy_image: str = "python:3.13-slim"


class RolloutSettings(Section):
    concurrency: PositiveInt = 16
    retries: Count = 2
    environment: str = ""
    reward_key: str = ""


class CurriculumSettings(Section):
    train: PositiveInt = 40
    held_out: PositiveInt = 8
    split: Annotated[Literal["dev", "test"], AnyCase] = "test"
    families: tuple[str, ...] = ()
    unseen: tuple[str, ...] = ()


class TaskSettings(Section):
    train: str = ""
    held_out: str = ""
    generate: CurriculumSettings | None = None


class LearnerSettings(Section):
    lora_rank: Count = 16
    lora_alpha: PositiveFloat = 32
    micro_batch_tokens: PositiveInt = 1024
    max_grad_norm: PositiveFloat = 1.0


class SftSettings(Section):
    demonstrations: PositiveInt = 48
    epochs: PositiveInt = 2
    batch: PositiveInt = 8
    learning_rate: PositiveFloat = 5e-4


class RlSettings(Section):
    steps: PositiveInt = 30
    groups: PositiveInt = 6
    group_size: Annotated[int, Field(ge=2)] = 8
    max_groups: PositiveInt = 96
    learning_rate: PositiveFloat = 2e-4
    loss: Annotated[Literal["dppo", "grpo"], AnyCase] = "dppo"
    divergence: PositiveFloat = 0.1
    clip: PositiveFloat = 0.2
    reward: str = ""
    tampered: Annotated[Literal["zero", "keep"], AnyCase] = "zero"
    checkpoint_every: PositiveInt = 1


class EvalSettings(Section):
    attempts: PositiveInt = 1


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
    rl: RlSettings | None = None
    eval: EvalSettings = EvalSettings()

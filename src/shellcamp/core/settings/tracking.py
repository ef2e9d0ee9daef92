"""Where metrics go besides the run's folder."""

from typing import Annotated, Literal

from shellcamp.core.settings.section import AnyCase, Section


class TrackingSettings(Section):
    to: tuple[Annotated[Literal["trackio", "wandb", "tensorboard"], AnyCase], ...] = ()
    project: str = "shellcamp"

"""Where metrics go besides the run's folder."""

from typing import Annotated, Literal

from pydantic import Field

from shellcamp.recipe.section import AnyCase, Section


class TrackingSettings(Section):
    to: tuple[Annotated[Literal["trackio", "wandb", "tensorboard"], AnyCase], ...] = ()
    project: Annotated[str, Field(pattern=r"\S")] = "shellcamp"

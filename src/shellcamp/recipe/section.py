"""What all of a recipe's tables have in common."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=0)]
Weight = Annotated[float, Field(ge=0)]
# A choice may come in any letter case. The name of one's own code, with its colon, stays as it is.
AnyCase = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) and ":" not in v else v)
Schedule = Annotated[Literal["constant", "linear", "cosine"], AnyCase]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

"""What the checked settings of every layer are declared with."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel):
    """An immutable group of keyword settings that refuses unknown names and bad values."""

    model_config = ConfigDict(extra="forbid", frozen=True)

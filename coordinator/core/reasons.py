"""A reason that a part of the service gives to the status: a problem or a note, with its remedy."""

from typing import Literal

from pydantic import BaseModel, Field


class Reason(BaseModel):
    level: Literal["problem", "note"] = Field(description="Any problem rules out the verdict 'protected'.")
    text: str
    remedy: str = ""

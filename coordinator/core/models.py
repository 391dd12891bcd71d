"""A reason that a part of the service gives to the status: a problem or a note, with its remedy."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from coordinator.core.names import check_prefix


class Reason(BaseModel):
    level: Literal["problem", "note"] = Field(description="Any problem rules out the verdict 'protected'.")
    text: str
    remedy: str = ""


Outcome = Literal["ok", "partial", "failed"]

Prefix = Annotated[str, AfterValidator(lambda prefix: check_prefix(prefix))]

FAN_OUT: Any = Field(
    True, description="With scope node: also call the peers. They call each other with false."
)

CatalogState = Literal["published", "pending", "off"]

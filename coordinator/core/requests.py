"""Types and fields that the requests and replies of several features share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from coordinator.core.names import check_prefix

Outcome = Literal["ok", "partial", "failed"]

Prefix = Annotated[str, AfterValidator(lambda prefix: check_prefix(prefix))]

FAN_OUT: Any = Field(
    True, description="With scope node: also call the peers. They call each other with false."
)

CatalogState = Literal["published", "pending", "off"]

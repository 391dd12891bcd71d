"""Types and fields that the API models of several packages share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError
from coordinator.core.names import check_prefix

# The overall result of an operation on several things.
Outcome = Literal["ok", "partial", "failed"]

# The start of a snapshot's name, which the user chooses.
Prefix = Annotated[str, AfterValidator(lambda prefix: check_prefix(prefix))]

FAN_OUT: Any = Field(
    True,
    description="With scope node: also forward the request to the other nodes, which get false.",
)

# Whether the records of an operation are in Kubernetes yet.
CatalogState = Literal["published", "pending", "off"]


def check_hold_duration(text: str) -> str:
    """Return the text if it is a duration above 0. Raises `UsageError` otherwise."""
    if not parse_duration(text):
        raise UsageError("a hold must last longer than 0", "use a duration like 30d")
    return text


class Reason(BaseModel):
    """A problem or a note that the status reports, with what to do about it."""

    level: Literal["problem", "note"] = Field(description="Any problem rules out the verdict 'protected'.")
    text: str
    remedy: str = ""

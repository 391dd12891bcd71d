"""The query of a request for the status page."""

from collections.abc import Callable
from datetime import datetime

from pydantic import AwareDatetime, BaseModel, Field, ValidationError, field_validator

from coordinator.core.errors import UsageError


class PageQuery(BaseModel):
    """Which part of the status page is wanted."""

    before: AwareDatetime | None = Field(None, description="List the rounds that started before this time.")

    @field_validator("before", mode="wrap")
    @classmethod
    def _explain_form(cls, before: object, validate: Callable[[object], datetime | None]) -> datetime | None:
        try:
            time = validate(before)
        except ValidationError:
            raise UsageError(
                "before is not a time with a zone", "write one like 2026-01-31T14:05:00Z"
            ) from None
        if time and not 1970 <= time.year < 9999:
            raise UsageError("before is out of range", "give a time from 1970 to 9998")
        return time

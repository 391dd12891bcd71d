"""What `verify` reports about recovery kits. `kits` does the checks."""

from pydantic import BaseModel, Field

from coordinator.repository.note_types import Result


class KitResult(BaseModel):
    """The result of checking one stored kit."""

    location: str
    node: str
    result: Result = "good"
    opened: bool = Field(False, description="If false, only its checksum was checked.")
    missing: list[str] = Field(default_factory=list, description="What a recovery needs, and the kit lacks.")
    detail: str = ""

    @property
    def is_usable(self) -> bool:
        return self.result == "good" and not self.missing


class KitReport(BaseModel):
    """Whether a copy's store also holds a recovery kit with which that snapshot would rebuild its cluster."""

    fits: bool | None = Field(description="Whether such a kit is intact and complete. Null if not known.")
    summary: str
    kits: list[KitResult] = Field(default_factory=list, description="Those that were read.")

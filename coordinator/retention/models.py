"""The requests and replies of prune, delete, hold and release, which are also the API's JSON."""

from collections.abc import Iterable
from typing import Annotated, Literal, Protocol, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, computed_field, model_validator

from coordinator.config.repositories import StoreName
from coordinator.core.errors import UsageError
from coordinator.core.models import FAN_OUT, CatalogState, Outcome, Prefix, check_hold_duration
from coordinator.core.names import ON_DEMAND_PREFIX
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import SnapshotId

Action = Literal["kept", "removed", "would-remove", "held", "released", "failed"]


class PruneRequest(BaseModel):
    """Which snapshots to apply retention to."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: Prefix | None = Field(None, description="The prefix of the snapshots to prune. Default: on-demand.")
    scheduled: bool = Field(False, description="Prune this cluster's scheduled snapshots instead.")
    former: bool = Field(False, description="Remove the copies of former histories instead.")
    dry_run: bool = Field(False, description="Only say what would be removed.")
    fan_out: bool = FAN_OUT

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if self.scheduled and self.name is not None:
            raise UsageError("name and scheduled each choose what to prune", "give one")
        if self.former and (self.scheduled or self.name is not None):
            raise UsageError("former, name and scheduled each choose what to prune", "give one")
        return self

    @property
    def prefix(self) -> str | None:
        """The prefix to prune. None stands for the scheduled snapshots, whatever their prefix."""
        return None if self.scheduled else self.name or ON_DEMAND_PREFIX


class HoldRequest(BaseModel):
    """How long to protect a snapshot against removal."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    duration: Annotated[str, AfterValidator(check_hold_duration)] | None = Field(
        None, description="How long, like 30d. Default: until released."
    )
    fan_out: bool = FAN_OUT


class ReleaseOptions(BaseModel):
    """The query parameters for releasing a hold."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    fan_out: bool = FAN_OUT


class DeleteOptions(ReleaseOptions):
    """The query parameters for deleting a snapshot."""

    store: StoreName | None = Field(None, description="Only from this store. Default: from all.")


class Verdict(BaseModel):
    """What was done with one copy, and why."""

    name: str
    store: StoreName
    node: str = Field(description="For a local copy, the node whose disk holds it.")
    location: str
    action: Action
    reason: str


def verdict_on(copy: Copy, action: Action, reason: str) -> Verdict:
    """Build a report's entry for a copy."""
    node = copy.taken_from if copy.shared else copy.node
    return Verdict(
        name=copy.name, store=copy.store, node=node, location=copy.location, action=action, reason=reason
    )


class Report(BaseModel):
    """The result of a prune, delete, hold or release, copy by copy."""

    copies: list[Verdict] = Field(default_factory=list)
    kits: list[Verdict] = Field(default_factory=list, description="For prune: the same for recovery kits.")
    errors: list[str] = Field(default_factory=list, description="Stores and peers that could not be asked.")
    warnings: list[str] = Field(default_factory=list)
    catalog: CatalogState = "off"
    refused: bool = Field(
        False, description="A delete was stopped by a hold, an append-only store, or another cluster's copy."
    )
    snapshot: SnapshotId | None = Field(
        None, description="For delete, hold and release: which snapshot the local copy of that name is."
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Outcome:
        failures = sum(copy.action == "failed" for copy in self.copies)
        if not (failures or self.errors):
            return "ok"
        return "partial" if len(self.copies) > failures else "failed"

    @classmethod
    def joined(cls, reports: Iterable["Report"]) -> "Report":
        """Combine the reports of several stores or nodes. Each error and warning appears once."""
        whole = cls()
        for report in reports:
            whole.copies += report.copies
            whole.kits += report.kits
            whole.refused |= report.refused
            whole.snapshot = whole.snapshot or report.snapshot
            whole.errors += [error for error in report.errors if error not in whole.errors]
            whole.warnings += [warning for warning in report.warnings if warning not in whole.warnings]
            if report.catalog == "pending" or whole.catalog == "off":
                whole.catalog = report.catalog
        return whole


class RetentionOperations(Protocol):
    """Prune, delete, hold and release, as both `RetentionService` and the API client offer them."""

    async def prune(self, request: PruneRequest) -> Report: ...

    async def delete(self, name: str, store: StoreName | None = None, fan_out: bool = True) -> Report: ...

    async def hold(self, name: str, request: HoldRequest) -> Report: ...

    async def release(self, name: str, fan_out: bool = True) -> Report: ...

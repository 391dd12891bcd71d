"""The request for a round and its result. These models are the API's JSON."""

import secrets
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from coordinator.backup.members.comparison import ComparisonResult
from coordinator.config.repositories import StoreName
from coordinator.core.models import FAN_OUT, CatalogState, Outcome, Prefix, check_hold_duration
from coordinator.core.names import ON_DEMAND_PREFIX
from coordinator.repository.note_types import Depth, Result
from coordinator.repository.sidecars import Trigger

SCHEDULED_ROUND_PREFIX = "scheduled-"
MAX_NODES = 64
ROUND_ID_PATTERN = r"^[a-z0-9][-a-z0-9]{0,62}$"


def scheduled_round_id(tick: datetime, *, for_journal: bool = False) -> str:
    """Return the id of a tick's round. It is the same on every node, so their copies form one round."""
    own = f"-journal-{secrets.token_hex(2)}" if for_journal else ""  # One node starts a journal base.
    return f"{SCHEDULED_ROUND_PREFIX}{int(tick.timestamp())}{own}"


def new_round_id(now: datetime) -> str:
    """Return a unique id for an on-demand round."""
    return f"{int(now.timestamp())}-{secrets.token_hex(4)}"


class SaveRequest(BaseModel):
    """A request to save a snapshot of each member."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    name: Prefix = Field(ON_DEMAND_PREFIX, description="The prefix of the snapshots' names.")
    nodes: list[Annotated[str, Field(max_length=253)]] = Field(
        default_factory=list,
        max_length=MAX_NODES,
        description="The nodes to save. Default: every voting member.",
    )
    wait: bool = Field(True, description="Answer when the round has ended, rather than at once with 202.")
    round: str | None = Field(
        None, pattern=ROUND_ID_PATTERN, description="The round's id, as peers pass it on."
    )
    fan_out: bool = FAN_OUT
    verify: bool = Field(False, description="Drill a stored copy before the round ends. See `gate`.")
    hold: Annotated[str, AfterValidator(check_hold_duration)] | None = Field(
        None, description="Hold each copy for so long, like 7d. See `gate`."
    )

    @property
    def has_gate(self) -> bool:
        return self.verify or self.hold is not None


class CopyDrill(BaseModel):
    """The drill of a copy that its round's gate asked for."""

    result: Result
    depth: Depth = Field(description="The depth that was passed, or at which it failed.")
    detail: str = Field("", description="What is wrong, or why it went no deeper.")

    @property
    def proves(self) -> bool:
        """Whether the copy was opened and found good. A checksum alone says nothing of the database."""
        return self.result == "good" and self.depth != "checksum"


class Gate(BaseModel):
    """Whether a round's copies are proven and held, as far as its request asked for that."""

    status: Literal["running", "passed", "failed"] = "running"
    verify: bool = Field(description="As in the request.")
    hold: str | None = Field(description="As in the request.")
    errors: list[str] = Field(default_factory=list, description="Why it failed.")
    warnings: list[str] = Field(default_factory=list)


class CopyResult(BaseModel):
    """The result of saving one member to one store: a copy, or an error."""

    name: str
    node: str
    store: StoreName
    location: str
    size: int
    created: datetime
    error: str | None = None
    quorum: bool = Field(True, description="False if the member had no quorum, so the copy may be stale.")
    seconds: float = Field(0, description="From the start of the save until this copy was stored.")
    suspect: str | None = Field(None, description="Why its member may hold corrupt data, if it may.")
    required: bool = Field(True, description="False if a failure here leaves the round's status alone.")
    drill: CopyDrill | None = Field(None, description="Null unless the round's gate drilled this copy.")
    held_until: datetime | None = Field(None, description="Null unless the round's gate held this copy.")

    @property
    def good(self) -> bool:
        """Whether the copy was made, with quorum, and is not suspect."""
        return not self.error and self.quorum and not self.suspect


class Progress(BaseModel):
    """How far one member's save has come, in bytes."""

    node: str
    total: int = Field(0, description="The size of the member's database, once known.")
    received: int = 0
    stored: int = Field(0, description="Bytes on disk, after compression.")
    uploaded: int | None = Field(None, description="Null without S3.")


class RunningUpload(BaseModel):
    """An upload to an optional store that its round did not wait for."""

    node: str
    store: StoreName


class Round(BaseModel):
    """One snapshot of each member, taken concurrently, with a result for each member and store."""

    id: str
    status: Outcome | Literal["running"] = "running"
    catalog: CatalogState = "pending"
    trigger: Trigger = "on-demand"
    started: datetime
    snapshots: list[CopyResult] = Field(default_factory=list)
    progress: list[Progress] = Field(default_factory=list, description="While the round is running.")
    uploading: list[RunningUpload] = Field(
        default_factory=list, description="Uploads to optional stores that go on after the round has ended."
    )
    comparison: ComparisonResult | Literal["running"] = Field(
        "not-compared",
        description="Of the members' data. While it is running, a status of ok may still turn into partial.",
    )
    comparison_detail: str = Field("", description="Who agreed with whom, and who was left out and why.")
    gate: Gate | None = Field(None, description="Null unless the request had `verify` or `hold`.")

    @property
    def gate_failed(self) -> bool:
        return self.gate is not None and self.gate.status == "failed"

    @property
    def counted(self) -> list[CopyResult]:
        """The results that decide the round's status: all but the failures of optional stores."""
        return [copy for copy in self.snapshots if copy.required or not copy.error]

    @property
    def outcome(self) -> Outcome:
        """The status that the copies so far amount to. With a failed gate it is partial at best."""
        if all(copy.error for copy in self.snapshots):
            return "failed"
        return "ok" if all(copy.good for copy in self.counted) and not self.gate_failed else "partial"

    @property
    def protected_stores(self) -> set[StoreName]:
        """The stores that got at least one good copy."""
        return {copy.store for copy in self.snapshots if copy.good}

    @property
    def protects(self) -> bool:
        """Whether every required store got at least one good copy."""
        good = self.protected_stores
        return bool(good) and good >= {copy.store for copy in self.snapshots if copy.required}

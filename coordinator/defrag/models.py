"""The request for a defragmentation and its result. These models are the API's JSON."""

from datetime import datetime
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

SNAPSHOT_PREFIX = "pre-defrag"
SCHEDULED_PREFIX = "scheduled-"  # Of the id of a scheduled run, which goes on with its tick.


class DefragRequest(BaseModel):
    """A request to defragment etcd."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    dry_run: bool = Field(False, description="Only return the plan.")
    compact: bool = Field(False, description="First discard etcd's history, and defragment every member.")
    allow_journal_gap: bool = Field(False, description="Compact even what the journal has not stored.")
    threshold: int | None = Field(None, ge=0, le=99, description="Replaces defrag-threshold for this run.")
    nodes: list[Annotated[str, Field(max_length=253)]] | None = Field(
        None, max_length=64, description="Defragment no others than these, as after a confirmed plan."
    )
    id: str | None = Field(
        None, pattern=r"^[a-z0-9][-a-z0-9]{0,62}$", description="The same id gives the same run."
    )
    forward: bool = Field(True, description="With scope node: pass it on to the instance that leads runs.")


class MemberRequest(BaseModel):
    """A peer's request to defragment this node's member, as one step of its run."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    id: str = Field(max_length=16, description="The member's id, in hex.")
    compact_to: int = Field(0, ge=0, lt=1 << 63, description="First compact up to this revision, unless 0.")


class MemberResult(BaseModel):
    """What came of one member's defragmentation."""

    size: int = Field(description="Its database file's size in bytes afterwards.")
    seconds: float = Field(description="How long it did not answer.")


class MemberStep(BaseModel):
    """One member's part in a run."""

    node: str
    leader: bool
    size: int = Field(description="Its database file's size in bytes before the run.")
    in_use: int = Field(description="The bytes of that which hold keys or their history.")
    quota: int = Field(description="In bytes; 0 if there is none.")
    action: Literal["defragment", "skip", "defragmented", "failed", "not-reached"]
    reason: str = ""
    result: MemberResult | None = None


class Defrag(BaseModel):
    """A run of `defrag`, or its plan."""

    id: str
    trigger: Literal["scheduled", "on-demand"]
    started: datetime
    status: Literal["planned", "nothing-to-do", "running", "ok", "failed"] = "running"
    activity: str = Field("", description="What a running one is doing.")
    members: list[MemberStep] = Field(default_factory=list, description="In the planned order.")
    nospace: bool = Field(False, description="Whether the NOSPACE alarm was raised at the start.")
    alarm_cleared: bool = False
    compacted_to: int | None = Field(None, description="The revision up to which history was discarded.")
    round: str | None = Field(None, description="The id of the round that was saved first.")
    snapshots: list[str] = Field(default_factory=list, description="The names of its good copies.")
    warnings: list[str] = Field(default_factory=list)
    error: str = Field("", description="Why it failed, or was refused.")
    remedy: str = ""

    @property
    def pending(self) -> list[MemberStep]:
        return [member for member in self.members if member.action == "defragment"]

    @property
    def freed(self) -> int:
        """The bytes by which the members' files have shrunk, in all."""
        return sum(max(0, member.size - member.result.size) for member in self.members if member.result)


class DefragOperations(Protocol):
    """Starting and following a run, as both `DefragService` and the API client offer it."""

    async def start_defrag(self, request: DefragRequest) -> Defrag: ...

    async def get_defrag(self, run_id: str, wait: float) -> Defrag: ...

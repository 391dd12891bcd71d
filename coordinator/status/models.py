"""The answer to "am I protected?". These models are the API's JSON; `assessment` fills them."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.config.repositories import StoreName
from coordinator.core.models import Reason
from coordinator.journal.models import JournalReport
from coordinator.repository.drill_results import Drill, NotBooted
from coordinator.repository.note_types import Hold
from coordinator.repository.sidecars import Trigger

Protection = Literal["protected", "at-risk", "unprotected", "unknown"]
CopyState = Literal["good", "damaged", "suspect", "no-quorum", "future", "unchecked", "failed"]


class CopyStatus(BaseModel):
    name: str
    node: str = Field(description="The node whose member it was taken from.")
    store: StoreName
    state: CopyState = Field(
        description="suspect: its member disagreed with the others, or was under a CORRUPT alarm. "
        "future: dated ahead of the clock. unchecked: etcd has not said which cluster this is."
    )
    created: datetime
    size: int = 0
    error: str | None = None
    drill: Drill | None = None
    hold: Hold | None = None
    flaw: str = Field("", description="Why it is damaged or suspect.")


class RoundStatus(BaseModel):
    id: str
    trigger: Trigger
    prefix: str = Field(description="Empty if the round has no copy.")
    started: datetime
    copies: list[CopyStatus]


class StoreStatus(BaseModel):
    store: StoreName
    error: str | None = Field(description="Why it could not be listed.")
    copies: int = Field(description="Of this cluster, made by the coordinator.")
    size: int
    newest_good: datetime | None


class FailureStatus(BaseModel):
    round: str
    node: str
    store: StoreName
    time: datetime
    cause: str
    resolved: bool = Field(description="That store has since got a good copy from that node.")


class SizePoint(BaseModel):
    time: datetime
    store: StoreName
    size: int = Field(description="Of the round's largest copy in that store.")


class Status(BaseModel):
    verdict: Protection = Field(
        description="protected: every node has a good, current copy in every store. at-risk: there is such a "
        "copy, but also a problem. unprotected: there is none. unknown: none was seen, but one may exist."
    )
    reasons: list[Reason]
    time: datetime
    node: str = Field(description="The node of the instance that answers.")
    scope: Literal["cluster", "node"]
    serving: bool = Field(True, description="False if no service runs, and a command read the stores itself.")
    emptied_after: str | None = Field(
        None, description="While the cluster looks emptied: the last snapshot from before that."
    )
    nodes: list[str] = Field(description="The voting members.")
    newest_good: datetime | None = Field(description="The newest good copy, even if it is overdue.")
    last_good_drill: datetime | None
    not_booted: list[NotBooted] = Field(
        default_factory=list, description="Each instance's last drill, if it could not boot a copy."
    )
    schedule: str | None
    next_run: datetime | None
    next_drill: datetime | None
    running_rounds: int
    pending_uploads: int
    stores: list[StoreStatus]
    journal: JournalReport | None = Field(None, description="Null if it is off and the store has none.")
    rounds: list[RoundStatus] = Field(description="The newest first.")
    failures: list[FailureStatus] = Field(description="The newest first.")
    sizes: list[SizePoint] = Field(description="The oldest first.")

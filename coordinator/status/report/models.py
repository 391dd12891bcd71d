"""The report of a period. These models are the JSON of `coordinator report`."""

from datetime import datetime

from pydantic import BaseModel, Field

from coordinator.repository.ledger_entries import LedgerCopy


class Event(BaseModel):
    """A round, drill, restore, deletion or anything else that the ledger holds."""

    kind: str
    time: datetime
    result: str = ""
    detail: str = Field("", description="For a deletion, its reason. For a round, why its gate failed.")
    node: str = ""
    trigger: str = ""
    depth: str = ""
    copies: list[LedgerCopy] = []


class ReportedRound(Event):
    """A round, with the parts of all nodes. `result` is that of the day, and `good` what is known now."""

    id: str
    good: bool = Field(description="Whether it made a copy that is not known to be damaged or suspect.")
    overdue: datetime | None = Field(None, exclude=True)


class Gap(BaseModel):
    """A time in which no good backup was made."""

    start: datetime = Field(description="The last good backup, or else the first round that is known.")
    end: datetime
    seconds: int
    ongoing: bool = Field(description="Whether it lasts until now.")
    bad_rounds: int = Field(description="The rounds within it, none of which made a good backup.")


class ClusterReport(BaseModel):
    """What happened to one cluster's backups. Each list has its oldest item first."""

    name: str = Field("", description="The cluster-name of its newest copy that has one.")
    cluster_uid: str = ""
    etcd_cluster_ids: list[str] = []
    nodes: list[str] = []
    unknown_until: datetime | None = Field(
        None, description="The end of the time that the ledger says nothing of. Null if it covers the period."
    )
    longest_gap: Gap | None = Field(None, description="Null if no round is known.")
    longest_gap_by_store: dict[str, Gap] = {}
    gaps: list[Gap] = Field([], description="Each in which a round was missed or not good.")
    rounds: list[ReportedRound] = []
    drills: list[Event] = []
    restores: list[Event] = []
    deletions: list[Event] = []
    other: list[Event] = Field([], description="Holds, releases, defragmentations and unknown kinds.")


class Period(BaseModel):
    """What a report covers, and what it could not read."""

    version: int = 1
    since: datetime
    until: datetime
    stores: list[str] = Field(description="The stores that were read.")
    locations: dict[str, str] = Field({}, description="Where each of them is.")
    problems: list[str] = Field([], description="What could not be read. Gaps may be shorter than reported.")


class Report(ClusterReport, Period):
    """The report on the cluster that this node last backed up, or else on the one with the newest round."""

    other_clusters: list[ClusterReport] = Field([], description="Those that write to the same folder.")

"""The status document, as `/v1/status` and `coordinator status -o json` give it. `assessment` fills it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.config.repositories import StoreName
from coordinator.core.models import Reason
from coordinator.core.names import DatastoreKind
from coordinator.journal.models import JournalReport
from coordinator.repository.note_types import Drill, Hold, NotBooted
from coordinator.repository.sidecars import Trigger

Protection = Literal["protected", "at-risk", "unprotected", "unknown"]
CopyState = Literal["good", "damaged", "suspect", "no-quorum", "future", "unchecked", "failed"]
StoreState = Literal["ok", "unreachable", "new", "empty", "damaged", "stale", "behind", "hiding", "unchecked"]
Encryption = Literal["off", "unproven", "partly-proven", "proven", "unknown"]
RebuildAnswer = Literal["yes", "unproven", "unknown", "no"]


class CopyStatus(BaseModel):
    """One stored copy of a snapshot, or a save that failed to make one."""

    name: str
    node: str = Field(description="The node whose etcd member the snapshot was taken from.")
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
    flaw: str = Field("", description="Why the copy is damaged or suspect.")
    location: str = ""
    restore_command: str = Field("", description="For a shell. Empty if it is damaged, suspect or failed.")


class RoundStatus(BaseModel):
    """One round, with the copies that are still stored and the saves that failed."""

    id: str
    trigger: Trigger
    prefix: str = Field(description="Empty if the round has no copy.")
    started: datetime
    copies: list[CopyStatus]


class BucketProtection(BaseModel):
    """What a remote store does to keep copies from whoever holds its key."""

    versioned: bool | None = Field(description="Whether it keeps older versions. Null if that is not known.")
    locked: bool | None = Field(description="Whether new copies are locked. Null if that is not known.")
    summary: str = Field(description="The same in words, with what a stolen key could destroy.")


class KitStatus(BaseModel):
    """One stored recovery kit, as far as it is known without its key. Empty values were not known."""

    name: str
    node: str
    time: datetime
    cluster_uid: str = ""
    token_hash: str = ""
    recipients: list[str] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list, description="What a recovery needs, and the kit lacks.")
    kms_providers: list[str] = Field(default_factory=list, description="Their keys can be in no kit.")
    damage: str = Field("", description="What is wrong with its stored bytes, if anything was found.")


class Rebuild(BaseModel):
    """Whether a remote store and the age key alone would bring the cluster back on empty hosts."""

    answer: RebuildAnswer = Field(
        description="unproven: nothing is missing, but a private key has never been shown to exist. unknown: "
        "the store or etcd did not answer, or the stored kits may be out of date."
    )
    missing: list[str] = Field(
        description="What is missing, in sentences. With yes, what only some members or older snapshots lack."
    )
    kits: list[KitStatus] = Field(default_factory=list, description="The newest kit of each present host.")


class StoreStatus(BaseModel):
    """A summary of this cluster's copies in one store, and whether a restore from it would work."""

    store: StoreName
    error: str | None = Field(description="Why the store could not be listed.")
    copies: int = Field(description="The number of this cluster's copies that the coordinator made.")
    size: int
    newest_good: datetime | None
    state: StoreState | None = Field(
        None,
        description="new: no save has gone to it yet. empty: it has no copy of this cluster. damaged: a "
        "node's newest copy is flawed. stale: a node's copy is missing or overdue. behind: a save failed, an "
        "upload waits or its journal has a problem. unchecked: etcd has not said which cluster this is. "
        "hiding: somebody else has overwritten or deleted copies, which are now only old versions.",
    )
    required: bool = Field(True, description="If false, its problems are only notes.")
    location: str = ""
    append_only: bool = False
    damaged: int = Field(0, description="How many of the copies are damaged.")
    pending_uploads: int = 0
    last_drill: Drill | None = Field(None, description="The latest drill of any of the copies.")
    journal: JournalReport | None = Field(None, description="Null if it does not get the journal.")
    encryption: Encryption | None = Field(
        None, description="proven: each recipient's private key has opened a copy in this store."
    )
    protection: BucketProtection | None = Field(None, description="Null for the local store.")
    older_versions: str = Field(
        "", description="If it is empty or damaged, and holds older versions: how to read those."
    )
    rebuild: Rebuild | None = Field(None, description="Null for the local store.")
    restorable_rounds: int = Field(0, description="The number of rounds with a good or unchecked copy here.")
    restore_points: list[datetime] = Field(
        default_factory=list,
        description="Their times, oldest first. Of many, those that lie close to another are left out.",
    )


class FailureStatus(BaseModel):
    """A save that left no copy of one node's snapshot in one store."""

    round: str
    node: str
    store: StoreName
    time: datetime
    cause: str
    resolved: bool = Field(description="Whether the store has since got a good copy from the node.")


class SizePoint(BaseModel):
    """The size of one round's snapshots in one store, for plotting growth."""

    time: datetime
    store: StoreName
    size: int = Field(description="The size in bytes of the round's largest copy in the store.")


class MemberQuota(BaseModel):
    """How much of etcd's quota one member's database takes."""

    node: str
    size: int = Field(description="The size in bytes of its database file.")
    quota: int = Field(description="In bytes; 0 if there is none.")
    assumed: bool = Field(description="etcd did not report the quota; it is etcd-arg's or the default.")
    alarm: bool = Field(description="Whether it has raised NOSPACE, so that etcd refuses writes.")


class Status(BaseModel):
    """Whether a restore would work, what stands in its way, and the facts behind that verdict."""

    verdict: Protection = Field(
        description="protected: every node has a good, current copy in every required store. at-risk: "
        "there is such a copy, but also a problem. unprotected: there is none. unknown: none was seen, but "
        "one may exist."
    )
    reasons: list[Reason]
    time: datetime
    node: str = Field(description="The node of the instance that answers.")
    scope: Literal["cluster", "node"]
    datastore: DatastoreKind = Field("etcd", description="Where the cluster keeps its data now.")
    serving: bool = Field(True, description="False if no service runs, and a command read the stores itself.")
    emptied_after: str | None = Field(
        None, description="While the cluster looks emptied: the last snapshot from before that."
    )
    nodes: list[str] = Field(description="The nodes of etcd's voting members, or that of SQLite.")
    newest_good: datetime | None = Field(description="When the newest good copy was taken, even if overdue.")
    last_good_drill: datetime | None = Field(
        description="When a copy last passed its full check: boot for etcd, and pages for SQLite."
    )
    not_booted: list[NotBooted] = Field(
        default_factory=list, description="Each instance's last drill, if it could not boot a copy."
    )
    schedule: str | None
    next_run: datetime | None
    next_drill: datetime | None
    running_rounds: int
    pending_uploads: int
    stores: list[StoreStatus]
    rebuild: Rebuild | None = Field(None, description="That of the remote store with the best answer.")
    journal: JournalReport | None = Field(None, description="Null if the journal is off and none is stored.")
    rounds: list[RoundStatus] = Field(description="The latest rounds, newest first.")
    failures: list[FailureStatus] = Field(description="The latest failed saves, newest first.")
    sizes: list[SizePoint] = Field(description="The sizes of the latest rounds, oldest first.")
    cluster_name: str = Field("", description="cluster-name, or else the S3 folder, the bucket or the node.")
    running: list[str] = Field(default_factory=list, description="The ids of the rounds that are running.")
    older_rounds: int = Field(0, description="How many rounds are older than those in `rounds`.")
    quotas: list[MemberQuota] = Field(default_factory=list, description="Of the etcd members that answered.")

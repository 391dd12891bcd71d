"""The document that `coordinator status --fleet -o json` prints."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.core.models import Reason
from coordinator.core.names import DatastoreKind
from coordinator.repository.note_types import Drill
from coordinator.status.models import Protection, RebuildAnswer

_BEST_FIRST: tuple[Protection, ...] = ("protected", "at-risk", "unknown", "unprotected")


class ClusterStatus(BaseModel):
    """What the bucket shows of one cluster. Empty and null values are not known."""

    folder: str = Field(description="Its etcd-s3-folder. Empty for the bucket's root.")
    verdict: Protection
    overdue: bool = Field(False, description="Whether some node's newest good copy is older than `due`.")
    name: str = Field("", description="Its cluster-name, if that is set.")
    cluster_uid: str = ""
    datastore: DatastoreKind | None = None
    nodes: list[str] = Field(default_factory=list)
    newest_good: datetime | None = None
    newest_good_name: str = ""
    schedule: str | None = None
    due: datetime | None = Field(None, description="A copy from before this time is overdue.")
    due_by: Literal["schedule", "max-age", "gaps", "default"] | None = None
    last_drill: Drill | None = None
    journal: Literal["on", "off"] | None = None
    journal_lag_seconds: float | None = Field(None, description="Null if no point can be restored.")
    kit: RebuildAnswer | Literal["off"] | None = Field(
        None, description="Whether the bucket and the age key alone would rebuild the cluster."
    )
    kit_time: datetime | None = None
    kubernetes_version: str = ""
    distribution_version: str = ""
    etcd_version: str = ""
    error: str | None = Field(None, description="Why the folder could not be read.")
    reasons: list[Reason] = Field(default_factory=list, description="The problems first.")


class Fleet(BaseModel):
    """All clusters that save below one place in a bucket."""

    verdict: Protection = Field(description="The worst of the clusters'. See `overall`.")
    location: str
    time: datetime
    clusters: list[ClusterStatus] = Field(description="By folder. Clusters that share one each have a row.")
    unsearched: list[str] = Field(description="The folders in which the search stopped at one of its limits.")


def overall(clusters: list[ClusterStatus], *, is_complete: bool) -> Protection:
    """Return the worst verdict. It is "unknown" with no cluster, and "at-risk" if some may be unseen."""
    if not clusters:
        return "unknown"
    worst = max((cluster.verdict for cluster in clusters), key=_BEST_FIRST.index)
    return "at-risk" if worst == "protected" and not is_complete else worst

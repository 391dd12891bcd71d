"""Decides which of a store's recovery kits stay, and why. No I/O."""

from collections.abc import Sequence
from datetime import datetime

from coordinator.repository.kit_needs import ListedKit, Need, needed_kits
from coordinator.repository.ownership import Cluster

UNNEEDED = "no snapshot or journal window needs it"


def kits_to_keep(
    kits: Sequence[ListedKit], needs: Sequence[Need], cluster: Cluster, now: datetime
) -> dict[str, str]:
    """Return the kits that stay, as reasons by label. The others may be removed.

    `needs` are those of every copy and journal that is left anywhere, not only in the kits' own store.
    """
    reasons = needed_kits(kits, [Need.of_present(cluster, now), *needs], cluster.uid)
    # A clone of this cluster has its UID. It may have local snapshots that nothing here shows.
    other_etcds = {need.etcd_cluster_id for need in needs} - {cluster.etcd_id, ""}
    for kit in kits:
        note = kit.note
        if not note.sha256:
            reasons[kit.label] = "its note is lost, so its cluster is not known"
        elif note.cluster_uid not in (cluster.uid, ""):
            reasons[kit.label] = "from another cluster: the kube-system UID differs"
        elif not note.cluster_uid and note.etcd_cluster_id != cluster.etcd_id:
            reasons[kit.label] = "it may be from another cluster"
        elif note.etcd_cluster_id in other_etcds:
            reasons.setdefault(kit.label, "it is from another etcd cluster, of which copies are left")
    return reasons

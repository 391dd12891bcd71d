"""Decides whether two copies hold the same snapshot. Their names cannot tell.

Two clusters with one node name and one schedule make the same names and the same round ids. The copies of one
snapshot may have different names: the one in S3 may be encrypted, or may have taken the next free second.
"""

from coordinator.repository.copies import Copy
from coordinator.repository.sidecars import Origin


def same_snapshot(a: Copy, b: Copy) -> bool:
    """Whether one copy may stand in for the other, or be deleted with it. When in doubt, it may not."""
    if of_different_clusters(a, b):
        return False
    if a.origin and b.origin:
        return _same_origin(a.origin, b.origin)
    if a.origin or b.origin:
        # One has lost its sidecar, or is not ours. Only the label of an S3 object can still say whose it is.
        return bool(a.stated_uid and b.stated_uid) and _alike(a, b)
    return _alike(a, b)  # k3s records no origin.


def of_different_clusters(a: Copy, b: Copy) -> bool:
    """Whether two copies state different UIDs or different etcd cluster ids."""
    uids = {a.stated_uid, b.stated_uid} - {""}
    etcd_ids = {copy.origin.etcd_cluster_id for copy in (a, b) if copy.origin} - {""}
    return len(uids) > 1 or len(etcd_ids) > 1


def _same_origin(a: Origin, b: Origin) -> bool:
    def facts(origin: Origin) -> tuple[object, ...]:
        return (
            origin.prefix,
            origin.node,
            origin.round,
            origin.etcd_cluster_id,
            origin.cluster_uid,
            origin.revision_at_least,
            origin.database_size,
            origin.token_hash,
        )

    # A late upload by an older release leaves out the time of the read.
    return facts(a) == facts(b) and (a.read_began == b.read_began or not (a.read_began and b.read_began))


def _alike(a: Copy, b: Copy) -> bool:
    tokens = {a.token_hash, b.token_hash} - {""}
    return a.name == b.name and a.size == b.size and len(tokens) <= 1

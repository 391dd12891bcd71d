"""When two copies count as the same snapshot."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.sidecars import Origin, Stamp

NAME = "s-n1-1700000000"
ORIGIN = Origin("s", "n1", "scheduled-1", "scheduled", "uid-a", "e1", revision_at_least=7, read_began=5)


def copy(store, name=NAME, sha256="aa", size=100, uid="", origin=ORIGIN, **changes):
    metadata = Stamp(replace(origin, **changes), {}).metadata(sha256) if origin else {}
    return Copy(store, name, f"{store}/{name}", size, datetime.now(UTC), "n1", metadata, cluster_uid=uid)


@pytest.mark.parametrize(
    ("other", "same"),
    [
        (copy("s3"), True),
        (copy("s3", size=40), True),  # Cut short, but of the same snapshot.
        (copy("s3", "s-n1-1700000001"), True),
        (copy("s3", NAME + ".age", "bb", 130), True),
        (copy("s3", read_began=0), True),
        (copy("s3", origin=None, uid="uid-a"), True),
        (copy("s3", sha256="bb"), True),  # A sidecar whose hash has rotted still says what was saved.
        (copy("s3", NAME + ".age", etcd_cluster_id="e2"), False),
        (copy("s3", NAME + ".age", cluster_uid="uid-b"), False),
        (copy("s3", NAME + ".age", read_began=6), False),
        (copy("s3", NAME + ".age", revision_at_least=8), False),
        (copy("s3", round="scheduled-2"), False),
        (copy("s3", node="n2"), False),
        (copy("s3", origin=None), False),
        (copy("s3", origin=None, uid="uid-b"), False),
    ],
)
def test_the_sidecars_decide(other, same):
    assert same_snapshot(copy("local"), other) == same_snapshot(other, copy("local")) == same


def test_copies_of_k3s_are_told_by_name_and_size():
    local = copy("local", origin=None)
    assert same_snapshot(local, copy("s3", origin=None, uid="uid-a"))
    assert not same_snapshot(local, copy("s3", origin=None, size=101))
    assert not same_snapshot(local, copy("s3", "s-n1-1700000001", origin=None))

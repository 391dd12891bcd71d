"""Which members are defragmented in which order, and what the plan warns of."""

import pytest

from coordinator.core.errors import CoordinatorError
from coordinator.datastores.etcd.members import Alarm, MemberSpace
from coordinator.defrag import plan
from coordinator.defrag.models import DefragRequest

MIB = 1 << 20
NOSPACE = [Alarm(kind="NOSPACE", member="1")]


def space(size=100, in_use=50, **fields):
    usual = {"id": "1", "quorum": True, "quota": 1000 * MIB, "streams": 0}
    return MemberSpace(size=int(size * MIB), in_use=int(in_use * MIB), **usual | fields)


@pytest.mark.parametrize(
    ("member", "threshold", "asked", "action"),
    [
        (space(100, 75), 25, {}, "defragment"),
        (space(100, 76), 25, {}, "skip"),
        (space(1, 0.1), 25, {}, "skip"),
        (space(1, 1), 0, {}, "defragment"),
        (space(100, 100), 25, {"compact": True}, "defragment"),
        (space(100, 1), 25, {"nodes": []}, "skip"),
        (space(1000, 900, alarms=NOSPACE), 25, {}, "defragment"),
        (space(500, 450, alarms=NOSPACE), 25, {}, "skip"),
    ],
)
def test_a_member_is_chosen_where_enough_would_be_freed(member, threshold, asked, action):
    [step] = plan.steps({"n1": member}, DefragRequest(**asked), threshold)
    assert step.action == action


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"quorum": False}, "n2 is not healthy: it has no quorum"),
        ({"defragmenting": True}, "n2 is being defragmented already"),
        ({"claimed": True}, "n2 is being defragmented already"),
        ({"alarms": [Alarm(kind="CORRUPT", member="0")]}, "CORRUPT"),
    ],
)
def test_any_other_member_that_is_unwell_or_busy_stands_in_the_way(fields, text):
    with pytest.raises(CoordinatorError, match=text):
        plan.require_healthy({"n1": space(claimed=True), "n2": space(**fields)}, claimed="n1")


def test_the_plan_warns_where_the_cluster_pauses_or_streams_cannot_be_seen():
    def warned(*members):
        return " ".join(plan.warnings({f"n{n}": m for n, m in enumerate(members, 1)}, DefragRequest(), 0))

    assert "single member, which stops answering" in warned(space())
    assert "needs both for quorum" in warned(space(), space())
    assert warned(space(), space(), space()) == ""
    assert "metrics cannot be read on n3" in warned(space(), space(), space(streams=None))

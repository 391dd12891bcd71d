"""Who is suspect, given the members' hashes and etcd's alarms."""

import pytest

from coordinator.backup.members.comparison import Dissent, compare, dissents, suspects
from coordinator.datastores.etcd.members import Alarm, MemberHash, MemberState, Survey
from coordinator.datastores.etcd.queries import DEFAULT_QUOTA, configured_quota


def judge(members, *, earlier="", alarm=None, old=""):
    """The result and the suspects. Members are a, b, ...; each is a hash, (hash, compaction) or a word."""
    nodes = dict(zip("abcde", members, strict=False))
    alarms = [Alarm(kind="CORRUPT", member=alarm)] if alarm else []
    states = {
        node: MemberState(id=node, version="3.4.16" if node in old else "3.5.1", quorum=True, alarms=alarms)
        for node in nodes
    }
    survey = Survey({node: node for node in nodes}, states, learner_ids=frozenset("f"))
    hashes = {}
    for node, given in nodes.items():
        if given in ("compacted", "behind"):
            hashes[node] = MemberHash(id=node, result=given)
        elif given != "down":
            value, compacted = given if isinstance(given, tuple) else (given, 0)
            hashes[node] = MemberHash(id=node, revision=9, hash=value, compact_revision=compacted)
    comparison = compare(hashes, survey, {})
    dissenting = dissents(survey, comparison, dict.fromkeys(earlier, Dissent(reason="before", remedy="")))
    return comparison.result, "".join(suspects(survey, comparison, dissenting))


@pytest.mark.parametrize(
    ("members", "options", "expected"),
    [
        ([1, 1, 1], {}, ("agreed", "")),
        ([2, 1, 1], {}, ("disagreed", "a")),
        ([1, 1, "behind"], {}, ("disagreed", "c")),
        ([1, "behind", "behind"], {}, ("disagreed", "a")),
        ([1, 2], {}, ("disagreed", "ab")),
        ([1, 2, 3], {}, ("disagreed", "abc")),
        ([1, 1, 2, 2], {}, ("disagreed", "abcd")),
        ([1, 2, "down"], {}, ("disagreed", "ab")),
        # Hashes that start from other compactions, or come from other versions, accuse nobody.
        ([1, 1, (2, 5)], {}, ("agreed", "")),
        ([1, (2, 5), "compacted"], {}, ("not-compared", "")),
        ([1, 1, 2], {"old": "c"}, ("agreed", "")),
        ([1, 2], {"old": "a"}, ("not-compared", "")),
        ([1, 1], {"old": "a"}, ("agreed", "")),
        # Only a comparison clears a member, or being the last one.
        ([1, 1, (2, 5)], {"earlier": "c"}, ("agreed", "c")),
        ([1, "down", 1], {"earlier": "c"}, ("agreed", "")),
        (["down", "down", "down", 2, 2], {"earlier": "de"}, ("agreed", "de")),
        ([2, 1, "down"], {"earlier": "a"}, ("disagreed", "a")),
        ([2, 1], {"earlier": "ab"}, ("disagreed", "ab")),
        ([1, 1], {"earlier": "ab"}, ("agreed", "")),
        ([1], {"earlier": "a"}, ("not-compared", "")),
        # An alarm may name nobody, a learner, or a healthy member.
        ([1, 1, 1], {"alarm": "0"}, ("agreed", "abc")),
        ([2, 1, 1], {"alarm": "0"}, ("disagreed", "a")),
        ([1, 1, 1], {"alarm": "f"}, ("agreed", "")),
        ([2, 1, 1], {"alarm": "b"}, ("disagreed", "ab")),
        (["compacted", 1, 1], {"alarm": "b"}, ("agreed", "ab")),
    ],
)
def test_who_is_suspect(members, options, expected):
    assert judge(members, **options) == expected


@pytest.mark.parametrize(
    ("arguments", "quota"),
    [
        ([], DEFAULT_QUOTA),
        (["quota-backend-bytes=0"], DEFAULT_QUOTA),
        (["quota-backend-bytes=many"], DEFAULT_QUOTA),
        (["quota-backend-bytes=-1"], 0),
        (["quota-backend-bytes=5", "name=x", "--quota-backend-bytes='8'"], 8),
    ],
)
def test_the_quota_falls_back_on_etcd_arg_and_then_on_the_default(arguments, quota):
    assert configured_quota(arguments) == quota

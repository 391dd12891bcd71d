"""Whether a store alone would rebuild the cluster, from made-up evidence."""

import pytest

from coordinator.api import page
from coordinator.repository.ownership import Cluster
from coordinator.status.evidence import KitListing, OwnKit, StoreFacts
from coordinator.status.models import KitStatus
from tests.status.test_status import HOUR, LOCAL, NODES, TICK, copies, status

KEY = "age1key"
NONE = "no recovery kit of this cluster's hosts in S3"
SAVED = copies(token_hash="t1")
ROTATED = SAVED + copies(TICK + HOUR, token_hash="t2")


def kit(node="n1", **changes):
    values = {"time": TICK, "cluster_uid": "uid", "token_hash": "t1", "recipients": [KEY]} | changes
    return KitStatus(name=node, node=node, **values)


def holding(*kits, proven=(KEY,), error="", **facts):
    return {"facts": {"s3": StoreFacts(kits=KitListing(kits, frozenset(proven), error), **facts)}}


def with_kit_on(**changes):
    return status(**{"copies": SAVED, "kit": OwnKit(is_on=True)} | holding(kit(), kit("n2")) | changes)


FLAWED = kit("n2", missing=["/etc/enc"])
STARTING = {"kit": OwnKit(is_on=True, is_starting=True)}
CASES = {
    "all well": ({}, "yes", "protected", ""),
    "no kit": (holding(), "no", "at-risk", NONE),
    "no kit, and not required": (holding(required=False), "no", "protected", NONE),
    "just started": (holding() | STARTING, "unknown", "protected", "has just started"),
    "restarted, and the host may have changed": (STARTING, "unknown", "protected", "has just started"),
    "another cluster's": (holding(kit(cluster_uid="other")), "no", "at-risk", NONE),
    "of no known cluster": (holding(kit(cluster_uid="", token_hash="")), "no", "at-risk", NONE),
    "known by its token": (holding(kit(cluster_uid=""), kit("n2")), "yes", "protected", ""),
    "only a former member's": (holding(kit("n9")), "no", "at-risk", NONE),
    "a former member's flaw": (holding(kit("n9", missing=["a"]), kit(), kit("n2")), "yes", "protected", ""),
    "a member has none": (holding(kit()), "yes", "protected", "no usable recovery kit in S3: n2"),
    "incomplete": (holding(kit(), kit(missing=["/etc/enc"])), "no", "at-risk", "of n1 in S3 lacks /etc/enc"),
    "left behind by a pod that moved": (holding(kit(), FLAWED), "yes", "protected", "kit in S3: n2"),
    "left behind, for a lost key": (
        holding(kit(), kit("n2", recipients=["age1lost"])),
        "yes",
        "protected",
        "kit in S3: n2",
    ),
    "a peer's flaw": (holding(kit(), FLAWED) | {"scope": "node"}, "no", "at-risk", "of n2 in S3 lacks"),
    "the last kit's flaw, seen from elsewhere": (
        holding(kit(time=TICK - HOUR), FLAWED) | {"node": "laptop"},
        "no",
        "at-risk",
        "of n2 in S3 lacks",
    ),
    "a KMS": (holding(kit(kms_providers=["vault"]), kit("n2")), "no", "protected", "KMS provider vault"),
    "completed since": (holding(kit(missing=["/etc/enc"]), kit(), kit("n2")), "yes", "protected", ""),
    "damaged": (holding(kit(), kit(damage="cut short")), "no", "at-risk", "is damaged: cut short"),
    "new token": ({"copies": ROTATED}, "no", "at-risk", "token of the newest snapshot, p-n2-1013"),
    "new token, round runs": ({"copies": ROTATED, "running_rounds": 1}, "no", "protected", "newest snapshot"),
    "old token lost": (
        {"copies": ROTATED} | holding(kit(damage="cut short"), kit(token_hash="t2")),
        "yes",
        "protected",
        "these older snapshots: p-n2-1012, p-n1-1012.",
    ),
    "the token is for a lost key": (
        holding(kit(recipients=["age1lost"]), kit(token_hash="t2")),
        "unproven",
        "at-risk",
        "private key of age1lost",
    ),
    "not stored": ({"kit": OwnKit(True, failures={"s3": "denied"})}, "no", "at-risk", "in S3: denied"),
    "a later one on disk": (
        {"facts": holding(kit())["facts"] | {"local": StoreFacts(kits=KitListing([kit(time=TICK + HOUR)]))}},
        "no",
        "protected",
        "of n1 has changed, and the new one is not in S3",
    ),
    "unproven": (holding(kit(), proven=["age1other"]), "unproven", "at-risk", f"private key of {KEY}"),
    "partly proven": (holding(kit(recipients=[KEY, "age1spare"])), "yes", "protected", "yet: age1spare"),
    "snapshots' key unproven": (
        holding(kit(), encryption="unproven"),
        "unproven",
        "protected",
        "No snapshot",
    ),
    "no snapshot": ({"copies": LOCAL}, "no", "at-risk", "no good snapshot"),
    "store down": ({"unlisted": {"s3": "refused"}}, "unknown", "at-risk", "copies in S3 cannot be listed"),
    "kits unlisted": (holding(error="refused"), "unknown", "at-risk", "kits in S3 cannot be listed: refused"),
    "etcd never seen": ({"cluster": Cluster()}, "unknown", "unknown", "etcd does not answer"),
    "emptied": ({"cluster": Cluster("id", "new", frozenset(NODES))}, "unknown", "unprotected", "emptied"),
    "no remote": ({"stores": ["local"], "copies": LOCAL}, "no", "protected", "no remote store"),
    "off": (holding() | {"kit": OwnKit()}, "no", "protected", "kit is off"),
    "off, kits unlisted": (holding(error="refused") | {"kit": OwnKit()}, "unknown", "protected", "refused"),
    "turned off": ({"kit": OwnKit()}, "unknown", "protected", "may be out of date"),
}


@pytest.mark.parametrize(("changes", "answer", "verdict", "missing"), CASES.values(), ids=CASES)
def test_the_answer_comes_with_what_is_missing(changes, answer, verdict, missing):
    result = with_kit_on(**changes)
    assert (result.rebuild.answer, result.verdict) == (answer, verdict)
    assert missing in " ".join(result.rebuild.missing) and bool(missing) == bool(result.rebuild.missing)


def test_one_store_is_enough_and_a_key_that_was_proven_in_another_counts():
    kits = {"s3": KitListing([kit(missing=["<img>"])], frozenset([KEY])), "far": KitListing([kit()])}
    result = with_kit_on(
        stores=["local", *kits],
        copies=copies(stores=["local", *kits]),
        facts={name: StoreFacts(kits=listing) for name, listing in kits.items()},
    )
    assert [store.rebuild and store.rebuild.answer for store in result.stores] == [None, "no", "yes"]
    assert (result.rebuild.answer, result.verdict) == ("yes", "at-risk")
    html = page.render(result).decode()
    assert ">no</b>" in html and ">yes</b>" in html and "lacks &lt;img&gt;" in html


def test_with_the_kit_off_there_is_one_note_with_the_remedy():
    [note] = (reason for reason in status().reasons if "kit" in reason.text)
    assert note.level == "note" and "recovery-kit-to" in note.remedy

"""Judges whether one remote store and the age key would bring the cluster back on empty hosts.

The status, `check` and the metrics all ask `judge`. It reads only the kits' notes, so it needs no private
key. Each rule yields the gaps that it finds, and the worst of them gives the answer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from coordinator.backup.members.problems import sentence
from coordinator.config.repositories import StoreName, where
from coordinator.core.models import Reason
from coordinator.drills.choice import kit_is_of_cluster
from coordinator.repository.note_types import public_key
from coordinator.status.evidence import Evidence, OwnCopy
from coordinator.status.models import KitStatus, Rebuild, RebuildAnswer

KIT_IS_OFF = (
    "The recovery kit is off in this machine's settings, and the cluster's token, CAs and encryption keys "
    "are in no snapshot."
)
TURN_KIT_ON = "Set recovery-kit-to to an age public key, so that the bucket alone would rebuild the cluster."
ADD_MISSING = (
    "If that host lacks it, start its server or put the file back. If it is there, let the coordinator "
    "read it: in the chart, add its path to host.kitMounts."
)
NO_REMOTE = "There is no remote store, so the snapshots and the recovery kits would be lost with the hosts."

_BEST_FIRST: tuple[RebuildAnswer, ...] = ("yes", "unproven", "unknown", "no")
_NAMES_SHOWN = 3
_STORE_AGAIN = "Run 'coordinator save' on {}, which stores the kit, and then 'coordinator check' there."


class Gap(NamedTuple):
    """One thing that a store lacks for a rebuild.

    `allows` is the best answer that it leaves. `level` is None if another rule of the status reports it.
    """

    allows: RebuildAnswer
    level: Literal["problem", "note"] | None
    text: str
    remedy: str = ""


@dataclass(frozen=True)
class Judgement:
    """A store's gaps, and the newest kit in it of each present host."""

    gaps: Sequence[Gap]
    kits: Sequence[KitStatus] = ()

    @property
    def answer(self) -> RebuildAnswer:
        return max((gap.allows for gap in self.gaps), key=_BEST_FIRST.index, default="yes")

    @property
    def reasons(self) -> list[Reason]:
        return [Reason(level=gap.level, text=gap.text, remedy=gap.remedy) for gap in self.gaps if gap.level]

    @property
    def document(self) -> Rebuild:
        return Rebuild(answer=self.answer, missing=[gap.text for gap in self.gaps], kits=list(self.kits))


def judge(evidence: Evidence, store: StoreName) -> Judgement:
    """Judge one remote store. While the kit is off, its gaps give no reasons, so the verdict stays."""
    found = _judge(evidence, store)
    if evidence.kit.is_on:
        return found
    # Kits that nothing keeps up to date may lack a key that was rotated since.
    off = Gap("unknown", None, KIT_IS_OFF + " The stored kits may be out of date." * bool(found.kits))
    return Judgement([off, *(gap._replace(level=None) for gap in found.gaps)], found.kits)


def short_key(recipient: str) -> str:
    """Return a public key as messages show it. A long one, as of RSA, loses its middle."""
    return recipient if len(recipient) <= 80 else f"{recipient[:12]}…{recipient[-24:]}"


def best_of(stores: Sequence[Rebuild]) -> Rebuild:
    """Return the answer for the cluster, given those of its remote stores. Any one store is enough."""
    nothing = Rebuild(answer="no", missing=[NO_REMOTE])
    return min(stores, key=lambda one: (_BEST_FIRST.index(one.answer), len(one.missing)), default=nothing)


def _judge(evidence: Evidence, store: StoreName) -> Judgement:
    place = where(store)
    if store in evidence.unlisted:
        return Judgement([Gap("unknown", None, f"The copies {place} cannot be listed.")])
    if error := evidence.about(store).kits.error:
        text = f"The recovery kits {place} cannot be listed: {error}."
        return Judgement([Gap("unknown", "problem", text, "Run 'coordinator check'.")])
    if not evidence.cluster.etcd_id:
        text = sentence(
            f"{evidence.traits.silent}, so no recovery kit {place} can be matched to this cluster"
        )
        return Judgement([Gap("unknown", None, text)])
    if evidence.lineage and evidence.lineage.lost:
        text = "The cluster looks emptied. 'coordinator recover plan' tells whether it can be brought back."
        return Judgement([Gap("unknown", None, text)])

    good = [own for own in evidence.own_in(store) if own.state == "good"]
    hosts = evidence.cluster.nodes | {evidence.node}
    uid = evidence.cluster.uid or (good[-1].origin.cluster_uid if good else "")
    tokens = {own.origin.token_hash for own in good}

    def ours_in(name: StoreName) -> list[KitStatus]:
        listed = evidence.about(name).kits.listed
        return [kit for kit in listed if kit_is_of_cluster(kit.cluster_uid, kit.token_hash, uid, tokens)]

    ours, anywhere = ours_in(store), [kit for name in evidence.stores for kit in ours_in(name)]
    newest = {kit.node: kit for kit in ours if kit.node in hosts}
    current = [newest[node] for node in sorted(newest)]
    if evidence.scope == "cluster" and current:
        kept_up = newest.get(evidence.node) or max(current, key=lambda kit: kit.time)
        current = [kit for kit in current if kit is kept_up or _still_serves(kit, kept_up)]
    gaps = [*_copies(evidence, store, good), *_upkeep(evidence, store, current, anywhere)]
    if current:
        gaps += [
            *_flaws(current, store),
            # A current kit that is damaged has its own gap.
            *_tokens(evidence, store, good, [*current, *(kit for kit in ours if not kit.damage)]),
            *_keys(evidence, store, [*current, *_for_older_token(good, current, ours)]),
            *_members(evidence, store, current),
        ]
    return Judgement(gaps, current)


def _still_serves(kit: KitStatus, kept_up: KitStatus) -> bool:
    """Whether the kit of a host that the one coordinator has moved away from counts. Nothing can mend it."""
    return not (kit.damage or kit.missing or set(kit.recipients).isdisjoint(kept_up.recipients))


def _copies(evidence: Evidence, store: StoreName, good: Sequence[OwnCopy]) -> Iterator[Gap]:
    if not good:
        yield Gap("no", None, f"There is no good snapshot of this cluster {where(store)}.")
    elif evidence.about(store).encryption == "unproven":
        yield Gap("unproven", None, f"No snapshot {where(store)} has been opened with its private key.")


def _upkeep(
    evidence: Evidence, store: StoreName, current: Sequence[KitStatus], anywhere: Sequence[KitStatus]
) -> Iterator[Gap]:
    """Yield a gap if the store has no kit, or lacks a later one that this host or another store has."""
    kit, place = evidence.kit, where(store)
    if cause := kit.failures.get(store):
        text = f"The present recovery kit of {evidence.node} could not be stored {place}: {cause}."
        yield Gap("no", "problem", text, "Fix the cause. The service tries again by itself.")
    elif kit.is_starting:
        text = f"The service has just started, and is still to check its recovery kit {place}."
        yield Gap("unknown", "note", text, "Ask again in a moment.")
    elif not current:
        text = f"There is no recovery kit of this cluster's hosts {place}."
        yield Gap("no", "problem", text, _STORE_AGAIN.format("a control-plane host"))
    elif late := [
        one.node for one in current if any(k.node == one.node and k.time > one.time for k in anywhere)
    ]:
        text = f"The recovery kit of {', '.join(late)} has changed, and the new one is not {place}."
        # A service may be sending it just now, and would know if that had failed.
        yield Gap("no", "note" if evidence.serving else "problem", text, _STORE_AGAIN.format(late[0]))


def _flaws(current: Sequence[KitStatus], store: StoreName) -> Iterator[Gap]:
    for kit in current:
        subject = f"The recovery kit of {kit.node} {where(store)}"
        if kit.damage:
            yield Gap("no", "problem", f"{subject} is damaged: {kit.damage}.", _STORE_AGAIN.format(kit.node))
        if kit.missing:
            yield Gap("no", "problem", f"{subject} lacks {'; '.join(kit.missing)}.", ADD_MISSING)
    if providers := sorted({name for kit in current for name in kit.kms_providers}):
        text = f"A rebuild also needs the KMS provider {', '.join(providers)}, whose key no kit can hold."
        yield Gap(
            "no", "note", text, "See to it that the KMS outlasts the hosts, and keep its plugin at hand."
        )


def _tokens(
    evidence: Evidence, store: StoreName, good: Sequence[OwnCopy], kits: Sequence[KitStatus]
) -> Iterator[Gap]:
    """Yield gaps for the snapshots whose server token is in none of `kits`. Only k3s and RKE2 have one."""
    held = {"", *(kit.token_hash for kit in kits)}
    locked = [own.copy.name for own in reversed(good) if own.origin.token_hash not in held]
    if locked and locked[0] == good[-1].copy.name:
        text = f"No intact recovery kit {where(store)} has the token of the newest snapshot, {locked.pop(0)}."
        remedy = _STORE_AGAIN.format(good[-1].origin.node)
        is_on_its_way = evidence.kit.is_starting or evidence.running_rounds
        yield Gap("no", "note" if is_on_its_way else "problem", text, remedy)
    if locked:
        more = f" and {len(locked) - _NAMES_SHOWN} more" if locked[_NAMES_SHOWN:] else ""
        text = f"No intact recovery kit {where(store)} has the token of these older snapshots: "
        text += f"{', '.join(locked[:_NAMES_SHOWN])}{more}."
        yield Gap("yes", "note", text, "Keep their token yourself for as long as you keep them.")


def _for_older_token(
    good: Sequence[OwnCopy], current: Sequence[KitStatus], ours: Sequence[KitStatus]
) -> list[KitStatus]:
    """Return the earlier kit that the newest snapshot needs if the token has been rotated since, or none."""
    token = good[-1].origin.token_hash if good else ""
    if not token or any(kit.token_hash == token for kit in current):
        return []
    return [kit for kit in ours if kit.token_hash == token and not kit.damage][-1:]


def _keys(evidence: Evidence, store: StoreName, needed: Sequence[KitStatus]) -> Iterator[Gap]:
    """Yield a gap for the recipients whose private key has opened nothing, in any store."""
    proven = {key for facts in evidence.facts.values() for key in facts.kits.proven_keys}
    recipients = [set(map(public_key, kit.recipients)) for kit in needed]
    command = f"'coordinator verify latest --store {store} --depth checksum --identity-file KEY'"
    if shut := [keys for keys in recipients if keys.isdisjoint(proven)]:
        listed = ", ".join(map(short_key, sorted(set().union(*shut))))
        text = f"No recovery kit is known to have been opened with the private key of {listed}. "
        text += f"If that key is lost, what is {where(store)} cannot rebuild the cluster."
        remedy = f"Run {command}, or 'coordinator kit extract', on any machine that has the key and may "
        yield Gap("unproven", "problem", text, remedy + "write to the bucket.")
    elif unproven := set().union(*recipients) - proven:
        text = f"The private keys of some recipients have not opened a recovery kit {where(store)} yet: "
        text += f"{', '.join(map(short_key, sorted(unproven)))}."
        yield Gap("yes", "note", text, f"Run {command} with each of them.")


def _members(evidence: Evidence, store: StoreName, current: Sequence[KitStatus]) -> Iterator[Gap]:
    covered = {kit.node for kit in current}
    if without := sorted(evidence.cluster.nodes - covered):
        text = f"These members have no usable recovery kit {where(store)}: {', '.join(without)}. "
        text += f"A rebuild would begin with {', '.join(sorted(covered))}, and they would have to join anew."
        yield Gap("yes", "note", text, "Run the coordinator on each control-plane host, with scope node.")

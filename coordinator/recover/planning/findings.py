"""Words the checks that the kits of a plan have passed, and the warnings on kits and hosts."""

from collections.abc import Iterator, Sequence

from coordinator.recover.plan import Plan, PlannedHost
from coordinator.recover.planning.contents import Contents
from coordinator.recover.planning.hosts import KnownHost
from coordinator.recover.planning.kits import KitChoice, KitChoices, keys_come_with_snapshot, kms_providers
from coordinator.recover.quorum import LiveCluster, lost_members


def with_kit(host: PlannedHost, choice: KitChoice) -> PlannedHost:
    """Return the host with its kit, and with what it lacks to be recovered as an empty host."""
    stored = choice.stored
    kit = {"kit": stored.label, "kit_sha256": stored.note.sha256 if stored.has_note else ""} if stored else {}
    return host.model_copy(update={**kit, "missing": list(choice.missing)})


def proven_of_kits(plan: Plan, choices: KitChoices, contents: Contents) -> Iterator[str]:
    """Yield a sentence for each check that the hosts' kits have passed."""
    kits = {host.node: choices[host.node].kit for host in plan.hosts if host.kit}
    if not kits:
        return
    token = ", with the token that opens the snapshot" if plan.token_hashes else ""
    yield f"The age key opens the recovery kit of {', '.join(kits)}{token}."
    tried = [
        name for name in plan.at_rest_keys if name.partition(":")[2] not in kms_providers(contents.encrypted)
    ]
    named = ", ".join(tried)
    if tried and all(kit and keys_come_with_snapshot(kit) for kit in kits.values()):
        yield f"Not tried: the at-rest keys ({named}), which {plan.kind} keeps inside the snapshot."
    elif complete := [host.node for host in plan.hosts if tried and not host.missing]:
        yield f"The at-rest keys ({named}) in the kit of {', '.join(complete)} decrypt stored values."


def kit_warnings(plan: Plan, contents: Contents) -> Iterator[str]:
    """Yield what stands in the way of recovering empty hosts, and the way out."""
    lacking: dict[str, list[str]] = {}
    for host in (host for host in plan.hosts if host.missing):
        reason = f"its kit lacks {', '.join(host.missing)}" if host.kit else host.missing[0]
        lacking.setdefault(reason, []).append(host.node)
    reasons = "; ".join(f"{', '.join(nodes)}: {reason}" for reason, nodes in lacking.items())
    complete = [host for host in plan.hosts if not host.missing]
    if lacking and any(host.member for host in complete):
        flags = " ".join(f"--host {host.node}={host.address}" for host in complete)
        others = ", ".join(node for nodes in lacking.values() for node in nodes)
        yield (
            f"this plan serves {others} only if still running, not as empty hosts ({reasons}). If they are "
            f"empty, make the plan with '{flags}', recover those, and then install the others and join them "
            "to the cluster. A host gets a kit only from a coordinator that runs on it."
        )
    elif lacking:
        yield (
            f"this plan serves only running hosts, not empty ones ({reasons}). For empty hosts, "
            "docs/restore-by-hand.md lists the files to put back."
        )
    if providers := kms_providers(contents.encrypted):
        yield (
            f"stored values are encrypted by the KMS provider {', '.join(providers)}, whose keys are in no "
            "kit. Its plugin must run on each host, and reach the same keys."
        )


def host_warnings(plan: Plan, known: Sequence[KnownHost], had: Sequence[KnownHost]) -> Iterator[str]:
    """Warn of each host that takes no part. `had` are the hosts at the point, and `known` those of now."""
    planned = {host.node for host in plan.hosts}
    for host in known:
        if host.node not in planned:
            reason = f", since {host.left_out} (--host adds it)" if host.left_out else ""
            yield (
                f"{host.node} takes no part{reason}. If it still runs, stop it first, or it goes on serving "
                "the old cluster; it can join the new one afterwards."
            )
    old, new = ({host.node for host in hosts if host.member and not host.left_out} for hosts in (had, known))
    if old != new:
        yield (
            f"the members were {', '.join(sorted(old))} at that point. The plan has those of the running "
            f"cluster, {', '.join(sorted(new))}."
        )


def live_warnings(plan: Plan, live: LiveCluster | None, is_same_cluster: bool) -> Iterator[str]:
    """Yield what the running cluster's state says against this recovery."""
    if live is None:
        return
    if not is_same_cluster:
        yield (
            f"the etcd at {live.best.url} holds an empty or another cluster (UID {live.uid or 'none'}), "
            f"and the point is of {plan.cluster_uid or 'one with no UID'}."
        )
    elif lost := lost_members(plan, live):
        yield (
            f"the cluster has quorum without {', '.join(host.node for host in lost)}, so a lost member needs "
            "no restore. 'recover plan' with no point prints the steps that replace it."
        )
    elif live.quorum and not plan.point.chosen:
        yield (
            "the cluster has quorum, and 'recover apply' refuses this plan while that is so. "
            "To take back a change, name a point before it."
        )
    elif live.revision > plan.point.revision and not plan.point.chosen:
        yield (
            f"the etcd at {live.best.url} has changes up to revision {live.revision}, which no backup has. "
            "To keep them, run 'coordinator save' on that host, and make a plan that names that snapshot."
        )

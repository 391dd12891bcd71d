"""What `recover plan` found, as its JSON output and as text."""

from collections.abc import Iterator

from pydantic import BaseModel, Field

from coordinator.core.times import format_time
from coordinator.recover.plan import Plan, PlannedHost
from coordinator.recover.planning.discards import Discards
from coordinator.restore.loading import passed_over_lines

_KINDS = {"k3s": "k3s", "rke2": "RKE2", "kubeadm": "kubeadm"}
_MOST_HELD = 3


class PlanReport(BaseModel):
    """The result of `recover plan`."""

    restore_needed: bool = Field(True, description="If not, there is no plan, and `steps` replace members.")
    path: str | None = None
    plan: Plan | None = None
    serves_empty_hosts: bool = Field(False, description="Whether every host has a complete kit.")
    booted: bool = Field(False, description="Whether a temporary etcd has served the point.")
    proven: list[str] = Field(default_factory=list, description="The checks that were passed.")
    warnings: list[str] = Field(default_factory=list)
    passed_over: list[str] = Field(
        default_factory=list, description="Why likelier copies or kits were not used."
    )
    held: list[str] = Field(default_factory=list)
    discards: Discards | None = Field(None, description="Null if no later state could be read.")
    lost: list[str] = Field(default_factory=list, description="The nodes that are down while quorum holds.")
    steps: list[str] = Field(default_factory=list)

    def lines(self) -> list[str]:
        """Return the report as text."""
        if (plan := self.plan) is None:
            lost = ", ".join(self.lost)
            return [
                f"No restore is needed: the cluster has quorum and all its data without {lost}.",
                "No plan was written. To restore all the same, name a point, such as 'latest'.",
                "",
                *self.steps,
            ]
        held = [f"Held for a week: {location}" for location in self.held[:_MOST_HELD]]
        if more := self.held[_MOST_HELD:]:
            held.append(f"Held {len(more)} more; -o json names each.")
        sections = [
            [*passed_over_lines(self.passed_over), *_summary(plan)],
            ["Hosts:", *(f"  {_host_line(plan, host)}" for host in plan.hosts)],
            ["Checked:", *(f"  {line}" for line in self.proven), *held],
            list(_discard_lines(plan, self.discards)),
            [f"Warning: {warning}" for warning in self.warnings],
            [
                f"Wrote {self.path}, which holds no secret. Copy it to each host.",
                "Apply it with --dry-run on all hosts first, so that none refuses it once others are down.",
            ]
            if plan.datastore == "etcd"
            else [f"Wrote {self.path}, which holds no secret. Apply it on the server, with --dry-run first."],
            self.steps,
        ]
        return [line for section in sections if section for line in ("", *section)][1:]


def _summary(plan: Plan) -> Iterator[str]:
    point = plan.point
    source = f"the journal, replayed onto {point.location}" if point.from_journal else point.location
    which = "" if point.chosen else ", the newest in the backups"
    versions = {"Kubernetes": plan.kubernetes_version, "etcd": plan.etcd_version}
    known = "".join(f", {name} {version}" for name, version in versions.items() if version)
    yield f"Point:    {format_time(point.time)}, revision {point.revision}{which}"
    yield f"From:     {source}"
    yield f"Starts:   at revision {plan.start_revision}"
    yield f"Software: {f'{_KINDS[plan.kind]} {plan.distribution_version}'.strip()}{known}"


def _host_line(plan: Plan, host: PlannedHost) -> str:
    moved = f" (was {host.old_address})" if host.old_address not in ("", host.address) else ""
    without_member = "no etcd" if plan.datastore == "etcd" else f"on {plan.datastore_name}"
    role = f"etcd member {host.member}" if host.member else without_member
    kit = f"kit {host.kit}{' (incomplete)' if host.missing else ''}" if host.kit else "no kit"
    return f"{host.node} at {host.address}{moved}, {role}, {kit}"


def _discard_lines(plan: Plan, discards: Discards | None) -> Iterator[str]:
    if discards is None:
        if not plan.point.chosen:
            yield f"Any changes after {format_time(plan.point.time)} are in no backup, and will be lost."
        return
    compared = f"Compared with {discards.compared_with}, at revision {discards.revision}"
    if not discards.kinds:
        yield f"{compared}, this discards nothing but events and leases."
        return
    yield f"{compared}, this discards these changes:"
    for kind in discards.kinds:
        for change, group in (
            ("created", kind.created),
            ("changed", kind.changed),
            ("deleted", kind.deleted),
        ):
            if group.count:
                more = ", ..." if group.count > len(group.names) else ""
                yield f"  {kind.kind}: {group.count} {change} ({', '.join(group.names)}{more})"

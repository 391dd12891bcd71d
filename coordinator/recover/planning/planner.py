"""Makes a recovery plan from start to end. It changes nothing but holds, and the plan file appears last."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from coordinator.backup.members.server_datastore import data_directory
from coordinator.config.settings import Configuration
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, PermanentError, UsageError, describe
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment, now
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.temporary import NeedsUserError
from coordinator.datastores.live import open_datastore
from coordinator.drills.verify import boot_etcd
from coordinator.host.installation import kubeadm_member, rancher_manages_host
from coordinator.recover.k3s.setup import BY_HAND
from coordinator.recover.live import ask_members, etcd_accesses
from coordinator.recover.plan import Plan, PlannedHost, Point, is_name, usable_urls
from coordinator.recover.plan_file import write_plan
from coordinator.recover.planning import findings
from coordinator.recover.planning.contents import Contents, read_contents
from coordinator.recover.planning.discards import Discards, against_backups, against_datastore, against_live
from coordinator.recover.planning.hosts import HostEvidence, KnownHost, known_hosts, only_host, planned_hosts
from coordinator.recover.planning.keeping import copies_elsewhere, hold_point
from coordinator.recover.planning.kits import KitChoices, choose_kits
from coordinator.recover.planning.point import LoadedPoint, PointLoader, members_at
from coordinator.recover.planning.report import PlanReport
from coordinator.recover.planning.software import software_of
from coordinator.recover.procedures import procedure_for
from coordinator.recover.quorum import LiveCluster, lost_members
from coordinator.repository.copies import taken_under_rancher
from coordinator.restore import loading, revision_bump
from coordinator.restore.config import RestoreConfig
from coordinator.restore.find import LATEST
from coordinator.restore.holds import RestoreHolds
from coordinator.restore.output_files import DraftFile, open_draft_file, require_unused
from coordinator.restore.sources import Stores, time_of
from coordinator.restore.temporary_etcd.programs import NoToolError
from coordinator.restore.temporary_etcd.workspace import Workspace, workspace

# The hosts that take part, all that the cluster has now, and all that it had at the point.
_Hosts = tuple[list[PlannedHost], Sequence[KnownHost], Sequence[KnownHost]]


@dataclass(frozen=True)
class PlanRequest:
    """The arguments of `recover plan`."""

    target: Path
    snapshot: str | None = None
    moment: Moment | None = None
    hosts: Mapping[str, str] = field(default_factory=dict)  # From `parse_hosts`.
    without_rancher: bool = False
    boot: bool = True
    skip_hash_check: bool = False
    command: str = ""  # The user's command line.
    apply_command: str = ""

    @property
    def names_a_point(self) -> bool:
        return self.snapshot is not None or self.moment is not None


async def make_plan(
    request: PlanRequest,
    configuration: Configuration,
    stores: Stores,
    on_progress: loading.OnProgress | None = None,
) -> PlanReport:
    """Make the plan and write its file, unless the cluster needs no restore."""
    await in_thread(require_unused, request.target)
    config = await in_thread(RestoreConfig.of, configuration.settings)
    keys = await config.keys()
    async with (
        RestoreHolds(stores) as holds,
        workspace(config.work_directory) as space,
        open_draft_file(space.directory, named=True) as draft,
    ):
        loader = PointLoader(stores, keys, request.command, on_progress, holds.before_reading)
        if request.names_a_point:
            snapshot, skip = request.snapshot or LATEST, request.skip_hash_check
            point = await loader.named(snapshot, request.moment, draft, skip_hash_check=skip)
        else:
            point = await loader.newest(draft)
        contents = await in_thread(read_contents, draft)
        choices = await choose_kits(stores, keys, point, contents.encrypted)
        kits = [kit for _, kit in choices.opened().values()]
        accesses = await in_thread(etcd_accesses, configuration.settings, kits)
        planning = _PLANNINGS[point.summary.datastore](
            request, configuration, config, loader, space, draft, point, contents, choices, accesses
        )
        return await planning.finish(holds)


@dataclass
class _Planning:
    """The work on a point that has been loaded into `draft`."""

    request: PlanRequest
    configuration: Configuration
    config: RestoreConfig
    loader: PointLoader
    space: Workspace
    draft: DraftFile
    point: LoadedPoint
    contents: Contents
    choices: KitChoices
    accesses: Sequence[Credentials]
    report: PlanReport = field(default_factory=PlanReport)

    async def finish(self, holds: RestoreHolds) -> PlanReport:
        request, report, summary = self.request, self.report, self.point.summary
        under_rancher = await self._check_rancher()
        live = await self._find_live()
        same = live if live and live.is_of(summary.cluster_uid, self.point.etcd_cluster_id) else None
        plan = await self._settle(same, under_rancher=under_rancher)
        procedure, lost = procedure_for(plan), lost_members(plan, live)
        report.lost = [host.node for host in lost]
        if lost and not request.names_a_point:
            holds.keep_none()
            return PlanReport(
                restore_needed=False, lost=report.lost, steps=procedure.replacing_steps(plan, lost)
            )
        report.discards = await self._discards(same)
        seen = (
            summary.revision,
            live.revision if live else 0,
            report.discards.revision if report.discards else 0,
        )
        plan = plan.model_copy(update={"start_revision": revision_bump.revision_above(max(seen))})
        report.proven.append(f"The checksum and all pages are intact, with {summary.keys} keys.")
        await self._boot()
        report.proven += findings.proven_of_kits(plan, self.choices, self.contents)
        report.warnings += findings.live_warnings(plan, live, same is not None)
        report.warnings += findings.kit_warnings(plan, self.contents)
        report.passed_over = list(self.point.loaded.passed_over)
        report.passed_over += [
            why for host in plan.hosts if host.kit for why in self.choices[host.node].passed_over
        ]
        report.serves_empty_hosts = not any(host.missing for host in plan.hosts)
        report.steps = procedure.describe(plan, request.apply_command)
        report.held, unheld = await hold_point(self.point, self.loader.stores, holds)
        report.warnings += unheld
        await in_thread(write_plan, plan, request.target)
        report.plan, report.path = plan, str(request.target)
        return report

    async def _check_rancher(self) -> bool:
        in_kit = any(kit.manifest.under_rancher for _, kit in self.choices.opened().values())
        on_host = await in_thread(rancher_manages_host, self.configuration.settings)
        managed = in_kit or on_host or taken_under_rancher(self.point.copy)
        if managed and not self.request.without_rancher:
            raise PermanentError(
                "Rancher manages this cluster, and runs its restores itself",
                "restore it through Rancher, as docs/restore-by-hand.md#under-rancher describes; "
                "if Rancher is gone, add --without-rancher",
            )
        return managed

    async def _find_live(self) -> LiveCluster | None:
        settings, summary = self.configuration.settings, self.point.summary
        urls = usable_urls(url for member in summary.members for url in member.client_urls)
        if "etcd_endpoints" in settings.model_fields_set:
            urls += settings.etcd_urls
        return LiveCluster.among(await ask_members(urls, self.accesses), summary.cluster_uid)

    async def _settle(self, live: LiveCluster | None, *, under_rancher: bool) -> Plan:
        """Build the plan, with a start revision that does not yet know of later states."""
        summary, origin = self.point.summary, self.point.copy.origin if self.point.copy else None
        kits = {node: kit.manifest for node, (_, kit) in self.choices.opened().items()}
        on_host = await in_thread(self._kind_on_host)
        kind = software_of(list(kits.values()), origin, summary, self.contents, on_host).kind
        evidence = HostEvidence(kind, kits, self.contents.nodes, origin.members if origin else ())
        hosts, known, had = self._hosts(live, evidence)
        planned = {host.node for host in hosts}
        others = [host for host in known if host.address and host.node not in planned and is_name(host.node)]
        own_kits = [kits[host.node] for host in hosts if host.node in kits]
        software = replace(software_of(own_kits, origin, summary, self.contents, kind), kind=kind)
        plan = Plan(
            id=f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}",
            created=now().replace(microsecond=0),
            datastore=summary.datastore,
            cluster_uid=summary.cluster_uid,
            point=await self._describe_point(),
            start_revision=summary.revision + 1,
            hosts=[findings.with_kit(host, self.choices[host.node]) for host in hosts],
            left_out={host.address: host.node for host in others},
            token_hashes=summary.token_hashes,
            at_rest_keys=self.contents.at_rest_keys,
            under_rancher=under_rancher,
            without_rancher=self.request.without_rancher,
            **asdict(software),
        )
        self.report.warnings += findings.host_warnings(plan, known, had)
        return plan

    def _hosts(self, live: LiveCluster | None, evidence: HostEvidence) -> _Hosts:
        had = known_hosts(members_at(self.point, self.choices.opened().values()), evidence)
        # The hosts that run now are those that a rollback must stop, even if they have joined since.
        known = known_hosts(live.best.members, evidence) if live and live.members else had
        return planned_hosts(known, self.request.hosts, evidence), known, had

    def _kind_on_host(self) -> names.ClusterKind | None:
        if self.configuration.cluster or "distribution" in self.configuration.given:
            return self.configuration.settings.distribution
        return "kubeadm" if kubeadm_member() else None

    async def _describe_point(self) -> Point:
        point, summary, source = self.point, self.point.summary, self.point.loaded.source
        name = point.copy.name if point.copy else source.location.rpartition("/")[2]
        elsewhere = await copies_elsewhere(source, self.loader.stores)
        if not any(copy.shared for copy in elsewhere) and not (source.store and source.store.shared):
            self.report.warnings.append(
                f"no remote store has this snapshot. Copy {source.location.removeprefix('file://')} to the "
                "same path on each other host that needs it."
            )
        base = point.loaded.rolled_from
        if base and not self.request.names_a_point and summary.keys * 2 < base.keys:
            self.report.warnings.append(
                f"the journal's end has {summary.keys} keys, and {name} had {base.keys}. If they were "
                "deleted by mistake, give --at-time with a time before that."
            )
        if point.time is None:
            self.report.warnings.append(
                "the file does not say when it was taken; the plan gives the present time."
            )
        return Point(
            snapshot=name,
            other_names=sorted(
                {names.snapshot_of(copy.name) for copy in elsewhere} - {names.snapshot_of(name)}
            ),
            location=source.location,
            revision=summary.revision,
            from_journal=point.loaded.window is not None,
            etcd_cluster_id=point.etcd_cluster_id,
            time=point.time or now(),
            as_of=time_of(self.loader.stores),
            chosen=self.request.names_a_point,
            keys=summary.keys,
            size=summary.size,
            digest=await in_thread(lambda: self.draft.database().digest()),
        )

    async def _discards(self, live: LiveCluster | None) -> Discards | None:
        """Compare the point with the running cluster, or else with the newest state in the backups."""
        objects, warnings = self.contents.objects, self.report.warnings
        if live:
            try:
                return await against_live(objects, live, self.accesses)
            except CoordinatorError as error:
                warnings.append(f"the running cluster could not be read: {error.cause}.")
        if self.request.names_a_point:
            try:
                return await against_backups(objects, self.point, self.loader, self.space.directory)
            except CoordinatorError as error:
                warnings.append(f"what this discards is not known, since {error.cause}.")
        return None

    async def _boot(self) -> None:
        """Start a temporary etcd from the point. This changes the draft, so it comes after all reading."""
        reason = "--no-boot was given"
        try:
            if self.request.boot:
                await revision_bump.shed_history(self.draft, self.point.loaded)
                booting = boot_etcd(self.draft, self.point.summary, self.config, self.space, bump=True)
                async with booting as (_, version):
                    self.report.proven.append(f"A temporary etcd {version} started from it, and served them.")
                self.report.booted = True
                return
        except (NoToolError, NeedsUserError) as error:
            reason = error.cause
        except CoordinatorError as error:
            raise PermanentError(
                f"a temporary etcd does not start from this point: {describe(error)}",
                "name an earlier point, or add --no-boot if the cause lies with this machine",
            ) from error
        self.report.warnings.append(f"no etcd was started from this point, since {reason}.")


class _SqlitePlanning(_Planning):
    """The work on a copy of SQLite. It asks no etcd, and starts none."""

    async def _find_live(self) -> None:
        return None

    def _hosts(self, live: LiveCluster | None, evidence: HostEvidence) -> _Hosts:
        if evidence.kind != "k3s":
            raise UsageError(f"on SQLite, only k3s can be recovered, and this is {evidence.kind}", BY_HAND)
        return [only_host(self.request.hosts, evidence)], (), ()

    def _kind_on_host(self) -> names.ClusterKind:
        return "k3s"

    async def _discards(self, live: LiveCluster | None) -> Discards | None:
        """Compare the point with this host's database, or else with the newest state in the backups."""
        settings, warnings = self.configuration.settings, self.report.warnings
        if await in_thread(lambda: data_directory(settings).has_etcd):
            warnings.append(
                "this host's k3s runs on etcd. If that is this cluster, 'recover apply' refuses to take it "
                f"back to SQLite, so {BY_HAND}."
            )
        elif settings.datastore == "sqlite":
            try:
                _, revision, uid = await (datastore := open_datastore(settings)).position()
                if uid == self.point.summary.cluster_uid:
                    return await against_datastore(self.contents.objects, datastore, revision)
                warnings.append(
                    f"this host's database holds an empty or another cluster (UID {uid or 'none'})."
                )
            except CoordinatorError as error:
                warnings.append(f"this host's database could not be compared with the point: {error.cause}.")
        return await super()._discards(None)

    async def _boot(self) -> None:
        """Start nothing. The server needs only the file, which was checked while it was loaded."""
        self.report.proven.append("SQLite finds the file intact, and it has kine's table.")


_PLANNINGS: dict[names.DatastoreKind, type[_Planning]] = {"etcd": _Planning, "sqlite": _SqlitePlanning}

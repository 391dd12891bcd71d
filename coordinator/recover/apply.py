"""`recover apply`: checks this host, asks the operator, and then does the host's part in a plan."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, PermanentError
from coordinator.core.threads import entered_in_thread, in_thread
from coordinator.core.times import format_time, now
from coordinator.datastores.etcd.members import MemberProbe
from coordinator.host.kit import Kit
from coordinator.host.machine import Machine
from coordinator.recover import checks, peers, reports
from coordinator.recover.host_data import HostData, read_host_data
from coordinator.recover.own_service import needs_no_kit
from coordinator.recover.plan import Plan, PlannedHost
from coordinator.recover.plan_kits import open_planned_kit
from coordinator.recover.point_data import PointData
from coordinator.recover.procedure import HostState, Job, Procedure, WaitingError
from coordinator.recover.procedures import procedure_for
from coordinator.recover.progress import Progress
from coordinator.recover.records import Record, next_file, only_recovery, read_records
from coordinator.recover.runner import Operator, run_steps, say_done
from coordinator.recover.waits import PollingWaits
from coordinator.restore.config import RestoreConfig
from coordinator.restore.sources import Stores

_OLD_PLAN = timedelta(days=1)


class RefusedError(PermanentError):
    """The checks have found `problems`, and nothing was stopped or changed."""

    def __init__(self, problems: Sequence[CoordinatorError]) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = problems


class HostRecovery:
    """One run of `recover apply`. With `replace_other`, another cluster's data is no reason to refuse."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        stores: Stores,
        operator: Operator,
        *,
        replace_other: bool = False,
        for_others: str = "",
    ) -> None:
        self._plan, self._settings, self._stores, self._operator = plan, settings, stores, operator
        self._replace_other = replace_other
        self._for_others = for_others or operator.command  # What to run on another host.
        self._machine = Machine()

    async def run(self) -> None:
        """Begin the plan on this host, or go on with it. Raises `WaitingError` if other hosts are next."""
        await in_thread(checks.require_root, self._machine)
        async with entered_in_thread(lambda: only_recovery(self._machine)):
            self._config = await in_thread(RestoreConfig.of, self._settings)
            records = await in_thread(read_records, self._machine)
            in_effect = [
                Progress(file, record, self._operator.warn)
                for file, record in records.items()
                if record.phase != "undone"
            ]
            own = next((one for one in in_effect if one.record.plan.id == self._plan.id), None)
            if own and own.record.plan != self._plan:
                raise PermanentError(
                    f"this host has applied another plan with the id {self._plan.id}",
                    "use that plan's file as it was, or run 'coordinator recover undo' first",
                )
            if own and own.record.phase == "applied":
                done = f"Plan {self._plan.id} is applied on {own.record.node} already, and is not repeated."
                await say_done(self._procedure(own, None), self._operator, done)
            elif own and own.record.phase == "applying" and own.record.stopped:
                await self._resume(own)
            elif own and own.record.phase == "applying":
                # Its services were left running, so what the last run found may no longer hold.
                own.record.steps, own.record.current, own.record.replaces_cluster = [], "", False
                await self._begin(own, [])
            else:
                unfinished = [one for one in in_effect if one.record.phase != "applied"]
                await self._begin(await self._new_progress(records), unfinished)

    async def _new_progress(self, records: dict[Path, Record]) -> Progress:
        plan = self._plan
        host = await in_thread(checks.find_host, plan, self._settings.node, self._machine)
        attempt = 1 + max((one.attempt for one in records.values() if one.plan.id == plan.id), default=0)
        record = Record(plan=plan, node=host.node, attempt=attempt)
        return Progress(next_file(self._machine, records, plan), record, self._operator.warn)

    async def _begin(self, progress: Progress, unfinished: list[Progress]) -> None:
        operator = self._operator
        # One that has stopped nothing, as when its download failed, gives way to this one. So does an undo
        # that has put all back, since the earlier data may never start again.
        for other in unfinished:
            if other.record.stopped and not other.record.is_put_back:
                raise RefusedError([_unfinished(other)])

        procedure, state = await self._check(progress, progress.record.host)
        await in_thread(progress.avoid_leftovers, state.disk)
        steps, paths = procedure.apply_steps(), checks.kit_paths(procedure.job, state)
        operator.say_all(reports.what_apply_does(procedure.job, steps, paths, in_full=operator.dry_run))
        if operator.dry_run:
            operator.say("All checks passed. This was a dry run, and nothing was changed.")
            return
        await operator.confirm()
        for abandoned in unfinished:
            await in_thread(abandoned.undo)
            abandoned.record.phase = "undone"
            await in_thread(abandoned.save)
            operator.say_all(await in_thread(reports.what_is_left, abandoned))
        await run_steps(procedure, steps, operator)

    async def _resume(self, progress: Progress) -> None:
        record, operator = progress.record, self._operator
        needs_kit = record.has_kit and not needs_no_kit(record.facts)
        procedure = self._procedure(progress, await self._open_kit(record.host) if needs_kit else None)
        # Days may have passed, and the cluster may have regained its quorum or been recovered otherwise.
        if objection := peers.objection(procedure, await peers.ask_peers(procedure.job, None)):
            raise objection
        steps = procedure.apply_steps()
        operator.say_all(reports.what_apply_does(procedure.job, steps, (), in_full=False))
        if operator.dry_run:
            operator.say("This was a dry run, and nothing was changed.")
            return
        await operator.confirm()
        await run_steps(procedure, steps, operator)

    async def _check(self, progress: Progress, host: PlannedHost) -> tuple[Procedure, HostState]:
        """Inspect the host and its peers, and fill in the record. Raises all that stands in the way."""
        plan, record, kit, kit_error = self._plan, progress.record, None, None
        try:
            kit = await self._open_kit(host)
        except CoordinatorError as error:
            kit_error = error
        procedure, state = await self._inspect(progress, kit)
        record.has_kit, record.etcd_port = kit is not None, state.etcd_port
        answers = await peers.ask_peers(procedure.job, state.etcd_access)
        data = await _own_data(procedure.job, state, answers)
        if self._replace_other and kit and not (data and data.uid and data.uid == plan.cluster_uid):
            record.replaces_cluster = True
            procedure, state = await self._inspect(progress, kit)
            data = data or await _own_data(procedure.job, state, answers)
        has_nothing = data is None if state.is_empty is None else state.is_empty
        record.empty = has_nothing or record.replaces_cluster or checks.is_foreign(plan, data)

        objection = peers.objection(procedure, answers)
        if isinstance(objection, peers.NoRestoreNeededError):
            raise objection
        problems = await in_thread(
            checks.host_problems, procedure.job, state, data, replace_other=self._replace_other
        )
        warnings = [*state.warnings, *_warnings(plan, host, data, record)]
        has_keys = bool(state.etcd_access or state.token_hash) and not checks.is_foreign(plan, data)
        if kit_error and record.empty and (problems or not has_keys):
            problems.insert(0, kit_error)
        elif kit_error:
            warnings.append(f"going on without the recovery kit, with the host's own keys: {kit_error}")
        problems += await self._point_problems(host, in_full=self._operator.dry_run and not problems)
        for warning in warnings:
            self._operator.warn(warning)
        if problems or (objection and not isinstance(objection, WaitingError)):
            raise RefusedError([*filter(None, [objection]), *problems])
        if objection:
            raise objection
        return procedure, state

    async def _inspect(self, progress: Progress, kit: Kit | None) -> tuple[Procedure, HostState]:
        procedure = self._procedure(progress, kit)
        progress.record.facts.clear()
        try:
            return procedure, await procedure.inspect()
        except CoordinatorError as error:  # The other checks go on, so that one run shows all problems.
            return procedure, HostState(None, progress.file.parent, problems=[error])

    async def _point_problems(self, host: PlannedHost, *, in_full: bool) -> list[CoordinatorError]:
        """Check that the stores have the plan's point, and the host its tools. `in_full` loads the point."""
        # The work directory in the state directory may not exist yet, and a check creates nothing.
        config = replace(self._config, work_directory=Path(tempfile.gettempdir()))
        data = PointData(self._plan, host, self._stores, config)
        wanted = [data.require_tools] if self._plan.kind == "kubeadm" else []
        if host == self._plan.hosts[0] or (host.member and self._plan.kind == "kubeadm"):
            wanted.append(data.prove if in_full else data.require_source)
        problems = []
        for check in wanted:
            try:
                await check()
            except CoordinatorError as error:
                problems.append(error)
        return problems

    async def _open_kit(self, host: PlannedHost) -> Kit | None:
        return await open_planned_kit(host, self._stores, await self._config.keys()) if host.kit else None

    def _procedure(self, progress: Progress, kit: Kit | None) -> Procedure:
        plan, host, operator = self._plan, progress.record.host, self._operator
        job = Job(
            plan=plan,
            host=host,
            kit=kit,
            settings=self._settings,
            machine=self._machine,
            progress=progress,
            data=PointData(plan, host, self._stores, self._config),
            waits=PollingWaits(operator.wait, operator.say),
            say=operator.say,
            command=self._for_others,
            replaces_cluster=progress.record.replaces_cluster,
        )
        return procedure_for(plan)(job)


async def _own_data(job: Job, state: HostState, answers: Sequence[MemberProbe]) -> HostData | None:
    """Return whose data the host holds. A running member tells at once, while its file has to be read."""
    if state.database is None:
        return state.data
    own = next((answer for answer in answers if answer.url == peers.own_url(job) and answer.uid), None)
    is_here = await in_thread(job.machine.has_address, job.host.address)
    if own and own.uid and is_here:
        return HostData(own.uid, own.revision)
    return await read_host_data(state.database)


def _warnings(plan: Plan, host: PlannedHost, data: HostData | None, record: Record) -> list[str]:
    found = []
    if data and not data.uid:
        why = f"is damaged ({data.damage})" if data.damage else "holds no readable kube-system namespace"
        database = f"this host's {plan.datastore_name} database"
        found.append(f"{database} {why}, so it is not known whose data will be moved aside")
    if checks.is_foreign(plan, data) and not host.kit:
        found.append("the plan has no recovery kit for this host, so the other cluster's keys would be kept")
    if record.empty:
        found += [f"the recovery kit lacks {lack}" for lack in host.missing]
    if now() - plan.created > _OLD_PLAN:
        found.append(f"the plan is from {format_time(plan.created)}, and there may be newer backups by now")
    return found


def _unfinished(progress: Progress) -> CoordinatorError:
    record, undo, or_else = progress.record, "'coordinator recover undo'", reports.giving_up(progress)
    if record.phase == "undoing":
        return PermanentError(
            f"the undo of plan {record.plan.id} is unfinished here", f"run {undo} again; {or_else}"
        )
    return PermanentError(
        f"the recovery by plan {record.plan.id} is unfinished on this host",
        f"finish it with that plan's file, or take it back with {undo}; {or_else}",
    )

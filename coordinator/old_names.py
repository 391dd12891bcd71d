"""Keeps every released module and name importable after it has been moved or renamed.

Using an old name gives the new object and a `DeprecationWarning` that says what to use. Nothing in this
project uses an old name. `OLD_NAMES` has three kinds of row, each without the leading "coordinator.":

- `"old.module": "new.module"`. The value is empty if the module has no single successor.
- `"old.module:Name": "new.module:NewName"`, for a name that went elsewhere than its module, or was renamed.
- `"module:Class.old_member": "new_member"`, where the module and the class have their present names.
  The value may be dotted, or be `"new.module:name"` for a function or property that takes the instance.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import CodeType, ModuleType

OLD_NAMES = {
    "api.client:ApiClient.keeper": "retention",
    "api.dispatch:Operations.keeper": "retention",
    "app.coordinator:Coordinator.journal_state": "journal.state",
    "app.coordinator:Coordinator.keeper": "retention",
    "app.coordinator:Coordinator.late": "replicator",
    "app.coordinator:Coordinator.rotation": "reloader",
    "backends.s3.backend:S3Backend.sidecar_key": "metadata_key",
    "backends.s3.client:Client.patience": "stall_timeout",
    "backup.delete": "retention.delete",
    "backup.delivery": "backup.naming",
    "backup.holds": "retention.holds",
    "backup.intents": "repository.pending",
    "backup.intents:Task": "repository.pending_records:Task",
    "backup.lanes": "backup.save",
    "backup.lanes:Lane": "backup.save:MemberQueue",
    "backup.late": "backup.replication",
    "backup.late:LateWork": "backup.replication:Replicator",
    "backup.prune": "retention.prune",
    "backup.prune:Needed": "retention.prune:JournalBases",
    "backup.removal": "retention.removal",
    "backup.roster": "backup.members.roster",
    "backup.sweep": "retention.sweep",
    "backup.sweep:REMAINS_LIFETIME": "retention.sweep:LEFTOVER_LIFETIME",
    "catalog.config_map:ConfigMapWriter.project": "sync",
    "catalog.jurisdiction": "catalog.scope",
    "catalog.jurisdiction:Jurisdiction": "catalog.scope:RecordScope",
    "catalog.projection": "catalog.config_map",
    "catalog.projection:Projector": "catalog.config_map:ConfigMapWriter",
    "catalog.queue:LANE_WIDTH": "catalog.queue:PARALLEL_PER_GROUP",
    "catalog.records": "catalog.writer",
    "catalog.scope:RecordScope.covers": "owns",
    "catalog.scope:RecordScope.tends": "may_expire",
    "catalog.work": "catalog.queue",
    "catalog.work:lane_of": "catalog.queue:group_of",
    "catalog.writer:Catalog.jurisdiction": "scope",
    "catalog.writer:RecordWriter.announce": "emit",
    "cli:main": "cli.program:main",
    "cli.points": "cli.options",
    "cli.points:inspector": "cli.running:inspector",
    "cli.progress": "cli.output",
    "cli.running:absolute_path": "cli.options:absolute_path",
    "cli.shell": "cli.settings",
    "cli.shell:EXIT_CODES": "cli.output:EXIT_CODES",
    "cli.shell:EXIT_USAGE": "cli.output:EXIT_USAGE",
    "cli.shell:Program": "cli.program:Program",
    "cli.shell:output_option": "cli.options:output_option",
    "config.cluster": "config.server.settings",
    "config.given": "config.layers",
    "config.given:Given": "config.layers:RawValue",
    "config.given:lay_over": "config.layers:apply_layer",
    "config.host": "config.server.discovery",
    "config.recipients": "config.values",
    "config.recipients:parse_recipient": "core.age:parse_recipient",
    "config.s3_secret": "config.server.s3",
    "config.server.discovery:DataDirectory.is_a_servers": "has_server_data",
    "config.server_config": "config.server.config_yaml",
    "config.settings:in_cluster": "config.server.discovery:in_cluster",
    "config.shown:plain": "config.shown:as_json",
    "config.sources": "config.settings",
    "config.sources:SETTING_NAMES": "config.fields:SETTING_NAMES",
    "config.yamlfile:MAX_FILE_BYTES": "config.files:MAX_FILE_BYTES",
    "etcd": "datastores.etcd",
    "etcd.channels": "datastores.etcd.channels",
    "etcd.cluster": "datastores.etcd.cluster",
    "etcd.cluster:DISCOVERY_SECONDS": "core.timeouts:Timeouts.discovery",
    "etcd.cluster:QUORUM_SECONDS": "core.timeouts:Timeouts.quorum",
    "etcd.cluster:Source": "datastores.etcd.cluster:SnapshotSource",
    "etcd.cluster:linearizable_read": "datastores.etcd.queries:linearizable_read",
    "etcd.members": "datastores.etcd.members",
    "etcd.private": "datastores.etcd.temporary",
    "etcd.private:PrivateEtcd": "datastores.etcd.temporary:TemporaryEtcdClient",
    "etcd.stream": "datastores.etcd.stream",
    "etcd.stream:STALL_SECONDS": "core.timeouts:Timeouts.stream_stall",
    "etcd.watch": "datastores.etcd.watch",
    "etcd.watch:Line": "datastores.etcd.watch:MemberConnection",
    "etcd.watch:open_line": "datastores.etcd.watch:connect_to_member",
    "journal.frames:UNKNOWN": "journal.frames:UNKNOWN_DIGEST",
    "journal.outbox": "journal.recorder",
    "journal.outbox:Outbox": "journal.recorder:WriteBuffer",
    "journal.outbox:Tip": "journal.recorder:Position",
    "journal.overview": "journal.segment_store",
    "journal.recorder:Recorder.joined": "continuous",
    "journal.recorder:Recorder.tip": "position",
    "journal.recorder:WriteBuffer.cut": "end_batch",
    "journal.recorder:WriteBuffer.room": "wait_for_room",
    "journal.replay": "journal.segment_store",
    "journal.segment_store:SegmentStore.store": "repository",
    "journal.shelf": "journal.segment_store",
    "journal.shelf:Shelf": "journal.segment_store:SegmentStore",
    "kube.access": "kube.permissions",
    "kube.access:has_definition": "catalog.kube_client:has_definition",
    "kube.api:ConflictError": "kube.errors:ConflictError",
    "kube.api:InvalidError": "kube.errors:InvalidError",
    "kube.api:ROTATION_SECONDS": "core.timeouts:Timeouts.kube_rotation",
    "kube.api:TIMEOUT_SECONDS": "core.timeouts:Timeouts.kube_request",
    "kube.api:UnreachableError": "kube.errors:ApiUnreachableError",
    "kube.catalog": "catalog.kube_client",
    "kube.catalog:CONFIGMAPS": "kube.documents:CONFIGMAPS",
    "kube.crd": "catalog.crd",
    "kube.facts:PATIENCE_SECONDS": "kube.facts:FACTS_TIMEOUT_SECONDS",
    "model": "",
    "model.agreement": "catalog.snapshot_file",
    "model.assessment": "status.assessment",
    "model.changes": "datastores.revisions",
    "model.copies": "repository.copies",
    "model.copies:S3Place": "config.s3:S3Place",
    "model.cron": "core.cron",
    "model.cron_fields": "core.cron",
    "model.drill_choice": "drills.choice",
    "model.drills": "repository.note_types",
    "model.durations": "core.durations",
    "model.entries": "catalog.config_map_entries",
    "model.errors": "core.errors",
    "model.evidence": "status.evidence",
    "model.failures": "catalog.snapshot_file",
    "model.failures:KEPT_PER_NODE_AND_STORE": "catalog.snapshot_file:FAILURES_PER_NODE_AND_STORE",
    "model.failures:LIFETIME": "catalog.snapshot_file:FAILURE_LIFETIME",
    "model.failures:expired": "catalog.snapshot_file:expired_failures",
    "model.journal_status": "journal.models",
    "model.latest": "restore.latest",
    "model.listing": "status.listing",
    "model.listing:HELD_UNTIL": "catalog.snapshot_file:HELD_UNTIL",
    "model.moments": "core.times",
    "model.moments:format_exactly": "core.times:format_time_ms",
    "model.names": "core.names",
    "model.names:StoreKind": "config.repositories:StoreKind",
    "model.names:other_form": "core.names:with_zip_suffix",
    "model.notes": "repository.note_types",
    "model.objects": "objects.selection",
    "model.ownership": "repository.ownership",
    "model.ownership:STRANGER_PATIENCE": "repository.ownership:FOREIGN_WRITER_TIMEOUT",
    "model.ownership:strangers": "repository.ownership:non_member_writers",
    "model.ownership:twins": "repository.ownership:same_uid_other_etcd",
    "model.permissions": "kube.permissions",
    "model.protection": "status.verdict",
    "model.records": "catalog.snapshot_file",
    "model.records:Document": "kube.documents:Document",
    "model.reports": "retention.models",
    "model.retention": "retention.policy",
    "model.retention:CLOCK_TOLERANCE": "core.times:CLOCK_TOLERANCE",
    "model.retention:Policy": "config.repositories:Policy",
    "model.rounds": "backup.models",
    "model.rounds:CatalogState": "core.models:CatalogState",
    "model.rounds:FAN_OUT": "core.models:FAN_OUT",
    "model.rounds:ON_DEMAND_PREFIX": "core.names:ON_DEMAND_PREFIX",
    "model.rounds:Outcome": "core.models:Outcome",
    "model.rounds:Prefix": "core.models:Prefix",
    "model.segments": "journal.segments",
    "model.segments:Stretch": "journal.segments:Timeline",
    "model.sidecars": "repository.sidecars",
    "model.status": "status.models",
    "model.status:Reason": "core.models:Reason",
    "model.stored": "datastores.stored_objects",
    "model.summary": "datastores.bbolt.summary",
    "model.times": "core.times",
    "model.undeleting": "objects.undelete.rules",
    "model.undeleting:BURST_MILLISECONDS": "objects.undelete.mass_deletions:BURST_MILLISECONDS",
    "model.undeleting:When": "objects.when:When",
    "model.undeleting:adapt": "objects.undelete.edits:adapt",
    "model.undeleting:deleted_with_namespace": "objects.undelete.mass_deletions:deleted_with_namespace",
    "model.undeleting:release_taken": "objects.undelete.addresses:release_taken",
    "model.windows": "journal.windows",
    "model.wire": "datastores.protobuf",
    "objects.inspector:Inspector.glances": "summaries",
    "old_stores:StoreProtocol.kind": "name",
    "recovery": "restore",
    "recovery.datadir": "restore.data_directory",
    "recovery.datadir:Identity": "restore.data_directory:MemberConfig",
    "recovery.datadir:Layout": "restore.data_directory:DataDirectoryLayout",
    "recovery.drill_process": "drills.child_process",
    "recovery.drill_process:Job": "drills.child_process:DrillJob",
    "recovery.drill_process:examine_aside": "drills.child_process:verify_in_subprocess",
    "recovery.drill_process:examine_here": "drills.child_process:verify_in_this_process",
    "recovery.finishing": "restore.revision_bump",
    "recovery.identities": "restore.decryption",
    "recovery.identities:MAGICS": "core.age:AGE_MAGICS",
    "recovery.journal_drill": "drills.verify_journal",
    "recovery.journal_drill:Expected": "drills.verify_journal:JournalTarget",
    "recovery.journal_drill:examine_journal": "drills.verify_journal:verify_journal",
    "recovery.journal_drill:location_of": "drills.verify_journal:journal_location",
    "recovery.loading": "restore.loading",
    "recovery.loading:Loaded": "restore.loading:LoadedSnapshot",
    "recovery.loading:load_first_sound": "restore.loading:load_first_intact",
    "recovery.objects": "objects",
    "recovery.objects.at_rest": "objects.encryption_at_rest",
    "recovery.objects.at_rest:AtRest": "objects.encryption_at_rest:AtRestDecryptor",
    "recovery.objects.history": "objects.history",
    "recovery.objects.history:Change": "objects.history:ObjectChange",
    "recovery.objects.history:Departure": "objects.undelete.deletions:ObjectDeletion",
    "recovery.objects.history:T": "objects.contents:T",
    "recovery.objects.history:Version": "objects.contents:ObjectVersion",
    "recovery.objects.history:departures": "objects.undelete.deletions:deletions",
    "recovery.objects.history:despite_damage": "restore.journal_reader:skipping_damaged_segments",
    "recovery.objects.undelete": "objects.undelete.undeleter",
    "recovery.objects.undelete:Step": "objects.undelete.report:UndeleteStep",
    "recovery.objects.undelete:Undeletion": "objects.undelete.report:UndeleteResult",
    "recovery.objects.views": "objects.contents",
    "recovery.objects.views:Glance": "objects.contents:ObjectSummary",
    "recovery.objects.views:Group": "objects.contents:InventoryGroup",
    "recovery.objects.views:Inventory": "objects.contents:ObjectInventory",
    "recovery.objects.views:view": "objects.contents:objects_at",
    "recovery.outputs": "restore.output_files",
    "recovery.outputs:Draft": "restore.output_files:DraftFile",
    "recovery.outputs:draft_in": "restore.output_files:open_draft_file",
    "recovery.points": "restore.point_in_time",
    "recovery.points:Journal": "restore.point_in_time:JournalReader",
    "recovery.rescue": "restore.rescue",
    "recovery.rescue:Rescued": "restore.rescue:RescueResult",
    "recovery.restore": "restore.restorer",
    "recovery.restore:Choices": "restore.restorer:RestoreOptions",
    "recovery.restore:Written": "restore.restorer:RestoreResult",
    "recovery.safeguard": "restore.holds",
    "recovery.safeguard:hold_for_second_thoughts": "restore.holds:hold_after_restore",
    "recovery.sources": "restore.sources",
    "recovery.sources:LATEST": "restore.find:LATEST",
    "recovery.sources:Source": "restore.sources:RestoreSource",
    "recovery.sources:find": "restore.find:find",
    "recovery.steps": "recover.steps",
    "recovery.temporary": "restore.temporary_etcd",
    "recovery.temporary.arguments": "restore.temporary_etcd.arguments",
    "recovery.temporary.server": "restore.temporary_etcd.server",
    "recovery.temporary.tools": "restore.temporary_etcd.programs",
    "recovery.temporary.tools:last_words": "restore.temporary_etcd.programs:last_error_line",
    "recovery.temporary.workspace": "restore.temporary_etcd.workspace",
    "recovery.toolkit": "restore.config",
    "recovery.toolkit:Toolkit": "restore.config:RestoreConfig",
    "recovery.unpack": "restore.unpack",
    "recovery.unzip": "restore.decompression",
    "recovery.unzip:MAGIC": "restore.decompression:ZIP_MAGIC",
    "recovery.verify": "drills.verify",
    "recovery.verify:Finding": "drills.verify:VerifyResult",
    "recovery.verify:booted": "drills.verify:boot_etcd",
    "recovery.verify:examine": "drills.verify:verify_copy",
    "repository.storage:LocalStore.kind": "name",
    "repository.storage:S3Store.kind": "name",
    "repository.storage:Storage.listing": "status.listing:list_snapshots",
    "repository.storage:Storage.policies": "old_stores:policies",
    "rig.etcd:EtcdCluster": "rig.etcd:LoopbackEtcd",
    "rig.instance:ApiClient": "rig.instance:BlockingApiClient",
    "rig.member:Member": "rig.member:EtcdProcess",
    "rig.network:Reply": "rig.network:HttpReply",
    "rig.scenario:Copy": "rig.scenario:ObservedCopy",
    "rig.scenario:PATIENCE": "rig.scenario:WAIT_SECONDS",
    "runtime": "core",
    "runtime.feed": "core.threads",
    "runtime.feed:Feed": "core.threads:ChunkReader",
    "runtime.files": "core.files",
    "runtime.handover": "core.threads",
    "runtime.interrupts": "core.tasks",
    "runtime.logs": "core.logs",
    "runtime.memory": "core.memory",
    "runtime.space": "core.files",
    "runtime.space:spare_memory": "core.memory:spare_memory",
    "runtime.tasks": "core.tasks",
    "runtime.threads": "core.threads",
    "runtime.threads:Relay": "core.threads:BackgroundWriter",
    "service": "app",
    "service.check": "status.check",
    "service.check:run_checks": "api.checks:run_checks",
    "service.check.built_in": "status.check.server_settings",
    "service.check.disk": "status.check.disk",
    "service.check.findings": "status.check.findings",
    "service.check.findings:PATIENCE_SECONDS": "status.check.findings:CHECK_TIMEOUT_SECONDS",
    "service.check.findings:Status": "status.check.findings:FindingStatus",
    "service.check.findings:size_text": "core.readable:readable_size",
    "service.check.kubernetes": "status.check.kubernetes",
    "service.check.members": "status.check.members",
    "service.check.members:PEERS": "api.checks:PEERS",
    "service.check.members:check_peers": "api.checks:check_peers",
    "service.check.s3": "status.check.s3",
    "service.check.s3:Step": "status.check.s3:ProbeRequest",
    "service.check.s3:VERBS": "status.check.s3:REQUIREMENTS",
    "service.check.s3:Verb": "status.check.s3:Requirement",
    "service.check.schedule": "status.check.schedule",
    "service.check.schedule:History": "status.check.schedule:KeptHistory",
    "service.check.serving": "api.checks",
    "service.check.tools": "status.check.tools",
    "service.client": "api.client",
    "service.cluster_settings": "app.cluster_settings",
    "service.cluster_settings:PATIENCE_SECONDS": "app.cluster_settings:API_TIMEOUT_SECONDS",
    "service.core": "app.coordinator",
    "service.core:open_coordinator": "api.in_process:open_coordinator",
    "service.credentials": "api.access",
    "service.dispatch": "api.dispatch",
    "service.drills": "drills.service",
    "service.heartbeat": "status.heartbeat",
    "service.history": "backup.round_log",
    "service.history:Entry": "backup.round_log:RoundLogEntry",
    "service.history:History": "backup.round_log:RoundLog",
    "service.inspecting": "objects.inspector",
    "service.inspecting:Point": "objects.inspector:RecoveryPoint",
    "service.journal": "journal.service",
    "service.journal:TIDY_SECONDS": "core.timeouts:Timeouts.journal_maintenance",
    "service.keeper": "retention.service",
    "service.keeper:Keeper": "retention.service:RetentionService",
    "service.metrics": "status.metrics",
    "service.operations": "api.dispatch",
    "service.operations:Keeping": "retention.models:RetentionOperations",
    "service.own_copies": "drills.service",
    "service.peers": "api.peers",
    "service.presence": "app.service_lock",
    "service.rotation": "app.settings_reload",
    "service.rotation:Rotation": "app.settings_reload:SettingsReloader",
    "service.rounds": "backup.round_manager",
    "service.rounds:Rounds": "backup.round_manager:RoundManager",
    "service.rounds:Run": "backup.rounds:RoundRunner",
    "service.scheduler": "core.scheduler",
    "service.status": "status.service",
    "service.status:PATIENCE_SECONDS": "core.timeouts:Timeouts.status",
    "service.status:current_status": "status.service:StatusService.current",
    "service.storage": "repository.storage",
    "service.unattended": "app.background_jobs",
    "service.unattended:unattended": "app.background_jobs:background_jobs",
    "service.upkeep": "app.maintenance",
    "service.upkeep:chores": "app.background_jobs:periodic_jobs",
    "service.upkeep:repeat": "core.tasks:repeat",
    "service.verifying": "drills.on_demand",
    "service.verifying:verify_snapshot": "api.verify:verify_snapshot",
    "snapfile": "datastores.bbolt",
    "snapfile.compacting": "datastores.bbolt.edits",
    "snapfile.mvcc": "datastores.bbolt.mvcc",
    "snapfile.pages": "datastores.bbolt.pages",
    "snapfile.reader": "datastores.bbolt.reader",
    "snapfile.reader:Bucket": "datastores.bbolt.reader:BoltBucket",
    "snapfile.restoring": "datastores.bbolt.edits",
    "snapfile.rolling": "datastores.bbolt.edits",
    "snapfile.rolling:Roll": "datastores.bbolt.edits:RollForward",
    "snapfile.survey": "datastores.bbolt.check",
    "snapfile.survey:survey": "datastores.bbolt.check:check_database",
    "snapfile.writer": "datastores.bbolt.writer",
    "snapfile.writer:Writer": "datastores.bbolt.writer:BoltWriter",
    "stores": "backends",
    "stores.base": "repository.repository",
    "stores.base:Blobs": "old_stores:BlobsProtocol",
    "stores.base:Notes": "old_stores:NotesProtocol",
    "stores.base:Store": "old_stores:StoreProtocol",
    "stores.disk_errors": "core.disks",
    "stores.disk_errors:explained": "core.disks:explain_disk_errors",
    "stores.local": "repository.storage",
    "stores.local_blobs": "old_stores",
    "stores.local_files": "backends.directory",
    "stores.local_files:CopyFiles": "old_stores:CopyFiles",
    "stores.local_notes": "old_stores",
    "stores.naming": "repository.copies",
    "stores.naming:SIDECAR_DIRECTORY": "core.names:METADATA_DIRECTORY",
    "stores.noted": "repository.notes",
    "stores.noted:hold_on": "retention.holds:hold_on",
    "stores.s3": "backends.s3",
    "stores.s3:S3Store": "repository.storage:S3Store",
    "stores.s3.blobs": "old_stores",
    "stores.s3.bodies": "backends.s3.transport",
    "stores.s3.bodies:CHUNK": "backends.spool:CHUNK",
    "stores.s3.bucket": "backends.s3.bucket",
    "stores.s3.bucket:ATTEMPTS": "backends.retries:ATTEMPTS",
    "stores.s3.bucket:Bucket": "backends.s3.backend:S3Backend",
    "stores.s3.cache": "repository.cache",
    "stores.s3.cache:Entry": "repository.cache:CacheEntry",
    "stores.s3.cache:FILE_NAME": "old_stores:CACHE_FILE_NAME",
    "stores.s3.claim": "repository.claim",
    "stores.s3.client": "backends.s3.client",
    "stores.s3.errors": "backends.s3.errors",
    "stores.s3.errors:DeniedError": "backends.errors:DeniedError",
    "stores.s3.errors:ExistsError": "backends.errors:ExistsError",
    "stores.s3.errors:UploadGoneError": "backends.errors:UploadGoneError",
    "stores.s3.listing": "repository.repository",
    "stores.s3.listing:Children": "backends.backend:Children",
    "stores.s3.listing:children": "old_stores:children",
    "stores.s3.notes": "old_stores",
    "stores.s3.objects": "repository.objects",
    "stores.s3.objects:Head": "backends.backend:ObjectInfo",
    "stores.s3.objects:MARKER": "core.names:MARKER",
    "stores.s3.objects:Objects": "old_stores:S3Objects",
    "stores.s3.objects:etag_of": "backends.s3.bucket:etag_of",
    "stores.s3.options": "backends.s3.endpoint",
    "stores.s3.probe": "backends.s3.probe",
    "stores.s3.remains": "repository.repository",
    "stores.s3.remains:clear_remains": "repository.repository:clear_leftovers_of",
    "stores.s3.remains:sweep": "repository.repository:clear_old_leftovers",
    "stores.s3.store": "repository.storage",
    "stores.s3.transport": "backends.s3.transport",
    "stores.s3.upload": "backends.s3.upload",
    "stores.s3.upload:Upload": "old_stores:Upload",
    "stores.sidecar_files": "old_stores",
    "stores.spool": "backends.spool",
    "stores.spool_files": "backends.spool",
    "web": "api",
    "web.access": "api.access",
    "web.access:OPEN_PATHS": "api.routes:OPEN_PATHS",
    "web.openapi": "api.openapi",
    "web.openapi:OPERATIONS": "api.routes:ROUTES",
    "web.openapi:Operation": "api.routes:ApiRoute",
    "web.openapi:PartialList": "api.routes:PartialList",
    "web.openapi:Reply": "api.routes:Reply",
    "web.openapi:RoundQuery": "api.routes:RoundQuery",
    "web.openapi:SaveHeaders": "api.routes:SaveHeaders",
    "web.openapi:SnapshotList": "api.routes:SnapshotList",
    "web.page": "api.page",
    "web.parsing": "api.handlers",
    "web.parsing:MAX_KEY_LENGTH": "api.routes:MAX_KEY_LENGTH",
    "web.parsing:MAX_WAIT_SECONDS": "api.routes:MAX_WAIT_SECONDS",
    "web.plot": "api.page_plots",
    "web.problems": "api.middleware",
    "web.problems:MAX_BODY_BYTES": "api.routes:MAX_BODY_BYTES",
    "web.problems:PROBLEM_TYPE": "api.routes:PROBLEM_TYPE",
    "web.problems:Problem": "api.routes:Problem",
    "web.problems:problem_document": "api.routes:problem_document",
    "web.routes": "api.handlers",
    "web.routes:COORDINATOR": "api.handlers:PARTS",
    "web.routes:routes": "api.handlers:HANDLERS",
    "web.server": "api.server",
}

_PREFIX = "coordinator."
_AFFECTED = {_PREFIX + row.partition(":")[0] for row in OLD_NAMES}


def install() -> None:
    """Make the import system consult `OLD_NAMES`. No other module's import changes."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        if name not in _AFFECTED:
            return None
        if name.removeprefix(_PREFIX) in OLD_NAMES:
            is_package = any(other.startswith(f"{name}.") for other in _AFFECTED)
            return ModuleSpec(name, _Loader(name, __file__), is_package=is_package)
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """Loads a module that has rows in the table, and adds the old names to it."""

    def get_code(self, fullname: str) -> CodeType | None:
        """Give a moved module's present code, which is what `python -m old.module` runs."""
        if new := OLD_NAMES.get(fullname.removeprefix(_PREFIX)):
            return compile(
                f"import runpy; runpy.run_module({_PREFIX + new!r}, None, __name__, True)", "", "exec"
            )
        return super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        old = self.name.removeprefix(_PREFIX)
        rows = {row.partition(":")[2]: new for row, new in OLD_NAMES.items() if row.startswith(f"{old}:")}
        if old not in OLD_NAMES:
            super().exec_module(module)
        else:
            successor = vars(_resolve(OLD_NAMES[old])) if OLD_NAMES[old] else {}
            kept = (name for name in successor if name[0] != "_" and f"{self.name}.{name}" not in _AFFECTED)
            rows = {name: f"{OLD_NAMES[old]}:{name}" for name in kept} | rows
            if successor and not hasattr(module, "__path__"):  # A package's modules went separate ways.
                _warn(old, OLD_NAMES[old])
        vars(module)["__all__"] = [name for name in vars(module) | rows if name[0] != "_" and "." not in name]
        vars(module)["__getattr__"] = partial(_old_name, old, rows)
        for row in (row for row in rows if "." in row):
            owner, member = row.split(".")
            setattr(getattr(module, owner), member, _OldMember(f"{old}:{row}", rows[row]))


class _OldMember:
    """Stands in a class for a method or attribute that was renamed."""

    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new

    def __get__(self, instance: object, owner: type) -> object:
        if ":" in self._new:
            _warn(self._old, self._new)
            return _resolve(self._new).__get__(instance, owner)  # type: ignore[attr-defined]
        warnings.warn(f"{_dotted(self._old)} is now named {self._new}", DeprecationWarning, stacklevel=2)
        return getattr(owner, self._new, self) if instance is None else attrgetter(self._new)(instance)


def _old_name(module: str, rows: dict[str, str], name: str) -> object:
    if name not in rows:
        raise AttributeError(f"module {_PREFIX + module!r} has no attribute {name!r}")
    if f"{module}:{name}" in OLD_NAMES:
        _warn(f"{module}:{name}", rows[name])
    else:  # The same text as at the import, so that Python shows it once.
        _warn(module, OLD_NAMES[module])
    return _resolve(rows[name])


def _resolve(target: str) -> object:
    module, _, name = target.partition(":")
    found = importlib.import_module(_PREFIX + module)
    return attrgetter(name)(found) if name else found


def _warn(old: str, new: str) -> None:
    warnings.warn(f"{_dotted(old)} has moved to {_dotted(new)}", DeprecationWarning, stacklevel=3)


def _dotted(row: str) -> str:
    return _PREFIX + row.replace(":", ".")

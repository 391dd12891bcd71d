"""Refuses, each in one line, what cannot be done with the cluster's datastore or its settings."""

from collections.abc import Mapping

from coordinator.config.problems import Part, SettingProblem
from coordinator.config.settings import Configuration, Settings
from coordinator.core.errors import UsageError
from coordinator.core.names import DatastoreKind
from coordinator.datastores.kinds import TRAITS

# What works only on etcd, and what to do in its place.
_ONLY_FOR_ETCD = {
    "the journal": "set journal to false, and shorten etcd-snapshot-schedule-cron to lose less in a restore",
    "defrag": "SQLite reuses its free pages and has no quota, so leave defrag-schedule-cron off",
    "rescue": "run 'coordinator save', which reads the database even while k3s is stopped",
}
# The commands that refuse to run when a setting for that part is unusable. Without the right etcd or the
# right directory, they would save or delete the wrong thing.
_STOPPED_COMMANDS: Mapping[Part | None, tuple[str, ...]] = {
    "saves": ("save", "serve", "prune", "defrag"),
    "directory": ("save", "serve", "prune", "delete", "defrag"),
}


def require_etcd(feature: str, datastore: DatastoreKind) -> None:
    """Raise `UsageError` unless the datastore is etcd. `feature` is a key of `_ONLY_FOR_ETCD`."""
    if not (traits := TRAITS[datastore]).has_members:
        cause = f"{feature} works only on etcd, and this cluster keeps its data in {traits.title}"
        raise UsageError(cause, _ONLY_FOR_ETCD[feature])


def refuse_unsupported(configuration: Configuration, command: str) -> None:
    """Raise `UsageError` if the command cannot work on this datastore. One that only reads always can."""
    settings, cluster = configuration.settings, configuration.cluster
    if command in ("save", "serve", "check", "defrag") and cluster and cluster.no_etcd:
        raise UsageError(cluster.no_etcd)
    if command in ("serve", "check") and settings.journal:
        require_etcd("the journal", settings.datastore)
    if command == "defrag" or (command in ("serve", "check") and settings.defrag_schedule):
        require_etcd("defrag", settings.datastore)


def fatal_problem(settings: Settings, command: str) -> SettingProblem | None:
    """Return the first of the cluster's unusable settings with which the command cannot run."""
    return next((p for p in settings.problems if command in _STOPPED_COMMANDS.get(p.stops, ())), None)

"""Loads the settings from all their sources, and checks them as a whole.

`load` collects the flags, the variables and the settings file. `Sources.resolve` lays those over the
configuration of the k3s or RKE2 server, and validates the result as `Settings`.
"""

import difflib
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr, ValidationError, ValidationInfo, model_validator

from coordinator.config import destination_rules
from coordinator.config.addresses import RemoteOptions
from coordinator.config.destination_entries import parse_destinations
from coordinator.config.destinations import Destination
from coordinator.config.directory import LocalSnapshots, unlisted_beside
from coordinator.config.fields import SETTING_NAMES, Fields, schedule_of
from coordinator.config.layers import S3_KEYS, Layer, RawValue, apply_layer
from coordinator.config.model import validation_messages
from coordinator.config.problems import SettingProblem
from coordinator.config.repositories import LOCAL, S3, Policy, RepositoryConfig, StoreName
from coordinator.config.s3 import S3Options, settings_in_url
from coordinator.config.server.discovery import find_installation, in_cluster
from coordinator.config.server.fallbacks import with_fallbacks
from coordinator.config.server.s3 import secret_layer
from coordinator.config.server.settings import ClusterSettings, NodeArgs, read_cluster
from coordinator.config.values import split_address
from coordinator.config.yamlfile import read_settings_file
from coordinator.core.cron import Schedule
from coordinator.core.errors import UsageError, WarningText
from coordinator.core.names import DatastoreKind, folder_of

# A user who sets one of these expects uploads, so it is an error to have no bucket.
_IMPLY_S3 = frozenset(
    f"etcd_s3_{name}"
    for name in ("endpoint", "folder", "access_key", "access_key_file", "secret_key", "secret_key_file")
)

VARIABLE_PREFIX = "COORDINATOR_"
CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"
_CLUSTER_CONFIG_HINT = "(to do without the cluster's own settings, set cluster-config to off)"


class Settings(Fields):
    """The validated settings, with the values that are derived from them. Get one from `load`."""

    _sources: "Sources" = PrivateAttr()
    _awaits_secret: bool = PrivateAttr(False)
    _problems: tuple[SettingProblem, ...] = PrivateAttr(())

    @property
    def sources(self) -> "Sources":
        """The inputs from which these settings were built.

        Call `resolve` on the result to pick up changes in the files of the k3s or RKE2 server.
        """
        return self._sources

    @property
    def problems(self) -> tuple[SettingProblem, ...]:
        """The values in the server's configuration that could not be used."""
        return self._problems

    @property
    def node(self) -> str:
        return self.node_name or socket.gethostname().lower()

    @property
    def server_directory(self) -> Path:
        return (self.data_dir or Path("/var/lib/rancher", self.distribution)) / "server"

    @property
    def snapshot_directory(self) -> Path:
        return self.etcd_snapshot_dir or self.server_directory / "db" / "snapshots"

    @property
    def state_directory(self) -> Path:
        return self.state_dir or self.snapshot_directory.parent / ".coordinator"

    @property
    def datastore(self) -> DatastoreKind:
        return "sqlite" if self.sqlite_file else "etcd"

    @property
    def etcd_urls(self) -> tuple[str, ...]:
        scheme = "https" if self.etcd_cacert or self.etcd_cert else "http"
        return tuple(url if "://" in url else f"{scheme}://{url}" for url in self.etcd_endpoints)

    @property
    def schedule(self) -> Schedule | None:
        return schedule_of(self.etcd_snapshot_schedule_cron)

    @property
    def schedule_is_unusable(self) -> bool:
        """Whether `schedule` is None because the k3s or RKE2 server's is unusable, and not by choice."""
        return any(problem.stops == "schedule" for problem in self._problems)

    @property
    def drill_schedule(self) -> Schedule | None:
        return schedule_of(self.drill_schedule_cron)

    @property
    def defrag_schedule(self) -> Schedule | None:
        return schedule_of(self.defrag_schedule_cron)

    @property
    def cluster_title(self) -> str:
        """The name by which people know the cluster: cluster-name, its S3 folder or bucket, or the node."""
        place = (self.etcd_s3_folder.strip("/") or self.etcd_s3_bucket) if self.uses_s3 else ""
        return self.cluster_name or place or self.node

    @property
    def has_credentials(self) -> bool:
        """Whether there are credentials for the Kubernetes API."""
        return self.kubeconfig is not None or in_cluster()

    @property
    def has_catalog(self) -> bool:
        """Whether copies are recorded in Kubernetes."""
        return self.catalog != "off" and self.has_credentials

    @property
    def listens_on_loopback(self) -> bool:
        host, _ = split_address(self.api_listen)
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @property
    def uses_s3(self) -> bool:
        has_bucket = bool(self.etcd_s3_bucket or self.etcd_s3_config_secret)
        return has_bucket if self.etcd_s3 is None else self.etcd_s3

    @property
    def uses_s3_secret(self) -> bool:
        return self.uses_s3 and bool(self.etcd_s3_config_secret)

    @property
    def destination_secrets(self) -> list[str]:
        """The names of the Secrets in kube-system from which destinations take their S3 settings."""
        return sorted({one.etcd_s3_config_secret for one in self.destinations} - {""})

    def with_destination_secrets(self, secrets: Mapping[str, Mapping[str, str]]) -> Self:
        """Return these settings with each destination completed from its Secret, if `secrets` has that.

        A destination that cannot be used, as for lack of its Secret, is marked so, and stops nothing else.
        """
        s3 = self if self.uses_s3 and self.knows_s3_place else None
        completed = destination_rules.completed(self.destinations, secrets, s3, self._sources.environment)
        settings = self.model_copy(update={"destinations": completed})
        settings._sources = replace(self._sources, destination_secrets=secrets)
        return settings

    @property
    def knows_s3_place(self) -> bool:
        """Whether the `etcd-s3-*` settings are complete and usable, so that they say where `s3` is."""
        return not self._awaits_secret and not any(problem.stops == "s3" for problem in self._problems)

    def retention(self, store: StoreName) -> Policy:
        """Return the retention policy of the named store."""
        own = self.etcd_s3_retention if store == "s3" else None
        rounds = self.etcd_snapshot_retention if own is None else own
        policy = Policy(rounds, self.keep_hourly, self.keep_daily, self.keep_weekly, self.keep_monthly)
        destination = self.destination(store)
        return destination.policy(policy) if destination else policy

    def destination_options(self, destination: Destination) -> RemoteOptions:
        """Return the options for a destination's backend. Blocking, since keys are read from their files."""
        return destination.options(
            self.state_directory, LocalSnapshots(self.snapshot_directory, self.disk_reserve)
        )

    def destination(self, store: StoreName) -> Destination | None:
        """Return the entry of `destinations` with this name, if there is one."""
        return next((one for one in self.destinations if one.name == store), None)

    @property
    def repositories(self) -> list[RepositoryConfig]:
        """The repositories that these settings declare, the local one first."""
        built_in = map(self.repository, (LOCAL, S3) if self.uses_s3 else (LOCAL,))
        return [
            *built_in,
            *(one.repository(self.repository(LOCAL).retention, self.encrypt_to) for one in self.destinations),
        ]

    def repository(self, default: RepositoryConfig) -> RepositoryConfig:
        """Return `default`, which is `repositories.LOCAL` or `repositories.S3`, with these settings applied.

        It gets its retention policy. Only a shared repository gets the age recipients of encrypt-to, and the
        settings etcd-s3-append-only and etcd-s3-lock-for.
        """
        config = replace(default, retention=self.retention(default.name))
        if not default.shared:
            return config
        append_only, lock_for = self.etcd_s3_append_only, self.etcd_s3_lock_for
        return replace(config, recipients=self.encrypt_to, append_only=append_only, lock_for=lock_for)

    def s3_options(self) -> S3Options:
        """Return the options of the S3 store. Blocking, since the keys are read from their files."""
        unusable = next((WarningText(p.text, p.remedy) for p in self._problems if p.stops == "s3"), "")
        if self._awaits_secret and not unusable:
            unusable = WarningText(
                f"the S3 settings are in Secret kube-system/{self.etcd_s3_config_secret}, which could not be "
                "read",
                "give etcd-s3-endpoint, etcd-s3-bucket, etcd-s3-folder and the keys yourself",
            )
        return self.read_s3_options(unusable)

    @model_validator(mode="after")
    def _check_combinations(self, info: ValidationInfo) -> Self:
        self._problems = tuple(info.context or ())
        s3_is_stopped = any(problem.stops == "s3" for problem in self._problems)
        if self.uses_s3 and not (self.etcd_s3_bucket or self.etcd_s3_config_secret or s3_is_stopped):
            raise UsageError("etcd-s3 is on, but there is no bucket", "set etcd-s3-bucket")
        if self.etcd_s3 is None and not self.uses_s3 and (s3_settings := self.model_fields_set & _IMPLY_S3):
            raise UsageError(
                f"{min(s3_settings).replace('_', '-')} is set, but with no bucket nothing is uploaded",
                "set etcd-s3-bucket, or etcd-s3: false",
            )
        self.check_s3_combinations()
        if self.scope == "node" and not (self.api_token.get_secret_value() or self.api_token_file):
            raise UsageError(
                "with scope node, instances call each other", "give them all one api-token or api-token-file"
            )
        if self.encrypt_to and self.etcd_s3 is None and not (self.uses_s3 or self.destinations):
            raise UsageError(
                "encrypt-to applies to remote copies alone, and there is no bucket",
                "set etcd-s3-bucket or destinations",
            )
        self._check_outside_snapshot_directory("drill-dir", self.drill_dir)
        if self.journal_interval.total_seconds() < 0.1:
            raise UsageError(
                "journal-interval is below 100ms, and each interval costs a request", "use 1s or more"
            )
        if bool(self.etcd_cert) != bool(self.etcd_key):
            raise UsageError("give both etcd-cert and etcd-key, or neither")
        if bool(self.api_tls_cert) != bool(self.api_tls_key):
            raise UsageError("give both api-tls-cert and api-tls-key, or neither")
        self._check_outside_snapshot_directory("state-dir", self.state_directory)
        destination_rules.check_directories(self.destinations, self.snapshot_directory, self.state_directory)
        return self

    def _check_outside_snapshot_directory(self, setting: str, path: Path | None) -> None:
        if path and path.is_relative_to(self.snapshot_directory):
            cause = f"{setting} is inside etcd-snapshot-dir, where k3s takes any file for a snapshot"
            raise UsageError(cause, "move it")
        if path and path.is_relative_to(unlisted := unlisted_beside(self.snapshot_directory)):
            raise UsageError(f"{setting} is inside {unlisted}, which is for copies of SQLite", "move it")


@dataclass(frozen=True)
class Configuration:
    """The result of loading: the settings, the origin of each, and what was learned about the server."""

    settings: Settings
    given: Layer  # Each setting that is not at its default, as written, with its origin.
    cluster: ClusterSettings | None = None  # None if no k3s or RKE2 server was found.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sources:
    """The inputs from which settings are resolved.

    In order of precedence: `own` (flags, variables and the settings file), the S3 config Secret, and then the
    server's flags, files and variables. `node_args` and the Secrets come from the Kubernetes API, so they are
    filled in after a first `resolve`.
    """

    own: Layer
    environment: Mapping[str, str] = field(repr=False)
    node_args: NodeArgs | None = None
    s3_secret: Mapping[str, str] | None = field(default=None, repr=False)
    emptied: frozenset[str] = frozenset()  # S3 settings given as empty, which no lower source may fill.
    destination_secrets: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)  # By name.

    def resolve(self) -> Configuration:
        """Merge and validate the sources, or raise `UsageError`.

        Blocking, since it reads the server's files.
        """
        if "sqlite-file" in self.own and "etcd-endpoints" in self.own:
            both = (f"{name} ({self.own[name].origin})" for name in ("sqlite-file", "etcd-endpoints"))
            raise UsageError(f"{' and '.join(both)} name two datastores", "remove one")
        cluster, given = self._cluster()
        warnings = list(cluster.warnings if cluster else ())
        named = self.own.get("etcd-s3-config-secret") or given.get("etcd-s3-config-secret")
        if named and self.s3_secret is not None:
            layer, unreadable = secret_layer(named.value, self.s3_secret)
            given |= layer
            warnings += unreadable
            if cluster and cluster.values.get("etcd-s3-config-secret") == named.value:
                theirs = {name: item.value for name, item in layer.items()}
                cluster = replace(cluster, values={**cluster.values, **theirs})
        if any(name.removesuffix("-file") in S3_KEYS[:2] for name in self.own):
            given.pop("etcd-s3-session-token", None)  # It belongs to the keys that ours replace.
        given = {name: item for name, item in given.items() if name not in self.emptied}
        servers_endpoint = given.get("etcd-s3-endpoint")
        apply_layer(given, self.own)
        if cluster and cluster.s3_variables:
            implied = cluster.s3_variables.settings(given, servers_endpoint, self.environment)
            given |= {name: item for name, item in implied.items() if name not in self.emptied}
        given, problems = with_fallbacks(given, self.own)
        problems = [*(cluster.problems if cluster else ()), *problems]
        try:
            settings = _validate(given, problems)
        except UsageError as error:
            raise _with_cluster_config_hint(error) if cluster else error from None
        lacks_bucket = not settings.etcd_s3_bucket and not any(p.stops == "s3" for p in problems)
        if settings.uses_s3_secret and self.s3_secret is not None and lacks_bucket:
            raise UsageError(
                f"Secret kube-system/{settings.etcd_s3_config_secret} has no etcd-s3-bucket", "add it"
            )
        # Without the Secret's endpoint and keys, a request would go to AWS under any identity at hand.
        has_keys = any(name.startswith("etcd-s3-access-key") for name in self.own)
        works_without_secret = bool(settings.etcd_s3_bucket) and (has_keys or "etcd-s3-endpoint" in self.own)
        settings._awaits_secret = (
            settings.uses_s3_secret and self.s3_secret is None and not works_without_secret
        )
        settings._sources = self
        if settings.destinations:
            if settings.uses_s3 and settings.knows_s3_place:
                settings._problems += destination_rules.check_s3_place(settings, given, self.own)
            settings = settings.with_destination_secrets(self.destination_secrets)
            warnings += destination_rules.warnings(settings)
        return Configuration(settings, given, cluster, tuple(warnings))

    def _cluster(self) -> tuple[ClusterSettings | None, dict[str, RawValue]]:
        try:
            if found := find_installation(self.own, self.environment):
                return read_cluster(found, self.own, self.environment, self.node_args)
        except UsageError as error:
            raise _with_cluster_config_hint(error) from error
        return None, {}


def load(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None = None, *, url: str = ""
) -> Configuration:
    """Load the settings, or raise `UsageError`. `config` is the path of the settings file. Blocking.

    Flags override variables, which override the file, which overrides the server's configuration. An empty
    value means the default. `url` is the s3:// URL of a copy that the command is about. Its bucket and folder
    count as flags, unless they are a destination's.
    """
    path = config or environment.get(CONFIG_VARIABLE)
    variables = {name: variable_name(name) for name in SETTING_NAMES}
    given: dict[str, RawValue] = {}
    emptied: set[str] = set()
    for layer in (
        _from_file(Path(path)) if path else {},
        {
            name: RawValue(environment[key], f"${key}")
            for name, key in variables.items()
            if environment.get(key)
        },
        {name: RawValue(value, f"--{name}") for name, value in flags.items()},
    ):
        apply_layer(given, layer)
        emptied |= {name for name in layer if name.startswith("etcd-s3-") and name not in given}
    if url and not _is_in_a_destination(url, given):
        layer = {name: RawValue(value, f"--{name}") for name, value in settings_in_url(url).items()}
        apply_layer(given, layer)
        emptied |= layer.keys() - given.keys()
    return Sources(given, dict(environment), emptied=frozenset(emptied)).resolve()


def variable_name(setting: str) -> str:
    """Return the environment variable for a setting, such as COORDINATOR_ETCD_S3_BUCKET."""
    return VARIABLE_PREFIX + setting.upper().replace("-", "_")


def misspelled_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Map each COORDINATOR_ variable that nearly matches a setting to the name that it resembles.

    Other unknown ones are left out, since Kubernetes adds some for a Service that is named coordinator.
    """
    known = [name.upper().replace("-", "_") for name in (*SETTING_NAMES, "config")]
    names = (key.removeprefix(VARIABLE_PREFIX) for key in environment if key.startswith(VARIABLE_PREFIX))
    return {
        VARIABLE_PREFIX + name: VARIABLE_PREFIX + close[0]
        for name in names
        if name not in known and (close := difflib.get_close_matches(name.upper(), known, 1, 0.75))
    }


def _is_in_a_destination(url: str, given: Layer) -> bool:
    written = given.get("destinations")
    destinations = parse_destinations(written.value, written.origin) if written else ()
    return any(one.url == folder_of(url) for one in destinations)


def _with_cluster_config_hint(error: UsageError) -> UsageError:
    """Append to an error how to run without the server's settings."""
    if error.remedy:
        return UsageError(error.cause, f"{error.remedy} {_CLUSTER_CONFIG_HINT}")
    return UsageError(f"{error.cause} {_CLUSTER_CONFIG_HINT}")


def _from_file(path: Path) -> dict[str, RawValue]:
    values = read_settings_file(path)
    for key in values:
        if key not in SETTING_NAMES:
            close = difflib.get_close_matches(key[:100].lower().replace("_", "-"), SETTING_NAMES, 1)
            hint = f"did you mean {close[0]}?" if close else "see 'coordinator serve --help' for the names"
            # Up to the colon only: with no space after it, YAML takes the value for part of the key.
            raise UsageError(f"{path}: unknown setting {key.partition(':')[0][:60]!r}", hint)
    return {key: RawValue(value, str(path)) for key, value in values.items() if value is not None}


def _validate(given: Layer, problems: Sequence[SettingProblem]) -> Settings:
    values = {name: item.value for name, item in given.items()}
    if written := given.get("destinations"):  # Apart from the rest, since its errors name a line.
        values["destinations"] = parse_destinations(written.value, written.origin)
    try:
        return Settings.model_validate(values, context=problems)
    except ValidationError as invalid:
        lines = []
        for name, message in validation_messages(invalid):
            if not name:
                lines.append(message)
            elif given[name].is_flag:
                lines.append(f"{given[name].origin}: {message}")
            else:
                lines.append(f"{given[name].origin}: {name}: {message}")
        raise UsageError("\n".join(lines)) from None

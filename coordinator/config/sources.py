"""Putting settings together from flags, variables, a file and the cluster's own, with the origin of each."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coordinator.config.cluster import ClusterSettings, NodeArgs, read_cluster
from coordinator.config.fallbacks import with_fallbacks
from coordinator.config.fields import refusals
from coordinator.config.given import S3_KEYS, Given, lay_over
from coordinator.config.host import find_installation
from coordinator.config.problems import SettingProblem
from coordinator.config.s3_secret import secret_layer
from coordinator.config.settings import Settings
from coordinator.config.yamlfile import read_settings_file
from coordinator.core.errors import UsageError

VARIABLE_PREFIX = "COORDINATOR_"
CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"
_WAY_OUT = "(to do without the cluster's own settings, set cluster-config to off)"
SETTING_NAMES = tuple(name.replace("_", "-") for name in Settings.model_fields)


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    given: Mapping[str, Given]
    cluster: ClusterSettings | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sources:
    """From the top: our own settings, the S3 config Secret, the server's flags, files and variables."""

    own: Mapping[str, Given]
    environment: Mapping[str, str] = field(repr=False)
    node_args: NodeArgs | None = None
    s3_secret: Mapping[str, str] | None = field(default=None, repr=False)
    emptied: frozenset[str] = frozenset()  # S3 settings given as empty, which no lower source may fill.

    def resolve(self) -> Configuration:
        """Blocking: it reads the cluster's files."""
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
        lay_over(given, self.own)
        if cluster and cluster.s3_variables:
            implied = cluster.s3_variables.settings(given, servers_endpoint, self.environment)
            given |= {name: item for name, item in implied.items() if name not in self.emptied}
        given, problems = with_fallbacks(given, self.own)
        problems = [*(cluster.problems if cluster else ()), *problems]
        try:
            settings = _validate(given, problems)
        except UsageError as error:
            raise UsageError(f"{error} {_WAY_OUT}" if cluster else str(error)) from None
        lacks_bucket = not settings.etcd_s3_bucket and not any(p.stops == "s3" for p in problems)
        if settings.uses_s3_secret and self.s3_secret is not None and lacks_bucket:
            raise UsageError(
                f"Secret kube-system/{settings.etcd_s3_config_secret} has no etcd-s3-bucket", "add it"
            )
        # Without the Secret's endpoint and keys, a request would go to AWS under any identity at hand.
        has_keys = any(name.startswith("etcd-s3-access-key") for name in self.own)
        stands_alone = bool(settings.etcd_s3_bucket) and (has_keys or "etcd-s3-endpoint" in self.own)
        settings._awaits_secret = settings.uses_s3_secret and self.s3_secret is None and not stands_alone
        settings._sources = self
        return Configuration(settings, given, cluster, tuple(warnings))

    def _cluster(self) -> tuple[ClusterSettings | None, dict[str, Given]]:
        try:
            if found := find_installation(self.own, self.environment):
                return read_cluster(found, self.own, self.environment, self.node_args)
        except UsageError as error:
            raise UsageError(f"{error} {_WAY_OUT}") from None
        return None, {}


def variable_name(setting: str) -> str:
    return VARIABLE_PREFIX + setting.upper().replace("-", "_")


def misspelled_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Near misses and what they resemble. Not every unknown one: a Service named coordinator adds its own."""
    known = [name.upper().replace("-", "_") for name in (*SETTING_NAMES, "config")]
    names = (key.removeprefix(VARIABLE_PREFIX) for key in environment if key.startswith(VARIABLE_PREFIX))
    return {
        VARIABLE_PREFIX + name: VARIABLE_PREFIX + close[0]
        for name in names
        if name not in known and (close := difflib.get_close_matches(name.upper(), known, 1, 0.75))
    }


def load(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: str | None = None
) -> Configuration:
    """Flags beat variables, which beat the file, which beats the cluster's files.

    An empty value means the default.
    """
    path = config or environment.get(CONFIG_VARIABLE)
    variables = {name: variable_name(name) for name in SETTING_NAMES}
    given: dict[str, Given] = {}
    emptied: set[str] = set()
    for layer in (
        _from_file(Path(path)) if path else {},
        {name: Given(environment[key], f"${key}") for name, key in variables.items() if environment.get(key)},
        {name: Given(value, f"--{name}") for name, value in flags.items()},
    ):
        lay_over(given, layer)
        emptied |= {name for name in layer if name.startswith("etcd-s3-") and name not in given}
    return Sources(given, dict(environment), emptied=frozenset(emptied)).resolve()


def _from_file(path: Path) -> dict[str, Given]:
    values = read_settings_file(path)
    for key in values:
        if key not in SETTING_NAMES:
            close = difflib.get_close_matches(key[:100].lower().replace("_", "-"), SETTING_NAMES, 1)
            hint = f"did you mean {close[0]}?" if close else "see 'coordinator serve --help' for the names"
            # Up to the colon only: with no space after it, YAML takes the value for part of the key.
            raise UsageError(f"{path}: unknown setting {key.partition(':')[0][:60]!r}", f"{hint}")
    return {key: Given(value, str(path)) for key, value in values.items() if value is not None}


def _validate(given: Mapping[str, Given], problems: Sequence[SettingProblem]) -> Settings:
    try:
        return Settings.model_validate({name: item.value for name, item in given.items()}, context=problems)
    except ValidationError as invalid:
        lines = []
        for name, message in refusals(invalid):
            if not name:
                lines.append(message)
            elif given[name].is_flag:
                lines.append(f"{given[name].origin}: {message}")
            else:
                lines.append(f"{given[name].origin}: {name}: {message}")
        raise UsageError("\n".join(lines)) from None

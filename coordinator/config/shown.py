"""Formats settings for `coordinator config` and the docs, with secrets hidden."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from coordinator.config.destinations import Destination
from coordinator.config.fields import SETTING_NAMES
from coordinator.config.settings import Configuration, Settings
from coordinator.core.durations import format_duration

HIDDEN = "(hidden)"


def shown_settings(configuration: Configuration) -> list[tuple[str, Any, str]]:
    """Return each setting's name, the value in effect, and its origin."""
    settings = configuration.settings
    secret_argument = re.compile(r"(?i)(token|password|secret)=.*")
    derived = {
        "data-dir": settings.server_directory.parent,
        "node-name": settings.node,
        "state-dir": settings.state_directory,
        "etcd-endpoints": () if settings.sqlite_file else settings.etcd_endpoints,
        "etcd-snapshot-dir": settings.snapshot_directory,
        "etcd-s3": settings.uses_s3,
        "etcd-s3-retention": settings.retention("s3").rounds,
        "destinations": [_shown_destination(settings, one) for one in settings.destinations],
        "etcd-arg": tuple(secret_argument.sub(rf"\1={HIDDEN}", argument) for argument in settings.etcd_arg),
    }
    origins = {name: item.origin for name, item in configuration.given.items()}
    for problem in settings.problems:
        if problem.setting != "token":
            origins[problem.setting] = f"in place of an unusable value from {problem.origin}"
    values = {name: getattr(settings, name.replace("-", "_")) for name in SETTING_NAMES} | derived
    return [(name, as_json(value), origins.get(name, "default")) for name, value in values.items()]


def as_json(value: Any) -> Any:
    """Convert a setting's value to one that JSON can hold. A secret is hidden."""
    if isinstance(value, SecretStr):
        return HIDDEN if value.get_secret_value() else ""
    if isinstance(value, timedelta):
        return format_duration(value)
    if isinstance(value, tuple):
        return list(map(as_json, value))
    return str(value) if isinstance(value, Path) else value


def _shown_destination(settings: Settings, destination: Destination) -> dict[str, Any]:
    """Return the keys that a destination has set, and the rules in effect for it, whether set or not."""
    config = next(config for config in settings.repositories if config.name == destination.name)
    policy = config.retention
    in_effect = {
        "retention": policy.rounds,
        **{f"keep-{period}": getattr(policy, period) for period in ("hourly", "daily", "weekly", "monthly")},
        "encrypt-to": config.recipients,
        "journal": config.journal,
        "append-only": config.append_only,
        "required": config.required,
    }
    own = {
        str(Destination.model_fields[name].alias): value
        for name, value in destination
        if name in destination.model_fields_set and name not in ("etcd_s3_bucket", "etcd_s3_folder")
    }
    values = {"name": destination.name, "url": destination.url} | own | in_effect
    return {key: as_json(value) for key, value in values.items()}


def destination_rows(configuration: Configuration) -> list[tuple[str, Any, str]]:
    """Return a row like those of `shown_settings` for each key of each destination."""
    rows = []
    for destination in configuration.settings.destinations:
        written, completed = destination.as_written.given_keys, destination.given_keys
        origins = dict.fromkeys(completed, f"Secret kube-system/{destination.etcd_s3_config_secret}")
        origins |= dict.fromkeys(written, configuration.given["destinations"].origin)
        rows += [
            (f"destinations[{destination.name}].{key}", value, origins.get(key, "default"))
            for key, value in _shown_destination(configuration.settings, destination).items()
            if key != "name"
        ]
    return rows


def as_text(value: Any) -> str:
    """Format a result of `as_json` as it would be typed on the command line. Destinations show by name."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return ",".join(item["name"] for item in value)
    return ",".join(value) if isinstance(value, list) else "" if value is None else str(value)

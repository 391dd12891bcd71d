"""Checks the k3s or RKE2 server's own settings.

Some of their values may be unusable here, and the server's built-in snapshots may get in the way of ours.
"""

import os

from coordinator.config.s3 import S3Place
from coordinator.config.server.settings import ClusterSettings
from coordinator.config.settings import Configuration, Settings
from coordinator.core.errors import fields_of
from coordinator.core.names import ON_DEMAND_PREFIX
from coordinator.datastores.kinds import TRAITS
from coordinator.status.check.findings import Finding, Subject

SETTINGS = Subject("settings")

_DISABLE = "set 'etcd-disable-snapshots: true' on every etcd server, and restart them one by one"
_SECRET = "etcd-s3-config-secret"


def check_settings(settings: Settings) -> list[Finding]:
    """Report each value in the server's configuration that cannot be used.

    A value fails if it stops a part of the program, and is a warning if a default takes its place.
    """
    return [
        SETTINGS.finding(bad.setting, "failed" if bad.stops else "warning", bad.text, bad.remedy)
        for bad in settings.problems
    ]


def check_built_in(configuration: Configuration, place: S3Place | None) -> list[Finding]:
    """Warn where the server's built-in snapshots would delete our copies or their records.

    `place` is where we upload, or None if we do not.
    """
    settings = configuration.settings
    cluster = configuration.cluster
    subject = Subject(cluster.distribution) if cluster else SETTINGS
    findings = [
        subject.warning("settings", cause, remedy or "see 'coordinator config'")
        for cause, remedy in map(fields_of, configuration.warnings)
    ]
    if not TRAITS[settings.datastore].known_to_k3s:
        return findings
    if cluster is None:
        unread = Subject(settings.distribution).skipped("snapshots", "its settings are not read here")
        return [*findings, unread]
    kind = cluster.distribution
    if not cluster.snapshots_enabled:
        findings.append(subject.ok("snapshots", f"{kind} takes none itself"))
        return findings + _check_folder(configuration, cluster, place)
    findings.append(subject.warning("snapshots", f"{kind} still takes snapshots itself", _DISABLE))
    # The server's retention deletes every name that starts with its prefix.
    theirs = _text(cluster.values.get("etcd-snapshot-name")) or "etcd-snapshot"
    for ours in dict.fromkeys((settings.etcd_snapshot_name, ON_DEMAND_PREFIX)):
        if f"{ours}-".startswith(theirs):
            detail = f"its retention deletes whatever starts with {theirs!r}, as our copies named {ours}-… do"
            remedy = f"change etcd-snapshot-name so that ours do not start with {theirs!r}, or {_DISABLE}"
            findings.append(subject.warning("prefix", detail, remedy))
    directory = _text(cluster.values.get("etcd-snapshot-dir")) or settings.server_directory / "db/snapshots"
    if settings.has_catalog and os.path.normpath(directory) != os.path.normpath(settings.snapshot_directory):
        detail = (
            f"it looks in {directory}, so it removes the records of our local copies, which are elsewhere"
        )
        remedy = f"use the same etcd-snapshot-dir, or {_DISABLE}"
        findings.append(subject.warning("directory", detail, remedy))
    return findings + _check_folder(configuration, cluster, place)


def _check_folder(
    configuration: Configuration, cluster: ClusterSettings, place: S3Place | None
) -> list[Finding]:
    """Check that the server is set to the bucket and folder that we upload to."""
    subject, values = Subject(cluster.distribution), cluster.values
    if secret := _text(values.get(_SECRET)):
        content = configuration.settings.sources.s3_secret
        if content is None or secret != configuration.settings.etcd_s3_config_secret:
            return [subject.skipped("s3 folder", f"it is named in Secret {secret}, which was not read")]
        values = content
    if not (bucket := _text(values.get("etcd-s3-bucket"))):
        return []
    theirs = _url(bucket, _text(values.get("etcd-s3-folder")))
    if place is None:
        detail = f"{cluster.distribution} is set to {theirs}, but this program uploads nothing"
        return [subject.warning("s3 folder", detail, "turn etcd-s3 on here too")]
    if theirs == (ours := _url(place.bucket, place.folder)):
        return [subject.ok("s3 folder", f"both use {ours}")]
    harm = "restores from the wrong place"
    if cluster.snapshots_enabled:
        harm = "keeps removing the records of our copies"
    detail = f"{cluster.distribution} is set to {theirs}, not {ours}, so it {harm}"
    return [subject.warning("s3 folder", detail, "give both the same etcd-s3-bucket and etcd-s3-folder")]


def _url(bucket: str, folder: str) -> str:
    parts = f"{bucket.removeprefix('s3://')}/{folder}".split("/")
    return "s3://" + "/".join(part for part in parts if part not in ("", "."))


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()

"""The warnings about k3s's built-in snapshots, where they get in the way of ours."""

from dataclasses import replace

import pytest
import yaml

from coordinator.status.check.server_settings import check_built_in
from tests.support.checks import configured, having

OFF = {"etcd-disable-snapshots": True}
S3 = {"etcd-s3": True, "etcd-s3-bucket": "b", "etcd-s3-folder": "/prod/"}


def k3s_with(tmp_path, theirs, ours):
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump(theirs | {"data-dir": str(tmp_path)}))
    return configured({"cluster-config": config, "distribution": "k3s"} | ours)


def warnings(configuration):
    settings = configuration.settings
    findings = check_built_in(configuration, settings.s3_options().place if settings.uses_s3 else None)
    return {finding.check for finding in having(findings, "warning").values()}


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        (OFF | S3, {}, set()),
        (S3, {}, {"snapshots"}),
        ({}, {"etcd-snapshot-name": "etcd-snapshot-ours"}, {"snapshots", "prefix"}),
        ({"etcd-snapshot-name": "on"}, {}, {"snapshots", "prefix"}),
        (OFF, {"etcd-snapshot-name": "etcd-snapshot"}, set()),
        ({}, {"etcd-snapshot-dir": "/elsewhere", "kubeconfig": "/unread"}, {"snapshots", "directory"}),
        ({}, {"kubeconfig": "/unread"}, {"snapshots"}),
        (OFF | S3, {"etcd-s3-folder": "prod2"}, {"s3 folder"}),
        (S3, {"etcd-s3-bucket": "other"}, {"snapshots", "s3 folder"}),
        (OFF | S3, {"etcd-s3": False}, {"s3 folder"}),
        (OFF | S3 | {"etcd-s3": False}, {"etcd-s3-bucket": "other"}, set()),
    ],
)
def test_what_gets_in_our_way_is_warned_of(tmp_path, theirs, ours, expected):
    assert warnings(k3s_with(tmp_path, theirs, ours)) == expected


@pytest.mark.parametrize(("ours", "expected"), [({}, set()), ({"etcd-s3-folder": "other"}, {"s3 folder"})])
def test_the_folder_in_its_secret_is_compared_too(tmp_path, ours, expected):
    sources = k3s_with(
        tmp_path, OFF | {"etcd-s3": True, "etcd-s3-config-secret": "s3"}, ours
    ).settings.sources
    secret = {"etcd-s3-bucket": "b", "etcd-s3-folder": "prod"}
    assert warnings(replace(sources, s3_secret=secret).resolve()) == expected

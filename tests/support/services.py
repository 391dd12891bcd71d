"""Coordinators without an API server, for tests that need only etcd and perhaps S3."""

from coordinator.rig.instance import Instance

NODE = {"scope": "node", "api_token": "shared-token-of-the-nodes"}


def coordinator_on(etcd, directory, s3=None, **overrides):
    """Return an instance for this etcd, not yet started.

    `s3` holds settings; `overrides` have underscores for hyphens.
    """
    settings = {
        **etcd.settings(),
        **(s3 or {}),
        "node-name": "n1",
        "etcd-snapshot-dir": directory / "snapshots",
        "etcd-snapshot-schedule-cron": "off",
        "drill-schedule-cron": "off",
    }
    return Instance(
        directory, settings | {name.replace("_", "-"): value for name, value in overrides.items()}
    )


def node_on(etcd, directory, node, port, **overrides):
    """Return an instance with scope node for this member, which its peers call on `port`."""
    listen = f"{etcd[node].host}:{port}"
    return coordinator_on(etcd, directory / node, node_name=node, api_listen=listen, **NODE, **overrides)


def local_only(etcd, directory):
    """Return the fewest settings that save this etcd to a directory."""
    return {**etcd.settings(), "etcd-snapshot-dir": directory / "snapshots", "node-name": "n1"}


def s3_behind(proxy, minio):
    """Create a bucket, and return the settings that reach it through the proxy."""
    return minio.settings(minio.create_bucket()) | {"etcd-s3-endpoint": proxy.url}


def local_copies(instance, prefix=""):
    return sorted(path.name for path in instance.settings["etcd-snapshot-dir"].glob(f"{prefix}*"))


def is_put(request):
    return request.method == "PUT"

"""Runs an S3 server for the rig, and inspects its buckets."""

import json
import secrets
import shutil
import ssl
from functools import cached_property
from pathlib import Path
from typing import Any

from coordinator.repository.ledger_entries import PREFIX as LEDGER_PREFIX
from coordinator.rig import binaries
from coordinator.rig.certificates import Authority, Identity
from coordinator.rig.network import Subnet, answers
from coordinator.rig.process import Command, Server


class S3Server(Server):
    """The base class of S3 server processes, with a client and helpers to inspect their buckets."""

    def __init__(self, name: str, directory: Path, host: str, port: int, identity: Identity | None) -> None:
        super().__init__(name, directory / f"{name}.log")
        self.directory = directory
        self.host = self.bind = host
        self.port = port
        self.identity = identity
        self.ca = identity.ca if identity else None
        self.endpoint = f"{host}:{port}"
        self.url = f"{'https' if identity else 'http'}://{self.endpoint}"
        self.access_key = "rig-access-key"
        self.secret_key = secrets.token_hex(16)

    @cached_property
    def client(self) -> Any:
        """A blocking botocore client, with the administrator's keys."""
        return self.client_with({})

    def client_with(self, keys: dict[str, str], service: str = "s3") -> Any:
        """Return a blocking botocore client that uses `keys`, a result of `Minio.keys_with_policy`."""
        import botocore.config
        import botocore.session

        return botocore.session.Session().create_client(
            service,
            region_name="us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=keys.get("etcd-s3-access-key", self.access_key),
            aws_secret_access_key=keys.get("etcd-s3-secret-key", self.secret_key),
            aws_session_token=keys.get("etcd-s3-session-token"),
            verify=str(self.ca) if self.ca else None,
            config=botocore.config.Config(
                s3={"addressing_style": "path"}, proxies={}, connect_timeout=10, read_timeout=30
            ),
        )

    def create_bucket(self, name: str | None = None, *, versioned: bool = False, locked: bool = False) -> str:
        """Create a bucket, and return its name. `locked` enables Object Lock, which implies versioning."""
        name = name or f"snapshots-{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=name, **({"ObjectLockEnabledForBucket": True} if locked else {}))
        if versioned and not locked:
            self.client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
        return name

    def keys(self, bucket: str, prefix: str = "") -> list[str]:
        """Return the keys. The ledger's appear in the background, so they count only if `prefix` names it."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return [key for key in keys if LEDGER_PREFIX in prefix or LEDGER_PREFIX not in key]

    def versions(self, bucket: str, prefix: str = "") -> list[dict[str, Any]]:
        """Return all versions and delete markers, as S3 lists them. A delete marker has no "Size"."""
        pages = self.client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix)
        return [entry for page in pages for entry in page.get("Versions", []) + page.get("DeleteMarkers", [])]

    def read(self, bucket: str, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=bucket, Key=key)["Body"].read())

    def unfinished_uploads(self, bucket: str) -> list[str]:
        """Return the object keys of the bucket's unfinished multipart uploads.

        Without a prefix, MinIO lists the uploads of all its buckets. So each key is confirmed by a second
        listing, with that key as the prefix.
        """

        def listed(prefix: str) -> set[str]:
            answer = self.client.list_multipart_uploads(Bucket=bucket, Prefix=prefix)
            return {upload["Key"] for upload in answer.get("Uploads", [])}

        return sorted(key for key in listed("") if key in listed(key))

    def settings(self, bucket: str, folder: str = "") -> dict[str, Any]:
        """Return the settings with which the coordinator uses this bucket."""
        settings: dict[str, Any] = {
            "etcd-s3": True,
            "etcd-s3-endpoint": self.endpoint,
            "etcd-s3-insecure": self.ca is None,
            "etcd-s3-bucket": bucket,
            "etcd-s3-folder": folder,
            "etcd-s3-access-key": self.access_key,
            "etcd-s3-secret-key": self.secret_key,
        }
        if self.ca:
            settings["etcd-s3-endpoint-ca"] = str(self.ca)
        return settings


class Minio(S3Server):
    """A MinIO process."""

    def __init__(self, directory: Path, host: str, port: int, identity: Identity | None = None) -> None:
        super().__init__("minio", directory, host, port, identity)
        self.data_dir = directory / "data"
        self._subnet: Subnet | None = None

    @classmethod
    def on_loopback(cls, directory: Path, *, tls: bool = False) -> "Minio":
        """Return a MinIO with a loopback address of its own, not yet started."""
        subnet = Subnet()
        identity = Authority(directory / "tls").issue("minio", subnet.host(1)) if tls else None
        minio = cls(directory, subnet.host(1), subnet.port(), identity)
        minio._subnet = subnet
        return minio

    def keys_with_policy(self, policy: dict[str, Any]) -> dict[str, str]:
        """Return the settings for temporary keys that may do only what the IAM `policy` allows."""
        keys = self._sts.assume_role(
            RoleArn="arn:aws:iam::0:role/unused", RoleSessionName="rig", Policy=json.dumps(policy)
        )["Credentials"]
        return {
            "etcd-s3-access-key": keys["AccessKeyId"],
            "etcd-s3-secret-key": keys["SecretAccessKey"],
            "etcd-s3-session-token": keys["SessionToken"],
        }

    @cached_property
    def _sts(self) -> Any:
        return self.client_with({}, "sts")

    def command(self) -> Command:
        self.env |= {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_SCANNER_SPEED": "slowest",  # Or it would walk every bucket of every test each minute.
            "MINIO_CI_CD": "on",  # Accepts the root disk, and reserves no gigabytes of buffers.
        }
        certs = self.directory / "certs"
        for directory in (certs, self.data_dir):
            directory.mkdir(parents=True, exist_ok=True)
        if self.identity:
            shutil.copy(self.identity.cert, certs / "public.crt")
            shutil.copy(self.identity.key, certs / "private.key")
        return [
            binaries.find("minio"),
            "server",
            f"--address={self.bind}:{self.port}",
            f"--certs-dir={certs}",
            f"--config-dir={self.directory / 'config'}",
            self.data_dir,
        ]

    def ready(self) -> bool:
        tls = ssl.create_default_context(cafile=self.ca) if self.ca else None
        return answers(f"{self.url}/minio/health/cluster", tls)

    def close(self) -> None:
        self.kill()
        if self._subnet:
            self._subnet.close()

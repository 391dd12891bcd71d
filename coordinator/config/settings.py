"""The settings as a whole: what follows from them, and which combinations are refused."""

import dataclasses
import ipaddress
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import PrivateAttr, ValidationInfo, model_validator

from coordinator.config.fields import Fields, schedule_of
from coordinator.config.files import read_small_file
from coordinator.config.problems import SettingProblem
from coordinator.config.repositories import Policy, RepositoryConfig, StoreName
from coordinator.config.s3 import S3Options, S3Place, split_endpoint
from coordinator.config.values import split_address
from coordinator.core.cron import Schedule
from coordinator.core.errors import UsageError

if TYPE_CHECKING:
    from coordinator.config.sources import Sources

_SERVICE_ACCOUNT_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
# Whoever sets one of these expects uploads.
_S3_INTENT = frozenset(
    f"etcd_s3_{name}"
    for name in ("endpoint", "folder", "access_key", "access_key_file", "secret_key", "secret_key_file")
)


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and _SERVICE_ACCOUNT_TOKEN.exists()


class Settings(Fields):
    _sources: "Sources" = PrivateAttr()
    _awaits_secret: bool = PrivateAttr(False)
    _problems: tuple[SettingProblem, ...] = PrivateAttr(())

    @property
    def sources(self) -> "Sources":
        """Resolve them again to follow what has changed since."""
        return self._sources

    @property
    def problems(self) -> tuple[SettingProblem, ...]:
        """The values of the cluster's own that could not be used."""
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
    def etcd_urls(self) -> tuple[str, ...]:
        scheme = "https" if self.etcd_cacert or self.etcd_cert else "http"
        return tuple(url if "://" in url else f"{scheme}://{url}" for url in self.etcd_endpoints)

    @property
    def schedule(self) -> Schedule | None:
        return schedule_of(self.etcd_snapshot_schedule_cron)

    @property
    def drill_schedule(self) -> Schedule | None:
        return schedule_of(self.drill_schedule_cron)

    @property
    def has_credentials(self) -> bool:
        return self.kubeconfig is not None or in_cluster()

    @property
    def has_catalog(self) -> bool:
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
        return (
            bool(self.etcd_s3_bucket or self.etcd_s3_config_secret) if self.etcd_s3 is None else self.etcd_s3
        )

    @property
    def uses_s3_secret(self) -> bool:
        return self.uses_s3 and bool(self.etcd_s3_config_secret)

    def retention(self, store: StoreName) -> Policy:
        own = self.etcd_s3_retention if store == "s3" else None
        rounds = self.etcd_snapshot_retention if own is None else own
        return Policy(rounds, self.keep_hourly, self.keep_daily, self.keep_weekly, self.keep_monthly)

    def repository(self, default: RepositoryConfig) -> RepositoryConfig:
        """Add the configured retention and recipients to `repositories.LOCAL` or `repositories.S3`."""
        recipients = tuple(self.encrypt_to) if default.shared else ()
        return dataclasses.replace(default, retention=self.retention(default.name), recipients=recipients)

    def secret(self, name: str) -> str:
        """A secret's value, or its file's content as it is now. Blocking."""
        field = name.replace("-", "_")
        path: Path | None = getattr(self, f"{field}_file")
        if path is None:
            return str(getattr(self, field).get_secret_value())
        try:
            value = read_small_file(path).decode("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
            raise UsageError(
                f"{name}-file: cannot read {path}: {reason}", "fix the path or the file"
            ) from None
        if not value or not value.isprintable():
            raise UsageError(f"{name}-file: {path} must hold the secret alone, on one line")
        return value

    def s3_options(self) -> S3Options:
        """Blocking: keys are read from their files."""
        scheme, endpoint = split_endpoint(self.etcd_s3_endpoint)
        lookup = self.etcd_s3_bucket_lookup_type
        place = S3Place(
            endpoint=endpoint,
            bucket=self.etcd_s3_bucket,
            folder=self.etcd_s3_folder,
            region=self.etcd_s3_region,
            endpoint_ca=self.etcd_s3_endpoint_ca,
            bucket_lookup="" if lookup == "auto" else lookup,
            insecure=self.etcd_s3_insecure or scheme == "http",
            skip_ssl_verify=self.etcd_s3_skip_ssl_verify,
        )
        access_key, secret_key = self.secret("etcd-s3-access-key"), self.secret("etcd-s3-secret-key")
        unusable = next((str(problem) for problem in self._problems if problem.stops == "s3"), "")
        if bool(access_key) != bool(secret_key) and not unusable:
            raise UsageError("give both etcd-s3-access-key and etcd-s3-secret-key, or neither")
        return S3Options(
            place,
            timeout=self.etcd_s3_timeout.total_seconds(),
            proxy=self.etcd_s3_proxy.get_secret_value(),
            access_key=access_key,
            secret_key=secret_key,
            session_token=self.secret("etcd-s3-session-token"),
            sse=self.etcd_s3_sse or ("aws:kms" if self.etcd_s3_sse_kms_key_id else ""),
            sse_kms_key_id=self.etcd_s3_sse_kms_key_id,
            storage_class=self.etcd_s3_storage_class,
            unusable=(
                f"the S3 settings are in Secret kube-system/{self.etcd_s3_config_secret}, which could not be "
                "read; give etcd-s3-endpoint, etcd-s3-bucket, etcd-s3-folder and the keys yourself"
                if self._awaits_secret and not unusable
                else unusable
            ),
        )

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        self._problems = tuple(info.context or ())
        s3_is_stopped = any(problem.stops == "s3" for problem in self._problems)
        if self.uses_s3 and not (self.etcd_s3_bucket or self.etcd_s3_config_secret or s3_is_stopped):
            raise UsageError("etcd-s3 is on, but there is no bucket", "set etcd-s3-bucket")
        if self.etcd_s3 is None and not self.uses_s3 and (stray := self.model_fields_set & _S3_INTENT):
            raise UsageError(
                f"{min(stray).replace('_', '-')} is set, but with no bucket nothing is uploaded",
                "set etcd-s3-bucket, or etcd-s3: false",
            )
        if self.etcd_s3_insecure and split_endpoint(self.etcd_s3_endpoint)[0] == "https":
            raise UsageError(
                "etcd-s3-insecure means plain HTTP, but etcd-s3-endpoint says https",
                "drop one (etcd-s3-skip-ssl-verify is the setting for an untrusted certificate)",
            )
        if self.scope == "node" and not (self.api_token.get_secret_value() or self.api_token_file):
            raise UsageError(
                "with scope node, instances call each other", "give them all one api-token or api-token-file"
            )
        if self.etcd_s3_sse_kms_key_id and self.etcd_s3_sse == "AES256":
            raise UsageError("etcd-s3-sse-kms-key-id needs etcd-s3-sse aws:kms, not AES256")
        if self.encrypt_to and self.etcd_s3 is None and not self.uses_s3:
            raise UsageError(
                "encrypt-to applies to S3 copies alone, and there is no bucket", "set etcd-s3-bucket"
            )
        if self.drill_dir and self.drill_dir.is_relative_to(self.snapshot_directory):
            raise UsageError(
                "drill-dir is inside etcd-snapshot-dir, where k3s takes any file for a snapshot", "move it"
            )
        if self.journal_interval.total_seconds() < 0.1:
            raise UsageError(
                "journal-interval is below 100ms, and each interval costs a request", "use 1s or more"
            )
        if bool(self.etcd_cert) != bool(self.etcd_key):
            raise UsageError("give both etcd-cert and etcd-key, or neither")
        if bool(self.api_tls_cert) != bool(self.api_tls_key):
            raise UsageError("give both api-tls-cert and api-tls-key, or neither")
        if self.state_directory.is_relative_to(self.snapshot_directory):
            raise UsageError(
                "state-dir is inside etcd-snapshot-dir, where k3s takes any file for a snapshot", "move it"
            )
        return self

"""Declares the `etcd-s3-*` settings. A destination has the same ones, without that prefix."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import SecretStr, field_validator

from coordinator.config import s3
from coordinator.config.model import NO_SECRET, SettingsModel, setting
from coordinator.config.s3 import S3Options, S3Place, split_endpoint
from coordinator.config.values import Choice, Duration, Rounds, Secret, SecretPath, Switch, Text
from coordinator.core import names
from coordinator.core.errors import UsageError


class S3Fields(SettingsModel):
    """The settings of one store in S3."""

    etcd_s3_config_secret: Text = setting("", "A Secret in kube-system with the S3 settings, as in k3s.")
    etcd_s3_endpoint: Text = setting("s3.amazonaws.com", "The S3 server, as [scheme://]host[:port].")
    etcd_s3_endpoint_ca: Text = setting("", "CAs for the endpoint: paths or base64 PEM, separated by spaces.")
    etcd_s3_skip_ssl_verify: Switch = setting(False, "Do not check the endpoint's certificate.")
    etcd_s3_insecure: Switch = setting(False, "Connect to S3 with plain HTTP, without TLS.")
    etcd_s3_bucket: Text = setting("", "The S3 bucket for copies. It must already exist.")
    etcd_s3_bucket_lookup_type: Annotated[Literal["auto", "dns", "path"], Choice] = setting(
        "auto", "Address the bucket by host name (dns) or by path. auto is dns on AWS and Aliyun, else path."
    )
    etcd_s3_region: Text = setting("us-east-1", "The bucket's region.")
    etcd_s3_folder: Text = setting("", "The folder (key prefix) for copies in the bucket.")
    etcd_s3_proxy: Secret = setting(
        NO_SECRET, "A proxy URL for S3 only, or 'none'. Default: HTTPS_PROXY or HTTP_PROXY."
    )
    etcd_s3_timeout: Duration = setting(
        timedelta(minutes=5),
        "How long S3 may take to complete an upload. Other requests may stall for as long, up to 30 s.",
    )
    etcd_s3_access_key: Secret = setting(NO_SECRET, "The S3 access key ID. Default: AWS's credential chain.")
    etcd_s3_access_key_file: SecretPath | None = setting(None, "A file that holds etcd-s3-access-key.")
    etcd_s3_secret_key: Secret = setting(NO_SECRET, "The S3 secret access key.")
    etcd_s3_secret_key_file: SecretPath | None = setting(None, "A file that holds etcd-s3-secret-key.")
    etcd_s3_session_token: Secret = setting(NO_SECRET, "The session token, if the S3 keys are temporary.")
    etcd_s3_session_token_file: SecretPath | None = setting(None, "A file that holds etcd-s3-session-token.")

    etcd_s3_sse: Text = setting("", "Server-side encryption: AES256, aws:kms or aws:kms:dsse.")
    etcd_s3_sse_kms_key_id: Text = setting("", "The KMS key for server-side encryption. Implies aws:kms.")
    etcd_s3_storage_class: Text = setting("", "The storage class of copies, like STANDARD_IA.")

    etcd_s3_retention: Rounds | None = setting(
        None, "How many rounds to keep in S3. Default: etcd-snapshot-retention."
    )
    etcd_s3_append_only: Switch = setting(False, "Never delete in S3. The bucket's lifecycle rules do that.")
    etcd_s3_lock_for: Duration | None = setting(
        None, "Protect each copy in S3 with Object Lock for this long, like 30d. Default: no lock."
    )

    @field_validator("etcd_s3_config_secret")
    @classmethod
    def _secret_name(cls, name: str) -> str:
        if not names.is_subdomain(name):
            raise UsageError("expected the name of a Secret in kube-system, without the namespace")
        return name

    @field_validator("etcd_s3_endpoint")
    @classmethod
    def _endpoint(cls, text: str) -> str:
        split_endpoint(text)
        return text

    _bucket = field_validator("etcd_s3_bucket")(lambda text: s3.check_bucket(text))
    _folder = field_validator("etcd_s3_folder")(lambda text: s3.clean_folder(text))
    _proxy = field_validator("etcd_s3_proxy")(lambda url: SecretStr(s3.check_proxy(url.get_secret_value())))
    _sse = field_validator("etcd_s3_sse")(lambda text: s3.check_sse(text))
    _class = field_validator("etcd_s3_storage_class")(lambda text: s3.check_storage_class(text))

    def check_s3_combinations(self) -> None:
        """Raise `UsageError` if two of these settings contradict each other."""
        if self.etcd_s3_insecure and split_endpoint(self.etcd_s3_endpoint)[0] == "https":
            raise UsageError(
                "etcd-s3-insecure means plain HTTP, but etcd-s3-endpoint says https",
                "drop one (etcd-s3-skip-ssl-verify is the setting for an untrusted certificate)",
            )
        if self.etcd_s3_sse_kms_key_id and self.etcd_s3_sse == "AES256":
            raise UsageError("etcd-s3-sse-kms-key-id needs etcd-s3-sse aws:kms, not AES256")

    def s3_place(self) -> S3Place:
        """Return the endpoint, bucket and folder."""
        scheme, endpoint = split_endpoint(self.etcd_s3_endpoint)
        lookup = self.etcd_s3_bucket_lookup_type
        return S3Place(
            endpoint=endpoint,
            bucket=self.etcd_s3_bucket,
            folder=self.etcd_s3_folder,
            region=self.etcd_s3_region,
            endpoint_ca=self.etcd_s3_endpoint_ca,
            bucket_lookup="" if lookup == "auto" else lookup,
            insecure=self.etcd_s3_insecure or scheme == "http",
            skip_ssl_verify=self.etcd_s3_skip_ssl_verify,
        )

    def read_s3_options(self, unusable: str = "") -> S3Options:
        """Return the options for the S3 backend. Blocking, since the keys are read from their files.

        `unusable` is the reason, if there is one, why no request may be made with them.
        """
        access_key, secret_key = self.secret("etcd-s3-access-key"), self.secret("etcd-s3-secret-key")
        if bool(access_key) != bool(secret_key) and not unusable:
            raise UsageError("give both etcd-s3-access-key and etcd-s3-secret-key, or neither")
        return S3Options(
            self.s3_place(),
            timeout=self.etcd_s3_timeout.total_seconds(),
            proxy=self.etcd_s3_proxy.get_secret_value(),
            access_key=access_key,
            secret_key=secret_key,
            session_token=self.secret("etcd-s3-session-token"),
            sse=self.etcd_s3_sse or ("aws:kms" if self.etcd_s3_sse_kms_key_id else ""),
            sse_kms_key_id=self.etcd_s3_sse_kms_key_id,
            storage_class=self.etcd_s3_storage_class,
            unusable=unusable,
        )

"""The settings of a destination in Azure Blob Storage or Google Cloud Storage."""

import base64
import ipaddress
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from pydantic import field_validator

from coordinator.config.files import read_small_file
from coordinator.config.model import NO_SECRET, setting
from coordinator.config.s3 import split_endpoint
from coordinator.config.s3_fields import S3Fields
from coordinator.config.values import FilePath, Secret, SecretPath, Text
from coordinator.core.errors import UsageError, WarningText, describe

_SHARED = ("endpoint", "endpoint-ca", "skip-ssl-verify", "insecure", "proxy", "timeout", "storage-class")
_AZURE_CREDENTIALS = ("account-key", "account-key-file", "sas-token", "sas-token-file", "client-id")
# The keys that apply to each kind, besides those that every destination has.
KEYS: dict[str, tuple[str, ...]] = {
    "az": ("account", *_AZURE_CREDENTIALS, *_SHARED),
    "gs": ("credentials-file", *_SHARED),
}
# Azure's Archive tier is left out, since a blob there cannot be read for hours.
_STORAGE_CLASSES = {"az": ("Hot", "Cool", "Cold"), "gs": ("STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE")}
_GOOGLE_TYPES = ("service_account", "external_account", "authorized_user")
# Google's JSON, a SAS token or an Azure account key, given where a path belongs. Errors would repeat a path.
_SECRET_AS_PATH = re.compile(r'\{\s*"|\bsig=|[A-Za-z0-9+/]{86}==$')


@dataclass(frozen=True)
class CloudOptions:
    """A folder in an Azure Blob container or a Google Cloud Storage bucket, and how to connect to it.

    Without an account key, a SAS token or credentials, the identity of the workload or machine is used.
    """

    scheme: Literal["az", "gs"]
    bucket: str  # On Azure, the container.
    folder: str = ""  # No slash at either end.
    unusable: str = ""  # Why no request can be made yet.
    destination: str = ""  # Its name, for messages.
    account: str = ""  # Azure's storage account.
    endpoint: str = ""  # A URL, or empty for the provider's public one.
    endpoint_ca: str = ""  # Paths or base64 PEM, separated by spaces.
    skip_ssl_verify: bool = False
    timeout: float = 300
    storage_class: str = ""
    client_id: str = ""  # Which Azure identity to use.
    credentials_file: Path | None = None
    proxy: str = field(default="", repr=False)  # A URL, "none", or empty to use the proxy variables.
    account_key: str = field(default="", repr=False)
    sas_token: str = field(default="", repr=False)
    credentials: str = field(default="", repr=False)  # The content of `credentials_file`.

    @property
    def url(self) -> str:
        """The URL of the service, to which the container or bucket is appended."""
        if self.scheme == "gs":
            return self.endpoint or "https://storage.googleapis.com"
        if _is_address(urlsplit(self.endpoint).hostname):  # It cannot name the account, so the path does.
            return f"{self.endpoint}/{self.account}"
        return self.endpoint or f"https://{self.account}.blob.core.windows.net"

    @property
    def place(self) -> tuple[str, ...]:
        """What identifies the folder. Options with the same place lead to the same objects."""
        return self.scheme, self.url, self.account, self.bucket, self.folder


class CloudFields(S3Fields):
    """The keys that only Azure and GCS destinations have. They share some with S3, such as `endpoint`."""

    account: Text = setting("", "The Azure storage account.")
    account_key: Secret = setting(NO_SECRET, "The account's access key. Default: workload identity.")
    account_key_file: SecretPath | None = setting(None, "A file that holds account-key.")
    sas_token: Secret = setting(NO_SECRET, "A shared access signature (SAS) for the container.")
    sas_token_file: SecretPath | None = setting(None, "A file that holds sas-token.")
    client_id: Text = setting("", "The workload or managed identity to use. Default: AZURE_CLIENT_ID.")
    credentials_file: FilePath | None = setting(
        None, "A Google credentials file (JSON). Default: application default credentials."
    )

    @field_validator("account")
    @classmethod
    def _account(cls, name: str) -> str:
        if not re.fullmatch(r"[a-z0-9]{3,24}", name):
            raise UsageError("expected a storage account's name: 3 to 24 lower-case letters and digits")
        return name

    @field_validator("account_key_file", "sas_token_file", "credentials_file", mode="before")
    @classmethod
    def _path(cls, path: Any) -> Any:
        if _SECRET_AS_PATH.search(str(path)):
            raise UsageError("expected a file's path, not the secret itself", "put the secret in a file")
        return path

    def check_cloud_combinations(self, scheme: str) -> None:
        """Raise `UsageError` if a key that this kind of destination needs is missing, or two contradict."""
        self._storage_class(scheme)
        if scheme != "az":
            return
        if not self.account:
            raise UsageError("an az:// destination needs account", "give the name of the storage account")
        if not re.fullmatch(r"(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*", self.etcd_s3_bucket):
            raise UsageError(
                "url: a container's name has 3 to 63 lower-case letters, digits and single hyphens",
                "write az://container/folder, and put the storage account in account",
            )
        if len(given := [key for key in _AZURE_CREDENTIALS if getattr(self, key.replace("-", "_"))]) > 1:
            raise UsageError(f"{given[0]} and {given[1]} exclude each other", "keep one")
        _check_azure_secrets(self.account_key.get_secret_value(), self.sas_token.get_secret_value())

    def cloud_options(self, scheme: Any, name: str) -> CloudOptions:
        """Return the options for the backend. Blocking. Keys that cannot be read make them `unusable`."""
        options = CloudOptions(
            scheme,
            self.etcd_s3_bucket,
            self.etcd_s3_folder,
            destination=name,
            account=self.account,
            endpoint=self._endpoint_url(),
            endpoint_ca=self.etcd_s3_endpoint_ca,
            skip_ssl_verify=self.etcd_s3_skip_ssl_verify,
            timeout=self.etcd_s3_timeout.total_seconds(),
            storage_class=self._storage_class(scheme),
            client_id=self.client_id,
            credentials_file=self.credentials_file,
            proxy=self.etcd_s3_proxy.get_secret_value(),
        )
        try:
            key, token, path = self.secret("account-key"), self.secret("sas-token"), self.credentials_file
            _check_azure_secrets(key, token)
            credentials = read_google_credentials(path, "credentials-file") if path else ""
        except UsageError as error:
            return replace(options, unusable=WarningText(error.cause, error.remedy))
        return replace(options, account_key=key, sas_token=token.removeprefix("?"), credentials=credentials)

    def _endpoint_url(self) -> str:
        if "etcd_s3_endpoint" not in self.model_fields_set:
            return ""
        scheme, host = split_endpoint(self.etcd_s3_endpoint)
        return f"{scheme or ('http' if self.etcd_s3_insecure else 'https')}://{host}"

    def _storage_class(self, scheme: str) -> str:
        """Return `storage-class` in the provider's own spelling, or raise `UsageError`."""
        known = _STORAGE_CLASSES[scheme]
        for name in ("", *known):
            if name.upper() == self.etcd_s3_storage_class:
                return name
        raise UsageError(f"storage-class: expected one of {', '.join(known)}")


def read_google_credentials(path: Path, origin: str) -> str:
    """Return the text of a Google credentials file, or raise `UsageError`. Blocking.

    `origin` is the setting or variable that names the file.
    """
    if _SECRET_AS_PATH.search(str(path)):
        raise UsageError(f"{origin}: expected a file's path, not the secret itself", "put it in a file")
    try:
        text = read_small_file(path).decode("utf-8-sig")
        kind = json.loads(text)["type"]
    except OSError as error:
        cause = f"{origin}: cannot read {path}: {describe(error)}"
        raise UsageError(cause, "fix the path or the file") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        kind = None
    if kind not in _GOOGLE_TYPES:
        raise UsageError(
            f"{origin}: {path} is no JSON file whose type is one of {', '.join(_GOOGLE_TYPES)}",
            "give the file as gcloud wrote it",
        )
    return text


def _check_azure_secrets(account_key: str, sas_token: str) -> None:
    try:
        base64.b64decode(account_key, validate=True)
    except ValueError:
        raise UsageError("account-key is not base64", "give the key alone, not a connection string") from None
    if sas_token and ("://" in sas_token or "sig" not in parse_qs(sas_token.removeprefix("?"))):
        raise UsageError("sas-token is no SAS token", "give the part of the URL after '?', like sv=…&sig=…")


def _is_address(host: str | None) -> bool:
    try:
        ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return True

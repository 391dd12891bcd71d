"""Every setting, and what each may be by itself.

One name serves as flag, variable and key; those shared with k3s keep k3s's.
"""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

from coordinator.config.files import require_small_file
from coordinator.config.s3 import (
    check_bucket,
    check_proxy,
    check_sse,
    check_storage_class,
    clean_folder,
    split_endpoint,
)
from coordinator.config.timezone import system_zone
from coordinator.config.values import (
    Choice,
    Duration,
    FilePath,
    Lines,
    Secret,
    Switch,
    Text,
    Words,
    check_url,
    split_address,
    split_recipients,
)
from coordinator.core import names
from coordinator.core.cron import Schedule, parse_schedule
from coordinator.core.errors import UsageError, describe

NO_SECRET = SecretStr("")


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Fields(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
    )

    cluster_config: Text = setting(
        "", "The config.yaml of k3s or RKE2, or 'off' to read nothing of theirs. Default: found by itself."
    )
    distribution: Annotated[names.Distribution, Choice] = setting(
        "k3s", "Picks paths, labels and the ConfigMap's name."
    )
    data_dir: FilePath | None = setting(
        None, "The distribution's data directory. Default: /var/lib/rancher/<distribution>."
    )
    node_name: Text = setting(
        "", "The node that this process runs on. Default: the server's, else the host's name."
    )
    token: Secret = setting(NO_SECRET, "The cluster's server token. Only its fingerprint is stored.")
    token_file: FilePath | None = setting(None, "A file that holds token.")
    state_dir: FilePath | None = setting(
        None, "API token, locks and caches. Default: .coordinator beside the snapshot directory."
    )

    scope: Annotated[Literal["cluster", "node"], Choice] = setting(
        "cluster", "Whether an instance saves every member, or its own node's."
    )

    etcd_endpoints: Words = setting(
        ("http://127.0.0.1:2379",), "Comma-separated. The other members are discovered."
    )
    etcd_cacert: FilePath | None = setting(None, "The CA of etcd's server certificates.")
    etcd_cert: FilePath | None = setting(None, "The client certificate for etcd.")
    etcd_key: FilePath | None = setting(None, "The key of etcd-cert.")

    etcd_snapshot_dir: FilePath | None = setting(
        None, "Where local copies go. Default: <data-dir>/server/db/snapshots."
    )
    etcd_snapshot_name: Text = setting("etcd-snapshot", "The prefix of scheduled snapshots.")
    etcd_snapshot_schedule_cron: Text = setting(
        "0 */12 * * *", "When to save, in k3s's cron dialect, or 'off'."
    )
    etcd_snapshot_compress: Switch = setting(False, "Zip each snapshot.")
    disk_reserve: int = setting(
        10,
        "The percentage of the disk that saves and drills leave free, so that no pod is evicted.",
        ge=0,
        le=90,
    )
    etcd_snapshot_reconcile_interval: Duration = setting(
        timedelta(minutes=10), "How often the catalog is checked against the stores."
    )

    etcd_snapshot_retention: int = setting(5, "How many rounds stay. 0 keeps everything.")
    etcd_s3_retention: int | None = setting(None, "The same for S3. Default: etcd-snapshot-retention.")
    keep_hourly: int = setting(0, "Also keep the last round of this many hours.", ge=0)
    keep_daily: int = setting(0, "Also keep the last round of this many days, in UTC.", ge=0)
    keep_weekly: int = setting(0, "Also keep the last round of this many weeks.", ge=0)
    keep_monthly: int = setting(0, "Also keep the last round of this many months.", ge=0)

    etcd_s3: Switch | None = setting(None, "Upload to S3. Default: on if etcd-s3-bucket is set.")
    etcd_s3_config_secret: Text = setting("", "A Secret in kube-system with the S3 settings, as in k3s.")
    etcd_s3_endpoint: Text = setting("s3.amazonaws.com", "host[:port], with or without a scheme.")
    etcd_s3_endpoint_ca: Text = setting("", "CAs for the endpoint: paths or base64 PEM, separated by spaces.")
    etcd_s3_skip_ssl_verify: Switch = setting(False, "Do not check the endpoint's certificate.")
    etcd_s3_insecure: Switch = setting(False, "Use plain HTTP.")
    etcd_s3_bucket: Text = setting("", "The bucket. It must exist.")
    etcd_s3_bucket_lookup_type: Annotated[Literal["auto", "dns", "path"], Choice] = setting(
        "auto", "auto is dns on AWS and Aliyun, else path."
    )
    etcd_s3_region: Text = setting("us-east-1", "The bucket's region.")
    etcd_s3_folder: Text = setting("", "The folder in the bucket.")
    etcd_s3_proxy: Secret = setting(
        NO_SECRET, "A proxy URL for S3 alone, or 'none'. Default: the proxy variables."
    )
    etcd_s3_timeout: Duration = setting(
        timedelta(minutes=5),
        "How long S3 may take to join an upload's parts. Other requests may stall for as long, up to 30 s.",
    )
    etcd_s3_access_key: Secret = setting(NO_SECRET, "Default: the AWS credential chain.")
    etcd_s3_access_key_file: FilePath | None = setting(None, "A file that holds etcd-s3-access-key.")
    etcd_s3_secret_key: Secret = setting(NO_SECRET, "The secret of etcd-s3-access-key.")
    etcd_s3_secret_key_file: FilePath | None = setting(None, "A file that holds etcd-s3-secret-key.")
    etcd_s3_session_token: Secret = setting(NO_SECRET, "For temporary keys.")
    etcd_s3_session_token_file: FilePath | None = setting(None, "A file that holds etcd-s3-session-token.")

    etcd_s3_sse: Text = setting("", "Server-side encryption: AES256, aws:kms or aws:kms:dsse.")
    etcd_s3_sse_kms_key_id: Text = setting("", "The KMS key. It implies aws:kms.")
    etcd_s3_storage_class: Text = setting("", "The storage class of copies, like STANDARD_IA.")

    encrypt_to: Lines = setting((), "age public keys to which S3 copies are encrypted. Comma-separated.")
    identity_file: FilePath | None = setting(None, "The age private keys that open encrypted copies.")

    drill_schedule_cron: Text = setting("17 3 * * *", "When to rehearse a restore, or 'off'.")
    drill_depth: Annotated[Literal["boot", "pages"], Choice] = setting(
        "boot", "How deep drills check the newest copy. 'pages' needs no etcd program."
    )
    drill_dir: FilePath | None = setting(None, "Where drills and verify work. Default: in state-dir.")
    etcd_binary: Text = setting(
        "", "An etcd with etcdutl beside it, or a directory with one subdirectory per version. Default: PATH."
    )
    etcd_arg: Lines = setting((), "key=value for the temporary etcd, as in k3s. Repeatable.")

    journal: Switch = setting(False, "Record every change, so that any point can be restored.")
    journal_interval: Duration = setting(
        timedelta(seconds=5), "How often changes are stored: what a disaster can cost."
    )
    journal_retention: Duration = setting(timedelta(hours=48), "How far back any point stays restorable.")
    encryption_config: FilePath | None = setting(
        None, "The API server's EncryptionConfiguration, for undelete. Default: the distribution's."
    )

    kubeconfig: FilePath | None = setting(
        None,
        "Default: the pod's service account, else the distribution's. ~/.kube/config is never read unasked.",
    )
    catalog: Annotated[Literal["auto", "on", "off"], Choice] = setting(
        "auto", "Record copies in Kubernetes. auto is on if there are credentials."
    )

    api_listen: Text = setting("127.0.0.1:9579", "Where the HTTP API listens.")
    api_url: Text = setting("", "A running service for commands to use.")
    api_token: Secret = setting(NO_SECRET, "The API's token. Default: generated into <state-dir>/token.")
    api_token_file: FilePath | None = setting(None, "A file that holds api-token.")
    api_save_token: Secret = setting(NO_SECRET, "A second token, which may save and read but not delete.")
    api_save_token_file: FilePath | None = setting(None, "A file that holds api-save-token.")
    api_tls_cert: FilePath | None = setting(
        None, "The API's certificate. Required off loopback, unless api-insecure."
    )
    api_tls_key: FilePath | None = setting(None, "The key of api-tls-cert.")
    api_tls_ca: FilePath | None = setting(None, "The CA by which clients check the API's certificate.")
    api_insecure: Switch = setting(False, "Allow plain HTTP off loopback.")

    heartbeat_url: Secret = setting(NO_SECRET, "A URL to GET after each fully good round.")
    heartbeat_url_file: FilePath | None = setting(None, "A file that holds heartbeat-url.")

    log_format: Annotated[Literal["text", "json"], Choice] = setting("text", "How log lines are written.")
    shutdown_grace: Duration = setting(
        timedelta(seconds=20), "How long running rounds may go on after SIGTERM."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Choice] = setting(
        "info", "The least level that is logged."
    )

    @field_validator(
        "etcd_snapshot_retention",
        "etcd_s3_retention",
        "keep_hourly",
        "keep_daily",
        "keep_weekly",
        "keep_monthly",
    )
    @classmethod
    def _count(cls, count: int | None) -> int | None:
        if count and abs(count) >= 2**63:  # The limit of k3s too.
            raise UsageError("the number is too large", "to keep everything, set the retention to 0")
        return count

    @field_validator("node_name")
    @classmethod
    def _node_name(cls, name: str) -> str:
        if not names.is_subdomain(name.lower()):
            raise UsageError("expected a Kubernetes node name: letters, digits, '-' and '.'")
        return name.lower()

    @field_validator("etcd_s3_config_secret")
    @classmethod
    def _secret_name(cls, name: str) -> str:
        if not names.is_subdomain(name):
            raise UsageError("expected the name of a Secret in kube-system, without the namespace")
        return name

    @field_validator("etcd_endpoints")
    @classmethod
    def _endpoints(cls, endpoints: tuple[str, ...]) -> tuple[str, ...]:
        if not endpoints:
            raise UsageError("expected at least one endpoint, like https://127.0.0.1:2379")
        for endpoint in endpoints:
            check_url(endpoint if "://" in endpoint else f"http://{endpoint}")
        return tuple(endpoint.rstrip("/") for endpoint in endpoints)

    @field_validator("etcd_snapshot_schedule_cron", "drill_schedule_cron")
    @classmethod
    def _cron(cls, text: str) -> str:
        schedule_of(text)
        return text

    @field_validator("etcd_s3_endpoint", "api_listen")
    @classmethod
    def _address(cls, text: str, info: Any) -> str:
        (split_address if info.field_name == "api_listen" else split_endpoint)(text)
        return text

    _bucket = field_validator("etcd_s3_bucket")(lambda text: check_bucket(text))
    _prefix = field_validator("etcd_snapshot_name")(lambda text: names.check_prefix(text))
    _folder = field_validator("etcd_s3_folder")(lambda text: clean_folder(text))
    _proxy = field_validator("etcd_s3_proxy")(lambda url: SecretStr(check_proxy(url.get_secret_value())))
    _sse = field_validator("etcd_s3_sse")(lambda text: check_sse(text))
    _class = field_validator("etcd_s3_storage_class")(lambda text: check_storage_class(text))
    _recipients = field_validator("encrypt_to")(lambda items: split_recipients(items))
    _api_url = field_validator("api_url")(lambda text: check_url(text))


def schedule_of(text: str) -> Schedule | None:
    return None if text.lower() == "off" else parse_schedule(text, system_zone())


def validation_messages(invalid: ValidationError) -> list[tuple[str, str]]:
    """Return each refused setting with the reason. The name is empty if a combination was refused."""
    return [
        (
            str(error["loc"][0]) if error["loc"] else "",
            error["msg"].removeprefix("Value error, ").replace("Input should be", "expected"),
        )
        for error in invalid.errors(include_input=False)
    ]


def check_certificate_files(settings: Fields) -> None:
    """Blocking."""
    files = [
        ("etcd-cacert", settings.etcd_cacert),
        ("etcd-cert", settings.etcd_cert),
        ("etcd-key", settings.etcd_key),
    ]
    # These are read only once, so the pipe of a shell's `<(…)` will do.
    read_once = [
        ("api-tls-ca", settings.api_tls_ca),
        *(("etcd-s3-endpoint-ca", Path(item)) for item in settings.etcd_s3_endpoint_ca.split()),
    ]
    files += [(name, path) for name, path in read_once if path and not _is_inherited(path)]
    for name, path in files:
        if path:
            check_certificate_file(name, path)


def check_certificate_file(setting: str, path: Path) -> None:
    """Blocking."""
    try:
        require_small_file(path)
    except OSError as error:
        raise UsageError(f"{setting}: cannot read {path}: {describe(error)}", "name a PEM file") from None


def _is_inherited(path: Path) -> bool:
    return str(path).startswith(("/dev/fd/", "/proc/self/fd/", "/dev/stdin"))

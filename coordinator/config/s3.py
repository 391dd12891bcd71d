"""Validates the S3 settings, and holds them in the form that the S3 backend takes."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from urllib.parse import urlsplit

from coordinator.core.errors import UsageError
from coordinator.core.names import folder_of


@dataclass(frozen=True)
class S3Place:
    """The endpoint, bucket and folder of an S3 store, as in a record's `spec.s3`. It holds no credentials."""

    endpoint: str  # host[:port]
    bucket: str
    folder: str = ""  # No slash at either end.
    region: str = ""
    endpoint_ca: str = ""
    bucket_lookup: str = ""
    insecure: bool = False
    skip_ssl_verify: bool = False


@dataclass(frozen=True)
class S3Options:
    """All that is needed to connect to an S3 store: its location, credentials and upload options."""

    place: S3Place
    timeout: float = 300  # Seconds without progress.
    # The proxy URL is kept out of repr, since it may hold a password.
    proxy: str = field(default="", repr=False)  # A URL, "none", or empty to use the proxy variables.
    access_key: str = field(default="", repr=False)  # Without keys, the AWS credential chain applies.
    secret_key: str = field(default="", repr=False)
    session_token: str = field(default="", repr=False)
    sse: str = ""
    sse_kms_key_id: str = ""
    storage_class: str = ""
    unusable: str = ""  # Why no request can be made yet.
    destination: str = ""  # The name of the destination that these are for, or empty for the `s3` store.
    as_of: datetime | None = None  # Show a versioned bucket as it stood then, and write nothing.


def for_destination(text: str, name: str) -> str:
    """Reword a message about the `etcd-s3-*` settings for the destination `name`, if that is not empty."""
    return re.sub(r"(?<![-\w/.])etcd-s3-(?=[a-z])", f"destinations[{name}].", text) if name else text


def split_endpoint(text: str) -> tuple[str, str]:
    """Split an S3 endpoint into its scheme, which may be empty, and host[:port]."""
    scheme, _, rest = text.strip().rpartition("://")
    problem = UsageError(
        "etcd-s3-endpoint must be host[:port], with or without http:// or https://",
        "put the bucket in etcd-s3-bucket and keys in etcd-s3-access-key and etcd-s3-secret-key",
    )
    try:
        parts = urlsplit("//" + rest.rstrip("/"))
        parts.port  # noqa: B018  Raises for a port that is no number.
    except ValueError:
        raise problem from None
    if scheme.lower() not in ("", "http", "https") or parts.path or parts.query or not parts.hostname:
        raise problem
    if not re.fullmatch(r"[-\w.:\[\]]+", parts.netloc, re.ASCII):
        raise problem
    return scheme.lower(), parts.netloc


def clean_folder(text: str) -> str:
    """Normalize an S3 folder to the form `a/b`. Raise `UsageError` for `..` or control characters."""
    parts = [part for part in text.strip().split("/") if part not in ("", ".")]
    if ".." in parts or not text.strip().isprintable():
        raise UsageError(
            "etcd-s3-folder must not hold '..' or control characters", "use a path like prod/etcd"
        )
    return "/".join(parts)


def check_bucket(text: str) -> str:
    """Return the bucket's name without `s3://` and slashes, or raise `UsageError`."""
    bucket = text.removeprefix("s3://").strip("/")
    if not re.fullmatch(r"[-\w.]{1,255}", bucket, re.ASCII):
        raise UsageError("expected a bucket's name alone", "a path inside it goes in etcd-s3-folder")
    return bucket


def check_proxy(text: str) -> str:
    try:
        parts = urlsplit(text)
        if text == "none" or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            return text
    except ValueError:
        pass
    raise UsageError("expected a URL like http://proxy:3128, or 'none'")


def check_sse(text: str) -> str:
    """Return the kind of server-side encryption in S3's own spelling, or raise `UsageError`."""
    for kind in ("AES256", "aws:kms", "aws:kms:dsse"):
        if text.lower() == kind.lower():
            return kind
    raise UsageError("expected AES256, aws:kms or aws:kms:dsse", "customer-provided keys are not supported")


def check_storage_class(text: str) -> str:
    if not re.fullmatch(r"[-\w]{1,64}", text, re.ASCII):
        raise UsageError("expected a storage class like STANDARD_IA")
    return text.upper()


def settings_in_url(url: str) -> dict[str, str]:
    """Return the settings that select the bucket and folder of a URL like s3://bucket/folder/name.

    Nothing is unescaped, since the locations that this program prints are not escaped.
    """
    bucket, _, key = url.removeprefix("s3://").partition("/")
    folder, name = folder_of(f"/{key}")[1:], key.rpartition("/")[2]
    if not (bucket and name):
        raise UsageError("expected a URL like s3://bucket/folder/name, as 'coordinator ls' shows them")
    return {"etcd-s3": "true", "etcd-s3-bucket": bucket, "etcd-s3-folder": folder}

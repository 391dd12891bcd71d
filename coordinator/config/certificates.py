"""Refusing certificate and key files that OpenSSL or gRPC would read without end."""

from pathlib import Path

from coordinator.config.files import require_small_file
from coordinator.config.settings import Settings
from coordinator.core.errors import UsageError, describe


def check_certificate_files(settings: Settings) -> None:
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

"""The S3 config Secret, in k3s's format."""

import base64
from collections.abc import Iterable, Mapping

from coordinator.config.given import Given
from coordinator.config.server_config import S3_OPTIONS
from coordinator.config.values import as_switch
from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError

CA, CA_NAME = "etcd-s3-endpoint-ca", "etcd-s3-endpoint-ca-name"


def secret_values(data: Mapping[str, str], bundles: Iterable[str]) -> dict[str, str]:
    """Its keys as settings. Certificates become base64 items, the form in which records carry them."""
    values = {key: data[key].strip() for key in (*S3_OPTIONS, "etcd-s3-retention") if key in data}
    pems = [pem.strip() for pem in (data.get(CA, ""), *bundles) if "-----BEGIN " in pem]
    values[CA] = " ".join(base64.b64encode(f"{pem}\n".encode()).decode() for pem in pems)
    return {key: value for key, value in values.items() if value}


def secret_layer(name: str, values: Mapping[str, str]) -> tuple[dict[str, Given], list[str]]:
    """As in k3s, a switch or duration that cannot be read gives a warning and the default."""
    origin = f"Secret kube-system/{name}"
    layer = {key: Given(value, origin) for key, value in values.items()}
    warnings = []
    for key, parse in (
        ("etcd-s3-insecure", as_switch),
        ("etcd-s3-skip-ssl-verify", as_switch),
        ("etcd-s3-timeout", parse_duration),
    ):
        try:
            if key in values:
                parse(values[key])
        except UsageError:
            del layer[key]
            warnings.append(f"{origin}: {key} cannot be read, so the default applies; correct it")
    return layer, warnings

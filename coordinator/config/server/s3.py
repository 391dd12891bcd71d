"""Reads the S3 settings that the server has outside its files: its S3 config Secret and its variables."""

import base64
import contextlib
import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from coordinator.config.fields import Fields
from coordinator.config.layers import S3_KEYS, Layer, RawValue
from coordinator.config.s3 import split_endpoint
from coordinator.config.server.config_yaml import S3_OPTIONS, texts_of
from coordinator.config.server.unit import ServerUnit
from coordinator.config.values import as_switch
from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError, WarningText

_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# With one of these, this process was given an AWS identity of its own.
_OWN_IDENTITY = (
    *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"),
)
# The server adds these settings to NO_PROXY. The values are their defaults.
_CLUSTER_ADDRESSES = {
    "cluster-cidr": "10.42.0.0/16",
    "service-cidr": "10.43.0.0/16",
    "cluster-domain": "cluster.local",
}

CA, CA_NAME = "etcd-s3-endpoint-ca", "etcd-s3-endpoint-ca-name"


def secret_values(data: Mapping[str, str], bundles: Iterable[str]) -> dict[str, str]:
    """Convert the data of an S3 config Secret, in k3s's format, to settings.

    `bundles` are further CA certificates in PEM. They and the Secret's own CA are base64-encoded and joined
    by spaces into one setting, since that is the form in which an ETCDSnapshotFile holds them.
    """
    values = {key: data[key].strip() for key in (*S3_OPTIONS, "etcd-s3-retention") if key in data}
    pems = [pem.strip() for pem in (data.get(CA, ""), *bundles) if "-----BEGIN " in pem]
    values[CA] = " ".join(base64.b64encode(f"{pem}\n".encode()).decode() for pem in pems)
    return {key: value for key, value in values.items() if value}


def secret_layer(name: str, values: Mapping[str, str]) -> tuple[dict[str, RawValue], list[str]]:
    """Return the result of `secret_values` as a layer of settings, and warnings.

    As in k3s, a switch or duration that cannot be parsed gives a warning and the default.
    """
    origin = f"Secret kube-system/{name}"
    layer = {key: RawValue(value, origin) for key, value in values.items()}
    warnings: list[str] = []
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
            warnings.append(
                WarningText(f"{origin}: {key} cannot be read, so the default applies", "correct it")
            )
    return layer, warnings


@dataclass(frozen=True)
class S3Variables:
    """The environment variables in the server's service unit that give its S3 client AWS keys and a proxy."""

    given: Layer
    cluster_addresses: tuple[str, ...]

    @classmethod
    def of(cls, unit: ServerUnit, server: Layer) -> Self:
        addresses = (",".join(texts_of(server, key)) or usual for key, usual in _CLUSTER_ADDRESSES.items())
        return cls(unit.variables, (".svc", *addresses))

    def settings(
        self, given: Layer, servers_endpoint: RawValue | None, environment: Mapping[str, str]
    ) -> dict[str, RawValue]:
        """Return the S3 credentials and proxy that the server's variables add to the `given` settings.

        Nothing is added unless `given` selects the same S3 endpoint as `servers_endpoint`, so that the
        server's keys go to no other host. Credentials or a proxy in `environment`, which is this process's
        own, take precedence.
        """
        try:
            scheme, endpoint = _endpoint(given.get("etcd-s3-endpoint"))
            if endpoint != _endpoint(servers_endpoint)[1]:
                return {}
            insecure = "etcd-s3-insecure" in given and as_switch(given["etcd-s3-insecure"].value)
        except UsageError:  # No request will be made.
            return {}
        added = {} if any(map(environment.get, _OWN_IDENTITY)) else self._keys(given)
        name = "HTTP_PROXY" if insecure or scheme == "http" else "HTTPS_PROXY"
        is_chosen = "etcd-s3-proxy" in given or environment.get(name) or environment.get(name.lower())
        port = 80 if name == "HTTP_PROXY" else 443
        if not is_chosen and (proxy := self._variable(name)) and not self._is_direct(endpoint, port):
            url = proxy.value if "://" in proxy.value else f"http://{proxy.value}"
            added["etcd-s3-proxy"] = RawValue(url, proxy.origin)
        return added

    def _keys(self, given: Layer) -> dict[str, RawValue]:
        missing = [key for key in S3_KEYS if key not in given and f"{key}-file" not in given]
        if "etcd-s3-config-secret" in given or not set(missing) & set(S3_KEYS[:2]):
            return {}
        return {
            key: self.given[name]
            for key, name in zip(S3_KEYS, _KEY_VARIABLES, strict=True)
            if key in missing and name in self.given
        }

    def _variable(self, name: str) -> RawValue | None:
        return self.given.get(name) or self.given.get(name.lower())

    def _is_direct(self, endpoint: str, default_port: int) -> bool:
        """Return whether the endpoint bypasses the proxy, by Go's rules for NO_PROXY.

        Python's own rules know no address ranges, and send loopback through the proxy.
        """
        parts = urlsplit(f"//{endpoint}")
        host, port = parts.hostname or "", parts.port or default_port
        no_proxy = self._variable("NO_PROXY")
        listed = ",".join([no_proxy.value if no_proxy else "", *self.cluster_addresses])
        entries = [entry.strip().lower().removesuffix(f":{port}") for entry in listed.split(",")]
        if host == "localhost" or "*" in entries:
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            domains = (entry.removeprefix("*") for entry in entries if entry)
            return any(host == domain or host.endswith("." + domain.removeprefix(".")) for domain in domains)
        for entry in entries:
            with contextlib.suppress(ValueError):
                if address in ipaddress.ip_network(entry.strip("[]"), strict=False):
                    return True
        return address.is_loopback


def _endpoint(item: RawValue | None) -> tuple[str, str]:
    return split_endpoint(str(item.value if item else Fields.model_fields["etcd_s3_endpoint"].default))

"""The plan: all that the hosts of one recovery must agree on. It holds no secret. No I/O.

Its names and addresses end up in commands, certificates and file names, so each is validated here.
`plan_file.py` reads and writes it.
"""

import contextlib
import hashlib
import ipaddress
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from coordinator.core.errors import UsageError
from coordinator.core.names import ClusterKind, DatastoreKind, is_subdomain
from coordinator.datastores.kinds import TRAITS

PLAN_VERSION = 1

_NAME = re.compile(r"[A-Za-z0-9][-\w.]{0,270}", re.ASCII)
_VERSION = re.compile(r"[-+\w.]{0,64}", re.ASCII)
_URL = re.compile(r"https?://(\[[0-9A-Fa-f:.]+\]|[-A-Za-z0-9.]+):[0-9]{1,5}")


def check_address(text: str) -> str:
    """Return a host's IP address or DNS name in its usual spelling, or raise `UsageError`."""
    try:
        address = ipaddress.ip_address(text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    except ValueError:
        # A name that ends in a number is a mistyped IP address.
        if is_subdomain(name := text.lower()) and not name.rpartition(".")[2].isdigit():
            return name
    else:
        if not (address.is_unspecified or address.is_multicast or "%" in text):
            return str(address)
    raise UsageError(f"{text[:80]!r} is not the IP address or DNS name of a host")


def address_in(url: str) -> str:
    """Return the host of an etcd member's URL. Raises `UsageError` unless it has a scheme, host and port."""
    try:
        if _URL.fullmatch(url) and (parts := urlsplit(url)).port:
            return check_address(parts.hostname or "")
    except ValueError:
        pass
    raise UsageError(f"{url[:80]!r} is not a URL like https://10.0.0.1:2380")


def usable_urls(urls: Iterable[str]) -> list[str]:
    """Return those of a member's URLs that have a scheme, a host and a port."""
    usable = []
    for url in urls:
        with contextlib.suppress(UsageError):
            address_in(url)
            usable.append(url)
    return usable


def with_port(host: str, port: int | None) -> str:
    """Join a host and a port as a URL does."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def https_url(host: str, port: int) -> str:
    """Return the URL of a server with TLS at a name or an IP address."""
    return f"https://{with_port(host, port)}"


def with_address(url: str, address: str) -> str:
    """Return the URL with another host in it. An empty URL stays empty."""
    parts = urlsplit(url)
    return url and f"{parts.scheme}://{with_port(address, parts.port)}"


def is_name(text: str) -> bool:
    """Whether the text can be the name of a node, an etcd member or a kit."""
    return _NAME.fullmatch(text) is not None


def is_version(text: str) -> bool:
    """Whether the text can be a version, such as v1.33.4+k3s1. An empty one can."""
    return _VERSION.fullmatch(text) is not None


def _name_or_empty(text: str) -> str:
    if text and not is_name(text):
        raise UsageError(f"{text[:80]!r} is not a name of letters, digits, dots and hyphens")
    return text


def _version(text: str) -> str:
    if not is_version(text):
        raise UsageError(f"{text[:80]!r} is not a version")
    return text


def _time(time: datetime) -> datetime:
    if not 1 < time.year < 9999:  # In UTC it might have no date.
        raise UsageError(f"the year {time.year} is out of range")
    return time


_Time = Annotated[AwareDatetime, AfterValidator(_time)]
_Name = Annotated[str, AfterValidator(_name_or_empty)]
_Version = Annotated[str, AfterValidator(_version)]
_Revision = Annotated[int, Field(ge=1, le=2**62)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PlannedHost(_Strict):
    """A control-plane host of the recovered cluster."""

    node: _Name = Field(min_length=1)
    address: Annotated[str, AfterValidator(check_address)]
    old_address: Annotated[str, AfterValidator(lambda text: text and check_address(text))] = Field(
        description="The address that its kit was made for."
    )
    member: _Name = Field(description="Its etcd member's name. Empty for a server without etcd.")
    peer_url: str = Field(description="Its member's peer URL, on `address`.")
    client_url: str = Field("", description="Its member's client URL, on `address`. Empty if not known.")
    kit: _Name = Field("", description="The name of its kit. Without one, the host cannot be an empty one.")
    kit_sha256: str = ""
    missing: list[str] = Field(default_factory=list, description="What an empty host needs, and lacks.")

    @model_validator(mode="after")
    def _check_urls(self) -> Self:
        if bool(self.member) != bool(self.peer_url):
            raise UsageError(f"{self.node} needs both member and peer_url, or neither")
        for url in filter(None, (self.peer_url, self.client_url)):
            if address_in(url) != self.address:
                raise UsageError(f"{url} is not on {self.node}'s address, {self.address}")
        return self


class Point(_Strict):
    """The state to which the cluster returns."""

    snapshot: str = Field(min_length=1, description="The name of the snapshot, or of the journal's base.")
    other_names: list[str] = Field(default_factory=list, description="Of that snapshot in other stores.")
    location: str = Field(description="Where the plan read it.")
    revision: _Revision = Field(description="The last revision that is kept.")
    from_journal: bool = Field(description="Whether the journal is replayed up to `revision`.")
    etcd_cluster_id: str = Field("", description="Of the cluster that it was taken from, in hex.")
    time: _Time
    as_of: _Time | None = Field(None, description="The time at which the bucket is read.")
    chosen: bool = Field(description="Whether the user named it. If not, it is the newest one.")
    keys: int = Field(ge=0)
    size: int = Field(ge=0, description="The database's size in bytes.")
    digest: str = Field(
        description="Of the keys and values, so that each host can tell that it has the same."
    )


class Plan(_Strict):
    """The plan file, version 1."""

    version: int = PLAN_VERSION
    id: str = Field(pattern=r"^[0-9a-z-]{1,40}$")
    created: _Time
    kind: ClusterKind
    datastore: DatastoreKind = Field("etcd", description="Of the point. It is left out if it is etcd.")
    cluster_uid: str
    point: Point
    start_revision: _Revision = Field(description="The revision at which the recovered cluster starts.")
    hosts: list[PlannedHost] = Field(min_length=1, description="In the order in which they are recovered.")
    left_out: dict[Annotated[str, AfterValidator(check_address)], _Name] = Field(
        default_factory=dict, description="The nodes of the old hosts that take no part, by their addresses."
    )
    kubernetes_version: _Version = ""
    distribution_version: _Version = ""
    etcd_version: _Version = Field("", description="The oldest minor version that can read the data.")
    token_hashes: list[str] = Field(default_factory=list, description="Of the tokens that open the data.")
    at_rest_keys: list[str] = Field(
        default_factory=list, description="The keys that stored values name, such as aescbc:key1."
    )
    under_rancher: bool = False
    without_rancher: bool = Field(False, description="Whether the user chose to recover without Rancher.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.start_revision <= self.point.revision:
            raise UsageError("start_revision is not above the point's revision")
        if self.datastore == "sqlite":
            if self.kind != "k3s" or len(self.hosts) > 1 or self.hosts[0].member or self.point.from_journal:
                raise UsageError("a plan for SQLite has one k3s server, and no etcd member or journal")
        elif not self.hosts[0].member:
            raise UsageError(f"the first host, {self.hosts[0].node}, has no etcd member")
        for field in ("node", "member", "peer_url"):
            values = [value for host in self.hosts if (value := getattr(host, field))]
            if repeated := next((value for value in values if values.count(value) > 1), None):
                raise UsageError(f"two hosts have the {field.replace('_url', ' URL')} {repeated}")
        return self

    @model_serializer(mode="wrap")
    def _without_usual_datastore(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Keep a plan for etcd readable by the releases that know no other datastore, and refuse new keys."""
        document = serialize(self)
        if self.datastore == "etcd":
            document.pop("datastore", None)
        return document

    @property
    def datastore_name(self) -> str:
        """The kind of database, for messages."""
        return TRAITS[self.datastore].title

    @property
    def cluster_token(self) -> str:
        """etcd's --initial-cluster-token. It gives the new cluster an id of its own, and is no secret.

        Members whose plans differ in the data or the revision get different ones, and refuse each other.
        """
        agreed = hashlib.sha256(f"{self.start_revision} {self.point.digest}".encode()).hexdigest()
        return f"recover-{self.id}-{agreed[:8]}"

    @property
    def initial_cluster(self) -> str:
        """etcd's --initial-cluster."""
        return ",".join(f"{host.member}={host.peer_url}" for host in self.hosts if host.member)

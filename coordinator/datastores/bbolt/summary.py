"""The summary of a snapshot's contents. It has a module of its own so that it imports quickly."""

from pydantic import BaseModel, Field

from coordinator.core.names import DatastoreKind

TESTED_ETCD_VERSIONS = ("3.4", "3.5", "3.6", "3.7")


class MemberSummary(BaseModel):
    """An etcd member, as the snapshot lists it."""

    id: str
    name: str
    peer_urls: list[str]
    learner: bool
    client_urls: list[str] = Field(default_factory=list)


class Summary(BaseModel):
    """What a snapshot holds, as read from the file itself."""

    datastore: DatastoreKind = Field("etcd", description="The kind of database.")
    revision: int
    keys: int
    size: int = Field(description="The database's size in bytes.")
    etcd_version: str
    members: list[MemberSummary]
    token_hashes: list[str] = Field(
        description="The fingerprints of the tokens that open k3s's bootstrap data."
    )
    leases: int
    cluster_uid: str = Field("", description="The UID of kube-system. Empty if it cannot be read.")

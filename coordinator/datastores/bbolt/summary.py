"""What a snapshot holds, as read from the file."""

from pydantic import BaseModel, Field

TESTED_ETCD_VERSIONS = ("3.4", "3.5", "3.6", "3.7")


class MemberSummary(BaseModel):
    id: str
    name: str
    peer_urls: list[str]
    learner: bool


class Summary(BaseModel):
    revision: int
    keys: int
    size: int = Field(description="Of the database, in bytes.")
    etcd_version: str
    members: list[MemberSummary]
    token_hashes: list[str] = Field(
        description="The fingerprints of the tokens that open k3s's bootstrap data."
    )
    leases: int
    cluster_uid: str = Field("", description="Of the kube-system namespace. Empty if it cannot be read.")

"""The notes about recovery kits: what is known of a kit without its key, and that it was found damaged."""

import re
from datetime import UTC, datetime
from typing import Self

from pydantic import AwareDatetime, Field

from coordinator.core.names import ClusterKind
from coordinator.host.kit import KitMember
from coordinator.repository.note_types import Note

_LABEL = re.compile(r"(.+)-([0-9]{1,11})-[0-9a-f]{8}")


class KitNote(Note):
    """What can be known of a kit without its key. It holds no secret. Empty values were not known."""

    kind = "kit"
    node: str = ""
    time: AwareDatetime = datetime.fromtimestamp(0, UTC)
    cluster_kind: ClusterKind | None = None
    cluster_uid: str = ""
    etcd_cluster_id: str = ""
    kubernetes_version: str = ""
    distribution_version: str = ""
    etcd_version: str = ""
    token_hash: str = ""
    members: list[str] = Field(default_factory=list, description="The nodes of all voting members.")
    member_details: list[KitMember] = Field(default_factory=list)
    recipients: list[str] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list)
    kms_providers: list[str] = Field(default_factory=list)
    content_digest: str = Field("", description="Changes when the kit's content does.")
    key_digests: list[str] = Field(default_factory=list, description="Of its token, CAs and at-rest keys.")
    sha256: str = Field("", description="Of the stored, encrypted archive.")
    size: int = 0

    @property
    def label(self) -> str:
        """The kit's name, which is the same in every store."""
        return f"{self.node[:63]}-{int(self.time.timestamp())}-{self.sha256[:8]}"

    @classmethod
    def from_label(cls, label: str, size: int) -> Self | None:
        """Return the little that a kit's name says of it, or None if `label` is not a kit's name."""
        match = _LABEL.fullmatch(label)
        return (
            cls(node=match[1], time=datetime.fromtimestamp(int(match[2]), UTC), size=size) if match else None
        )


class KitDamage(Note):
    """Records that a kit's archive in this store does not match its hash. Its label is the kit's."""

    kind = "kit-damage"
    detail: str = "it does not match its checksum"
    time: AwareDatetime | None = None
    repaired: bool = False  # Takes the finding back, in a store where the note cannot be deleted.

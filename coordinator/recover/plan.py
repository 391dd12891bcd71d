"""The plan file: all that the hosts of one recovery must agree on. It holds no secret."""

from pydantic import AwareDatetime, BaseModel, Field

from coordinator.core.names import ClusterKind


class PlannedHost(BaseModel):
    """A control-plane host of the recovered cluster."""

    node: str
    address: str
    old_address: str = Field(description="The address that its kit was made for.")
    member: str = Field(description="Its etcd member's name. Empty for a server without etcd.")
    peer_url: str = Field(description="Its member's peer URL, on `address`.")
    kit: str = Field("", description="The name of its kit. Without one, the host cannot be an empty one.")
    kit_sha256: str = ""


class Point(BaseModel):
    """The state to which the cluster returns."""

    snapshot: str = Field(description="The name of the snapshot, or of the journal's base.")
    location: str = Field(description="Where the plan read it.")
    revision: int = Field(description="The last revision that is kept.")
    from_journal: bool = Field(description="Whether the journal is replayed up to `revision`.")
    time: AwareDatetime
    as_of: AwareDatetime | None = Field(None, description="The time at which the bucket is read.")
    chosen: bool = Field(description="Whether the user named it. If not, it is the newest one.")
    keys: int
    size: int = Field(description="The database's size in bytes.")
    digest: str = Field(
        description="Of the keys and values, so that each host can tell that it has the same."
    )


class Plan(BaseModel):
    """The plan file, version 1."""

    version: int = 1
    id: str = Field(pattern=r"^[0-9a-z-]{1,40}$")
    created: AwareDatetime
    kind: ClusterKind
    cluster_uid: str
    point: Point
    start_revision: int = Field(description="The revision at which the recovered cluster starts.")
    hosts: list[PlannedHost] = Field(min_length=1, description="In the order in which they are recovered.")
    kubernetes_version: str = ""
    distribution_version: str = ""
    etcd_version: str = Field("", description="The oldest minor version that can read the data.")
    token_hashes: list[str] = Field(default_factory=list, description="Of the tokens that open the data.")
    at_rest_keys: list[str] = Field(
        default_factory=list, description="The keys that stored values name, such as aescbc:key1."
    )
    under_rancher: bool = False

    @property
    def cluster_token(self) -> str:
        """etcd's --initial-cluster-token. It gives the new cluster an id of its own, and is no secret."""
        return f"recover-{self.id}"

    @property
    def initial_cluster(self) -> str:
        """etcd's --initial-cluster."""
        return ",".join(f"{host.member}={host.peer_url}" for host in self.hosts if host.member)

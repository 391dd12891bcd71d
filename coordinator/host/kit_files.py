"""Collects this host's recovery kit. Start at `collect_kit`.

`kit_server` and `kit_kubeadm` know which files each kind of host needs, and `kit_reader` reads them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from coordinator.config.directory import unlisted_beside
from coordinator.config.server import discovery
from coordinator.config.settings import Settings
from coordinator.host.kit import Kit, KitMember, is_valid_path
from coordinator.host.kit_kubeadm import collect_kubeadm, host_of, is_kubeadm_host
from coordinator.host.kit_reader import HostReader
from coordinator.host.kit_references import kms_providers_in
from coordinator.host.kit_server import Server, collect_server, find_server, has_run_as_server
from coordinator.host.kit_units import exclude_identities, take_coordinator

_READINGS = 4


@dataclass(frozen=True)
class ClusterFacts:
    """What a kit says that the host's files do not. Empty values are not known."""

    cluster_uid: str = ""
    kubernetes_version: str = ""
    distribution_version: str = ""
    etcd_version: str = ""
    members: Sequence[KitMember] = ()
    # The node-args annotation of this host's Node. It stands in for a unit that cannot be read.
    node_arguments: Sequence[str] | None = field(default=None, repr=False)


_NO_FACTS = ClusterFacts()


def collect_kit(settings: Settings, facts: ClusterFacts = _NO_FACTS) -> Kit | None:
    """Read this host's recovery kit, or return None if it is no control-plane host. Blocking.

    What cannot be read is named in the manifest's `missing` or `left_out`. The host is read until two
    readings agree, so that no certificate is paired with the key from before its renewal.

    Raises `TransientError` while the host is in the middle of a recovery, and `UsageError` if the server's
    configuration cannot be parsed.
    """
    kit, changing = _read_host(settings, facts, ()), set[str]()
    for _ in range(_READINGS - 1):
        earlier, kit = kit, _read_host(settings, facts, ())
        if kit is None or kit == earlier:
            return kit
        before = earlier.entries if earlier else {}
        changing = {path for path in {*before, *kit.entries} if before.get(path) != kit.entries.get(path)}
    return _read_host(settings, facts, changing)


def _read_host(settings: Settings, facts: ClusterFacts, changing: Collection[str]) -> Kit | None:
    reader, server = _find_host(settings, changing)
    if server is None and not is_kubeadm_host(reader):
        return None
    for path in (settings.snapshot_directory, settings.state_directory, settings.drill_dir):
        if path:
            reader.exclude(path)
    reader.exclude(settings.snapshot_directory.with_name(".metadata"))
    reader.exclude(unlisted_beside(settings.snapshot_directory))
    if settings.sqlite_file:
        reader.exclude_database(settings.sqlite_file)
    if settings.identity_file:
        reader.exclude_identity(settings.identity_file)
    exclude_identities(reader)
    if server:
        manifest = collect_server(reader, server, settings.node, facts.node_arguments)
    else:
        manifest = collect_kubeadm(reader, settings.node)
    of_cluster = set(reader.entries)
    # A pod's settings come from the cluster, and return with it.
    own_paths = {} if reader.in_pod else take_coordinator(reader)
    own_files = [p for p, one in reader.entries.items() if p not in of_cluster and one.type != "directory"]
    entries = reader.finish()
    peer_urls = next((one.peer_urls for one in facts.members if one.node == settings.node), [])
    encryption = manifest.paths.get("encryption-config")
    known = {
        "address": host_of(",".join(peer_urls)) or manifest.address.encode(errors="replace").decode(),
        "cluster_uid": facts.cluster_uid,
        "kubernetes_version": facts.kubernetes_version,
        "distribution_version": facts.distribution_version,
        "etcd_version": facts.etcd_version,
        "members": sorted(facts.members, key=lambda member: (member.node, member.name)),
        "paths": {role: path for role, path in (manifest.paths | own_paths).items() if is_valid_path(path)},
        "coordinator_files": sorted(own_files),
        "missing": reader.missing,
        "kms_providers": kms_providers_in(encryption and reader.document(encryption)) or [],
        "left_out": reader.left_out,
    }
    return Kit(manifest.model_copy(update=known), entries)


def _find_host(settings: Settings, changing: Collection[str]) -> tuple[HostReader, Server | None]:
    """Return a reader of the host, and its k3s or RKE2 server if it has one."""

    def reader_at(root: Path) -> HostReader:
        return HostReader(root, in_pod="KUBERNETES_SERVICE_HOST" in sources.environment, changing=changing)

    sources = settings.sources
    reader = reader_at(discovery.ROOT)
    if settings.cluster_config.lower() in ("off", "false"):
        if is_kubeadm_host(reader):
            return reader, None
        # That setting keeps the server's settings from becoming ours. Its host needs a kit all the same.
        sources = replace(
            sources, own={key: one for key, one in sources.own.items() if key != "cluster-config"}
        )
    server = find_server(sources)
    if server and has_run_as_server(at_server := reader_at(server.root), server):
        return at_server, server
    return reader, None

"""Checks for copies that k3s, RKE2 or Rancher could not restore, or that their manual snapshots would delete.

`check_copies` gathers the facts, and `judge_copies` turns them into findings. Only the stores whose copies
get records are looked at, since the server knows of no others.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from coordinator.catalog.kube_client import RECORDS
from coordinator.catalog.snapshot_file import Record
from coordinator.config.s3 import clean_folder, split_endpoint
from coordinator.config.server.config_yaml import REDACTED
from coordinator.config.settings import Configuration
from coordinator.core.errors import CoordinatorError, NotFoundError, UsageError
from coordinator.core.names import AGE_SUFFIX, ON_DEMAND_PREFIX, ZIP_SUFFIX
from coordinator.core.threads import in_thread
from coordinator.datastores.kinds import TRAITS
from coordinator.host.installation import rancher_manages_host
from coordinator.kube.api import KubeApi
from coordinator.kube.documents import Document
from coordinator.repository.copies import Copy, taken_under_rancher
from coordinator.repository.notes import list_with_notes
from coordinator.repository.storage import open_storage
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, Subject

T = TypeVar("T")

_NAMES_SHOWN = 3
_LONGEST_NAME = 100
_SECRET = "etcd-s3-config-secret"
_INLINE_CERTIFICATE = ("-----BEGIN", "LS0tLS1CRUdJTi")  # PEM, and PEM in base64.
# By minor version, the first patch release of March 2026 or later (k3s#14526). No fixed release is known yet.
_FIRST_PATCH_WITH_ZIP_BUG = {33: 10, 34: 6, 35: 3}
_DELETES_FIRST = "Rancher deletes etcd's data before it finds that out"


@dataclass(frozen=True)
class CopyFacts:
    """What `check_copies` has found out about the stored copies and the cluster."""

    copies: Sequence[Copy] = ()
    unlisted: Sequence[str] = ()  # What could not be listed.
    version: str = ""  # Of the etcd nodes, like v1.35.5+k3s1. Empty if it is not known.
    under_rancher: bool = False
    ready: frozenset[str] = frozenset()  # The locations of the copies whose records say readyToUse.


async def check_copies(configuration: Configuration, api: KubeApi | None) -> list[Finding]:
    """List the copies, and warn of those that the server or Rancher would fail to restore or would delete.

    Returns nothing for a cluster that is neither k3s nor RKE2. Other checks report a server that is down.
    """
    if configuration.cluster and configuration.cluster.external_datastore:
        return []  # The server neither restores nor prunes snapshots of an external etcd.
    if not TRAITS[configuration.settings.datastore].known_to_k3s:
        return []
    version = await _newest_version(api) if api else ""
    if not (configuration.cluster or re.search(r"[+-](k3s|rke2)", version)):
        return []
    copies, unlisted = await _list_copies(configuration)
    if configuration.cluster:
        under_rancher = await in_thread(rancher_manages_host, configuration.settings)
    else:
        under_rancher = taken_under_rancher(max(copies, key=lambda copy: copy.created, default=None))
    records: list[Document] | None = []
    if api and any(copy.name.endswith(AGE_SUFFIX) for copy in copies):
        records = await _if_answered(_list_records(api))
    if records is None:
        unlisted.append("the records")
    ready = frozenset(record.location for record in map(Record, records or ()) if record.ready)
    facts = CopyFacts(copies, unlisted, version, under_rancher, ready)
    return await in_thread(judge_copies, configuration, facts)


async def _newest_version(api: KubeApi) -> str:
    nodes = await _if_answered(api.list("/api/v1/nodes", "node-role.kubernetes.io/etcd=true")) or []
    versions = [node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "") for node in nodes]
    return max(versions, key=lambda text: list(map(int, re.findall("[0-9]{1,9}", text))), default="")


async def _list_records(api: KubeApi) -> list[Document]:
    try:
        return await api.list(RECORDS)
    except NotFoundError:  # The CRD is not installed yet.
        return []


async def _list_copies(configuration: Configuration) -> tuple[list[Copy], list[str]]:
    try:
        async with open_storage(configuration.settings, make_state=False) as storage:
            stores = [store for store in storage.stores.values() if store.config.record_kind]
            listed = await asyncio.gather(*(_if_answered(list_with_notes(store)) for store in stores))
    except CoordinatorError:
        return [], ["the stores"]
    unlisted = [f"the {s.name} store" for s, found in zip(stores, listed, strict=True) if found is None]
    copies = (copy for found in listed for copy in found or ())
    return [copy for copy in copies if TRAITS[copy.datastore].known_to_k3s], unlisted


async def _if_answered(request: Awaitable[T]) -> T | None:
    """Return the request's result, or None if it fails or times out."""
    with contextlib.suppress(CoordinatorError, TimeoutError):
        async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
            return await request
    return None


def judge_copies(configuration: Configuration, facts: CopyFacts) -> list[Finding]:
    """Return a warning for each reason why the server or Rancher could not restore, or would delete, copies.

    A setting that would produce such copies gets its warning even before any of them exists. With no
    warnings, the one finding is "ok", or "skipped" if something could not be listed.
    """
    subject = Subject(configuration.settings.distribution)
    warnings = [
        subject.warning(check, f"{cause}. {_name_a_few(copies)}", remedy)
        for find in (_wrong_directory, _no_s3_access, _encrypted, _zipped, _pruned_by_server)
        for check, cause, copies, remedy in find(configuration, facts)
    ]
    if facts.unlisted:
        why = f"{' and '.join(facts.unlisted)} could not be listed within {CHECK_TIMEOUT_SECONDS:.0f} s"
        return [*warnings, subject.skipped("copies", why)]
    restorer = "Rancher" if facts.under_rancher else configuration.settings.distribution
    detail = f"nothing was found that keeps {restorer} from restoring a copy"
    return warnings or [subject.ok("copies", detail)]


_Problems = Iterator[tuple[str, str, list[Copy], str]]  # The check's name, the cause, the copies, the remedy.


def _wrong_directory(configuration: Configuration, facts: CopyFacts) -> _Problems:
    settings = configuration.settings
    usual = settings.server_directory / "db" / "snapshots"
    if not (facts.under_rancher and configuration.cluster):
        return
    if os.path.realpath(settings.snapshot_directory) != os.path.realpath(usual):
        yield (
            "local copies",
            f"Rancher looks for a local copy only in {usual}, and ours are in {settings.snapshot_directory}; "
            f"{_DELETES_FIRST}",
            [copy for copy in facts.copies if not copy.shared],
            f"leave etcd-snapshot-dir unset, and move the copies to {usual} and their .metadata beside it",
        )


def _no_s3_access(configuration: Configuration, facts: CopyFacts) -> _Problems:
    cluster = configuration.cluster
    if not (facts.under_rancher and cluster and configuration.settings.uses_s3):
        return
    if unknown := _missing_s3_setting(configuration, cluster.values):
        yield (
            "s3 copies",
            f"Rancher cannot download our S3 copies, since it does not have {unknown}; {_DELETES_FIRST}",
            [copy for copy in facts.copies if copy.shared],
            "set the same endpoint, bucket, folder, keys and CA in the cluster's etcd settings in Rancher, "
            "and remove the coordinator's own; until then, run 'coordinator restore NAME --to FILE' and "
            "follow its steps",
        )


def _missing_s3_setting(configuration: Configuration, theirs: Mapping[str, Any]) -> str:
    """Describe what the k3s or RKE2 server would lack to read our S3 copies in a restore by Rancher.

    `theirs` holds the server's own settings, by flag name. Returns words for a message, like "the CA file
    /etc/ca.pem", or an empty string if nothing is lacking.
    """
    settings, sources = configuration.settings, configuration.settings.sources
    if _SECRET in theirs:
        return f"the settings in Secret {theirs[_SECRET]}, which cannot be read during a restore"
    if not _share_a_folder(configuration, theirs):
        return f"s3://{settings.etcd_s3_bucket}/{settings.etcd_s3_folder} at {settings.etcd_s3_endpoint}"
    flags = sources.node_args.flags if sources.node_args else {}
    has_keys = "etcd-s3-access-key" in theirs or flags.get("etcd-s3-access-key") == REDACTED
    if not has_keys and any(name.startswith(("etcd-s3-access-key", _SECRET)) for name in sources.own):
        return "any keys, unless the nodes have an IAM role for the bucket"
    # A record carries our CA setting. Rancher can use an inline certificate, but not our file's path.
    ca = settings.etcd_s3_endpoint_ca.strip()
    their_ca = str(theirs.get("etcd-s3-endpoint-ca", "")).strip()
    if ca and ca != their_ca and not ca.startswith(_INLINE_CERTIFICATE):
        return f"the CA file {ca[:_LONGEST_NAME]}"
    return ""


def _encrypted(configuration: Configuration, facts: CopyFacts) -> _Problems:
    kind = configuration.settings.distribution
    encrypted = [copy for copy in facts.copies if copy.name.endswith(AGE_SUFFIX)]
    remedy = "restore them only with 'coordinator restore NAME --to FILE --identity-file KEY'"
    if ready := [copy for copy in encrypted if copy.location in facts.ready]:
        yield (
            "encrypted records",
            f"{kind} has recorded encrypted copies as ready to use, but cannot decrypt them"
            + (f"; {_DELETES_FIRST}" if facts.under_rancher else ""),
            ready,
            f"{remedy}, and keep 'coordinator serve' running, which corrects the records",
        )
    encrypts_s3 = configuration.settings.uses_s3 and configuration.settings.encrypt_to
    if facts.under_rancher and (encrypted or encrypts_s3):
        yield (
            "encrypted copies",
            f"Rancher cannot restore an encrypted copy, yet offers it whenever {kind} has made its record "
            f"again; {_DELETES_FIRST}",
            encrypted,
            f"{remedy}, or replace encrypt-to with etcd-s3-sse",
        )
    elif encrypted:
        yield "encrypted copies", f"{kind} cannot restore an encrypted copy by itself", encrypted, remedy


def _zipped(configuration: Configuration, facts: CopyFacts) -> _Problems:
    settings = configuration.settings
    zipped = [copy for copy in facts.copies if copy.name.endswith(ZIP_SUFFIX)]
    if not (zipped or settings.etcd_snapshot_compress):
        return
    release = re.match(r"v1\.([0-9]{1,3})\.([0-9]{1,3})", facts.version)
    if release and not _has_zip_bug(int(release[1]), int(release[2])):
        return
    ours = f"this cluster runs {release[0]}" if release else "this cluster's version is not known"
    how = f"through Rancher; {_DELETES_FIRST}" if facts.under_rancher else "from S3 or by its full path"
    yield (
        "zipped copies",
        f"{settings.distribution} releases since March 2026 that lack the fix for k3s#14526 ({ours}) cannot "
        f"restore a zipped copy {how}",
        zipped,
        "set etcd-snapshot-compress to false, and restore a zipped copy with 'coordinator restore NAME "
        "--to FILE'",
    )


def _has_zip_bug(minor: int, patch: int) -> bool:
    return minor >= min(_FIRST_PATCH_WITH_ZIP_BUG) and patch >= _FIRST_PATCH_WITH_ZIP_BUG.get(minor, 0)


def _pruned_by_server(configuration: Configuration, facts: CopyFacts) -> _Problems:
    if not ((cluster := configuration.cluster) and configuration.settings.uses_s3):
        return
    count = str(cluster.values.get("etcd-s3-retention", "")).strip()
    prunes = re.fullmatch("[0-9]{1,9}", count) and int(count)
    if not (prunes and _share_a_folder(configuration, cluster.values)):
        return
    kind = cluster.distribution
    yield (
        "manual snapshots",
        f"{kind} has etcd-s3-retention {count}, so a manual snapshot in "
        f"{'Rancher or ' * facts.under_rancher}{kind} deletes all but the newest {count} objects named "
        f"{ON_DEMAND_PREFIX}* in the folder, ours and held ones included, even while its own snapshots are "
        "disabled",
        [copy for copy in facts.copies if copy.shared and copy.name.startswith(ON_DEMAND_PREFIX)],
        f"move etcd-s3-retention from {kind}'s settings to the coordinator's, or use another prefix, as in "
        "'coordinator save --name manual'; 'coordinator fetch' any listed copy that must stay",
    )


def _share_a_folder(configuration: Configuration, theirs: Mapping[str, Any]) -> bool:
    """Tell whether the server's own S3 settings name the endpoint, bucket and folder that we use."""

    def place(endpoint: str, bucket: str, folder: str) -> tuple[str, str, str]:
        host = split_endpoint(endpoint)[1].lower().removesuffix(":443")
        # A bucket's name is the same at each of AWS's regional endpoints.
        host = "aws" if host.endswith(".amazonaws.com") else host
        return host, bucket.strip().removeprefix("s3://").strip("/"), clean_folder(folder)

    settings = configuration.settings
    try:
        return place(settings.etcd_s3_endpoint, settings.etcd_s3_bucket, settings.etcd_s3_folder) == place(
            str(theirs.get("etcd-s3-endpoint", "s3.amazonaws.com")),
            str(theirs.get("etcd-s3-bucket", "")),
            str(theirs.get("etcd-s3-folder", "")),
        )
    except UsageError:  # The server's settings cannot be ours, which have passed the same parsers.
        return False


def _name_a_few(copies: Sequence[Copy]) -> str:
    """Name a few of the copies, held ones first and then the newest, and count the rest."""
    if not copies:
        return "No such copy was seen yet"
    ordered = sorted(copies, key=lambda copy: (copy.hold is not None, copy.created), reverse=True)
    shown = [
        f"{copy.name[:_LONGEST_NAME]} ({copy.store}{', held' if copy.hold else ''})"
        for copy in ordered[:_NAMES_SHOWN]
    ]
    rest = len(copies) - len(shown)
    more = f" and {rest} more that 'coordinator ls' shows" if rest else ""
    return f"This affects {', '.join(shown)}{more}"

"""Chooses for each node the recovery kit that fits the point, and says what that kit lacks."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePosixPath

from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError
from coordinator.core.names import token_hash
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.host.kit import Kit
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.recover.planning.contents import EncryptedValue
from coordinator.recover.planning.point import LoadedPoint
from coordinator.repository.kits import StoredKit
from coordinator.restore.kits import all_kits, kits_for, open_kit
from coordinator.restore.sources import Stores

_MOST_TRIED = 30  # Kits of one node. Each costs a download.
_KMS = "kms:"


@dataclass(frozen=True)
class KitChoice:
    """A node's best kit. Without one, `missing` says why none of its kits can be used."""

    missing: Sequence[str]
    stored: StoredKit | None = None
    kit: Kit | None = field(default=None, repr=False)
    passed_over: Sequence[str] = ()  # Why each likelier kit was not taken.


@dataclass(frozen=True)
class KitChoices:
    """The choice for each node of which the stores have a kit."""

    by_node: Mapping[str, KitChoice]
    why_none: str = "no recovery kit is stored"  # For any other node.

    def __getitem__(self, node: str) -> KitChoice:
        return self.by_node.get(node) or KitChoice([self.why_none])

    def opened(self) -> dict[str, tuple[datetime, Kit]]:
        """Return each node's kit with the time at which it was made, the newest first."""
        found = [
            (node, (one.stored.note.time, one.kit))
            for node, one in self.by_node.items()
            if one.stored and one.kit
        ]
        return dict(sorted(found, key=lambda pair: pair[1][0], reverse=True))


async def choose_kits(
    stores: Stores, keys: AgeKeys, point: LoadedPoint, encrypted: Sequence[EncryptedValue]
) -> KitChoices:
    """Choose among the kits of the point's cluster. It raises nothing, since running hosts need no kit."""
    # The data does not show the UID if namespaces are encrypted at rest.
    uid = point.summary.cluster_uid or (point.copy.stated_uid if point.copy else "")
    try:
        ranked = kits_for(await all_kits(stores), uid, point.time or now())
    except CoordinatorError as error:
        return KitChoices({}, f"the kits could not be listed: {error.cause}")
    tokens = point.summary.token_hashes
    return KitChoices(
        {node: await _choose(own, keys, uid, tokens, encrypted) for node, own in ranked.items()}
    )


async def _choose(
    ranked: Sequence[StoredKit],
    keys: AgeKeys,
    uid: str,
    tokens: Sequence[str],
    encrypted: Sequence[EncryptedValue],
) -> KitChoice:
    """Take the likeliest kit that lacks nothing, or else one that has the keys, or else one that opens."""
    if not keys:
        return KitChoice(["identity-file is not set, so its kit cannot be opened"])
    reasons: dict[str, str] = {}  # By label.
    usable: list[tuple[bool, StoredKit, Kit, list[str]]] = []
    fitting = (one for one in ranked if not tokens or one.note.token_hash in (*tokens, ""))
    for stored in itertools.islice(fitting, _MOST_TRIED):
        if any(stored.label == other.label for _, other, _, _ in usable):
            continue  # The same kit in another store.
        try:
            kit = await open_kit(stored, keys)
        except CoordinatorError as error:
            reasons.setdefault(stored.label, error.cause)
            continue
        if uid and kit.manifest.cluster_uid not in ("", uid):  # Its note, which would have told, may be lost.
            reasons[stored.label] = f"the kit {stored.label} is of another cluster"
            continue
        token = (kit.read_role("token") or b"").decode(errors="replace")
        if tokens and token_hash(token) not in tokens:
            reasons[stored.label] = f"the kit {stored.label} does not have the snapshot's token"
            continue
        lacking = await in_thread(missing_keys, kit, encrypted)
        missing = [*(f"the at-rest key {name}" for name in lacking), *kit.manifest.missing]
        usable.append((bool(lacking), stored, kit, missing))
        reasons[stored.label] = f"the kit {stored.label} lacks {', '.join(missing)}"
        if not missing:
            break
    if not usable:
        wrong_token = f"no kit of it has the snapshot's token, whose fingerprint is {' or '.join(tokens)}"
        return KitChoice([next(iter(reasons.values()), wrong_token)])
    _, stored, kit, missing = min(usable, key=lambda one: (one[0], bool(one[3])))
    earlier = itertools.takewhile(lambda label: label != stored.label, reasons)
    return KitChoice(missing, stored, kit, [reasons[label] for label in earlier])


def missing_keys(kit: Kit, encrypted: Sequence[EncryptedValue]) -> list[str]:
    """Return the at-rest keys that the values name, and that a host with this kit would not have.

    A key counts only if it decrypts a value, since a new key can have an old one's name.
    """
    if keys_come_with_snapshot(kit):
        return []
    config = kit.read_role("encryption-config") or b""
    decryptor = AtRestDecryptor(None)
    decryptor.add_keys(config)

    def opens(one: EncryptedValue) -> bool:
        if one.key_name.startswith(_KMS):
            return one.key_name.removeprefix(_KMS).encode() in config
        try:
            decryptor.open(one.etcd_key, one.value)
        except CoordinatorError:
            return False
        return True

    return sorted({one.key_name for one in encrypted if not opens(one)})


def keys_come_with_snapshot(kit: Kit) -> bool:
    """Whether the server writes its own encryption configuration from the snapshot, as k3s and RKE2 do."""
    paths = kit.manifest.paths
    config, own = (
        paths.get("encryption-config"),
        PurePosixPath(paths.get("server-data", "/nowhere"), "server/cred"),
    )
    return kit.manifest.kind != "kubeadm" and (not config or PurePosixPath(config).is_relative_to(own))


def kms_providers(encrypted: Sequence[EncryptedValue]) -> list[str]:
    """Return the names of the KMS providers that the values name. Their keys are in no kit."""
    return sorted({one.key_name.removeprefix(_KMS) for one in encrypted if one.key_name.startswith(_KMS)})

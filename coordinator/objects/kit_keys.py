"""Takes keys for encryption at rest from the recovery kits. They are never written anywhere."""

import structlog

from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError
from coordinator.core.threads import in_thread
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.restore.kits import all_kits, named, open_first
from coordinator.restore.sources import Stores

log = structlog.get_logger()


async def add_keys_from_kits(at_rest: AtRestDecryptor, stores: Stores, keys: AgeKeys) -> bool:
    """Add the kits' keys to `at_rest`, newest first, until it opens the values that it could not.

    Returns whether any kit was read. What goes wrong is only logged, since the objects that need no key can
    still come back.
    """
    try:
        kits = sorted(await all_kits(stores), key=lambda kit: kit.note.time, reverse=True)
    except CoordinatorError as error:
        log.warning(
            "a key for encryption at rest is lacking, and the kits cannot be listed", error=str(error)
        )
        return False
    if kits and not keys:
        log.warning(
            "a key for encryption at rest is lacking; give --identity-file to take it from a recovery kit"
        )
        return False
    has_read = False
    for label in dict.fromkeys(kit.label for kit in kits):
        try:
            _, kit = await open_first(named(kits, label), keys)
        except CoordinatorError as error:
            log.warning(
                "a recovery kit cannot be searched for a key for encryption at rest", error=str(error)
            )
            continue
        has_read |= await in_thread(at_rest.add_keys, kit.read_role("encryption-config") or b"")
        if await in_thread(at_rest.retry):
            log.info("took a key for encryption at rest from a recovery kit", kit=label)
        if not at_rest.lacks_keys:
            break
    return has_read

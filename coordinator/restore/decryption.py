"""Private keys together with their public halves, and the record that one of them has opened a copy."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyrage
import structlog

from coordinator.config.files import read_small_file
from coordinator.core.errors import CoordinatorError
from coordinator.repository.key_proofs import KeyProof, fingerprint, public_key
from coordinator.restore.identities import load_identities
from coordinator.restore.sources import Source

log = structlog.get_logger()

HEAD_BYTES = 256 << 10  # An age file's header and its first chunk of 64 KiB.


class Keyring(list[Any]):
    """The keys of an identity file. pyrage cannot tell an SSH key's public half, so that is kept here."""

    ssh_public_key = ""

    @classmethod
    def load(cls, path: Path) -> "Keyring":
        """Blocking."""
        keys = cls(load_identities(path))
        if isinstance(keys[0], pyrage.ssh.Identity):
            keys.ssh_public_key = _ssh_public_key(path)
        return keys


def recipients_that_open(head: bytes, keys: Sequence[Any]) -> list[str]:
    """Blocking. The public halves of the keys that open the age file which begins with `head`."""
    ssh = keys.ssh_public_key if isinstance(keys, Keyring) else ""
    opening = (key for key in keys if len(keys) == 1 or _opens(head, key))
    found = (ssh if isinstance(key, pyrage.ssh.Identity) else str(key.to_public()) for key in opening)
    return [public_key(recipient) for recipient in found if recipient]


async def record_proof(source: Source, recipients: Sequence[str]) -> None:
    """Note in the bucket that these recipients' keys opened a copy. A refusal stops nothing."""
    store, copy = source.store, source.copy
    if not (store and copy and store.name == "s3"):
        return
    try:
        for recipient in recipients:
            proof = KeyProof(recipient=recipient, opened=copy.name, time=store.now().replace(microsecond=0))
            await store.notes.put(fingerprint(recipient), proof)
    except CoordinatorError as error:
        log.warning("the key opened the copy, but that could not be noted in the bucket", error=str(error))


def _opens(head: bytes, key: Any) -> bool:
    """The head alone ends in an error, but the right key has given the first chunk by then."""
    plain = io.BytesIO()
    with contextlib.suppress(pyrage.DecryptError, OSError):
        pyrage.decrypt_io(io.BytesIO(head), plain, [key])
    return plain.tell() > 0


def _ssh_public_key(path: Path) -> str:
    from Crypto.PublicKey import ECC, RSA

    with contextlib.suppress(OSError, ValueError):
        private = read_small_file(path).strip()
        with contextlib.suppress(ValueError):
            return RSA.import_key(private).public_key().export_key(format="OpenSSH").decode()
        return ECC.import_key(private).public_key().export_key(format="OpenSSH")
    log.warning("the public half of identity-file cannot be read, so it proves no recipient", path=str(path))
    return ""

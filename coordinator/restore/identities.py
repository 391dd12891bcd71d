"""The private keys that open encrypted copies."""

from pathlib import Path
from typing import Any

import pyrage

from coordinator.config.files import read_small_file
from coordinator.core.errors import UsageError, describe

MAGICS = (b"age-encryption.org/v1", b"-----BEGIN AGE ENCRYPTED FILE-----")


class NoKeyError(UsageError):
    """The copy may be sound, but we cannot look inside."""


def load_identities(path: Path) -> list[Any]:
    """Blocking. No error repeats anything of the file."""
    try:
        content = read_small_file(path)
    except OSError as error:
        raise UsageError(f"identity-file: cannot read {path}: {describe(error)}", "fix the path") from None
    try:
        if b"PRIVATE KEY-----" in content:
            return [pyrage.ssh.Identity.from_buffer(content)]
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
        if lines:
            return [pyrage.x25519.Identity.from_str(line) for line in lines]
    except (pyrage.IdentityError, UnicodeError):
        pass
    raise UsageError(
        f"identity-file: {path} must hold AGE-SECRET-KEY-1… lines, as age-keygen writes them, "
        "or an SSH private key without a passphrase"
    )

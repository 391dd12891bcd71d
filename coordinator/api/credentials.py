"""The API's tokens and certificate, followed as their files rotate."""

import asyncio
import contextlib
import hmac
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import structlog

from coordinator.app.service_lock import api_token
from coordinator.config.fields import check_certificate_file
from coordinator.config.files import read_small_file, require_small_file
from coordinator.config.settings import Settings
from coordinator.core.errors import UsageError, describe

log = structlog.get_logger()

Rights = Literal["all", "save"]
CERTIFICATE_POLL_SECONDS = 1.0
_REREAD_SECONDS = 2.0


def save_token(settings: Settings, full: str) -> str:
    """Blocking."""
    if (token := settings.secret("api-save-token")) and token == full:
        raise UsageError("api-save-token equals api-token, so it would limit nobody", "give it another value")
    return token


class Tokens:
    def __init__(self, settings: Settings) -> None:
        """Blocking."""
        self._settings = settings
        self._full = api_token(settings, create=True)
        self._save = save_token(settings, self._full)
        self._rereading: asyncio.Future[None] | None = None

    async def rights_of(self, offered: bytes) -> Rights | None:
        if self._settings.api_token_file or self._settings.api_save_token_file:
            # Callers share one read, so that they cannot use up the threads before their token is checked.
            # If the file does not answer, the tokens that were last read count.
            if self._rereading is None or self._rereading.done():
                self._rereading = asyncio.get_running_loop().run_in_executor(None, self._reread)
            await asyncio.wait([self._rereading], timeout=_REREAD_SECONDS)
        # The lesser first: if a rotation makes the two equal, nobody gains the right to delete.
        if self._save and hmac.compare_digest(offered, self._save.encode()):
            return "save"
        return "all" if hmac.compare_digest(offered, self._full.encode()) else None

    def _reread(self) -> None:
        """A file that is being replaced locks nobody out."""
        with contextlib.suppress(UsageError):
            self._full = self._settings.secret("api-token") or self._full
        with contextlib.suppress(UsageError):
            self._save = self._settings.secret("api-save-token")


class Certificate:
    """Listen with `context`. Each handshake switches to the newest pair of files that could be loaded."""

    def __init__(self, cert: Path, key: Path) -> None:
        """Blocking."""
        self._files = cert, key
        self._content = self._read()
        self.context = self._newest = self._load()
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._newest)

    async def follow(self, on_success: Callable[[], object] = lambda: None) -> None:
        while True:
            await asyncio.sleep(CERTIFICATE_POLL_SECONDS)
            await asyncio.to_thread(self.refresh)
            on_success()

    def refresh(self) -> None:
        if (content := self._read()) == self._content:
            return
        self._content = content
        try:
            self._newest = self._load()
        except UsageError as error:
            log.warning("the API keeps its earlier certificate", error=str(error))
        else:
            log.info("the API uses its renewed certificate")

    def _read(self) -> list[bytes]:
        try:
            for path in self._files:
                require_small_file(path)
            return [read_small_file(path) for path in self._files]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        cert, key = self._files
        check_certificate_file("api-tls-cert", cert)
        check_certificate_file("api-tls-key", key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise UsageError(
                f"api-tls-cert and api-tls-key: cannot use {cert} and {key}: {describe(error)}",
                "name a PEM certificate and its unencrypted key",
            ) from None
        return context


def certificate_of(settings: Settings) -> Certificate | None:
    """Blocking."""
    if settings.api_tls_cert is None or settings.api_tls_key is None:
        if not (settings.listens_on_loopback or settings.api_insecure):
            raise UsageError(
                f"api-listen {settings.api_listen} is not on loopback, so the token would travel in "
                "the clear",
                "set api-tls-cert and api-tls-key, or api-insecure",
            )
        return None
    return Certificate(settings.api_tls_cert, settings.api_tls_key)

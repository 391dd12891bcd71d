"""Checks the URLs of `notify-url`, and sends each a test message if that is asked for."""

import asyncio

from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.timeouts import TIMEOUTS
from coordinator.status.check.findings import Finding, Subject
from coordinator.status.notifications.incidents import trial_message
from coordinator.status.notifications.receivers import Receiver, is_configured, read_receivers, send

NOTIFICATIONS = Subject("notifications")


async def check_notifications(settings: Settings, *, send_test: bool = False) -> list[Finding]:
    """Return a finding for each URL. Without `send_test`, no receiver is called."""
    if not is_configured(settings):
        if send_test:
            return [NOTIFICATIONS.failed("notify-url", "is not set", "set notify-url or notify-url-file")]
        return [NOTIFICATIONS.skipped("notify-url", "is not set")]
    try:
        receivers = await read_receivers(settings)
    except UsageError as error:
        return [NOTIFICATIONS.error("notify-url", error, "correct that setting")]
    message = trial_message(settings.cluster_title, settings.node) if send_test else None

    async def check(receiver: Receiver) -> Finding:
        try:
            await send(receiver, message, TIMEOUTS.notify_attempt)
        except CoordinatorError as error:
            return NOTIFICATIONS.error("notify-url", error, "correct that setting")
        result = "took the test message" if message else "is well formed; --notify sends it a test message"
        return NOTIFICATIONS.ok("notify-url", f"{receiver.name} {result}")

    return await asyncio.gather(*map(check, receivers))

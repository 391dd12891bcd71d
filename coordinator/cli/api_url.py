"""Knows which commands can use api-url, and makes every other one say that it does not.

A flag is meant for this one command, so it is refused. A variable or a settings file is often shared with
`save`, and must not stop a restore, so it gives a warning.
"""

import os
from collections.abc import Mapping
from typing import Any

import structlog

from coordinator.config.settings import Configuration, variable_name
from coordinator.core.errors import UsageError

# The commands that hand their work to the service at api-url, each with the options that make it work alone.
CLIENTS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("save", "prune", "delete", "hold", "release", "defrag"), ()),
    "ls": ("as_of", "store"),
    "status": ("fleet",),
}
# Even the flag gives these only a warning. Refusing it would stop a service's backups, or a look at a bucket.
_NEVER_REFUSED = ("serve", "ls")


def asks_service(name: str, options: Mapping[str, Any]) -> bool:
    """Whether the command `name`, with these options of its own, hands its work to a service."""
    return name in CLIENTS and not _working_alone(name, options)


def say_if_unused(
    name: str, options: Mapping[str, Any], flags: Mapping[str, object], configuration: Configuration
) -> None:
    """Raise `UsageError` or log a warning if api-url is set, and the command `name` cannot use it.

    `options` are the command's own, and `flags` the settings on its command line.
    """
    # `recover undo` loads no settings, so only its flags and variables are known.
    variable = variable_name("api-url")
    if "api-url" in flags:
        origin = "--api-url" if flags["api-url"] else ""
    elif configuration.settings.api_url:
        origin = configuration.given["api-url"].origin
    else:
        origin = f"${variable}" if os.environ.get(variable) else ""
    if not origin or name == "config" or asks_service(name, options):  # `config` shows it.
        return
    title = " ".join([name.replace("_", " "), *_working_alone(name, options)])
    if name == "check":
        text = "'check' uses api-url only to see that the service answers, and tests this machine's settings"
    elif "api-url" in flags and name not in _NEVER_REFUSED:
        raise UsageError(
            f"'{title}' cannot use --api-url, since it always works on this machine, by its own settings",
            "drop the flag, and run the command where the service runs or give it the service's settings",
        )
    else:
        text = f"'{title}' cannot use api-url, and works on this machine, by its own settings"
    structlog.get_logger().warning(text, origin=origin)


def _working_alone(name: str, options: Mapping[str, Any]) -> list[str]:
    """Return the flags that were given and that keep the command from asking a service."""
    given = (one for one in CLIENTS.get(name, ()) if options.get(one) not in (None, False))
    return [f"--{one.replace('_', '-')}" for one in given]

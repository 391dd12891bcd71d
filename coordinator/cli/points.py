"""The options and set-up shared by the commands that look into the past."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import click

from coordinator.config.settings import Settings

if TYPE_CHECKING:
    from coordinator.objects.inspector import Inspector

namespace_option = click.option("--namespace", "-n", default="", metavar="NAME", help="Only this namespace.")
kind_option = click.option(
    "--kind", "kinds", multiple=True, metavar="KIND[/NAME]", help="Only this kind or object. Repeatable."
)
skip_hash_check_option = click.option(
    "--skip-hash-check",
    is_flag=True,
    help="Accept a file that has no checksum, such as a copy of member/snap/db, if its pages are sound.",
)


def moment_options(function: Callable[..., Any]) -> Callable[..., Any]:
    revision = click.option(
        "--at-revision", type=click.IntRange(1, 2**63 - 1), metavar="N", help="A revision in the journal."
    )
    time = click.option(
        "--at-time", metavar="TIME", help="A time in the journal: RFC 3339, '10 minutes ago' or 'now'."
    )
    return revision(time(function))


@contextlib.asynccontextmanager
async def inspector(settings: Settings) -> AsyncIterator["Inspector"]:
    from coordinator.objects.inspector import Inspector
    from coordinator.repository.storage import open_storage
    from coordinator.restore.config import RestoreConfig

    async with open_storage(settings, make_state=False) as storage:
        yield Inspector(settings, storage.stores, RestoreConfig.of(settings))

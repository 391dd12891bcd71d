"""The options and set-up shared by the commands that look into the past."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coordinator.core.files import absolute

if TYPE_CHECKING:
    pass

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


def output_option(*formats: str) -> Callable[[Any], Any]:
    choice = click.Choice(formats, case_sensitive=False)
    return click.option("--output", "-o", type=choice, default=formats[0], help="How to print the result.")


def absolute_path(_: click.Context, __: click.Parameter, text: str | None) -> Path | None:
    if text is not None and (not text.strip() or text == "-"):
        raise click.BadParameter("expected a path")
    return None if text is None else absolute(text)

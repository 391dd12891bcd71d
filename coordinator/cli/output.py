"""Results on stdout."""

import errno
import json
from collections.abc import Iterable, Sequence

import click

from coordinator.core.errors import describe

_LONGEST_LINE = 4000


def printable(text: object) -> str:
    """Names come from buckets and disks, and must not be able to steer a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, err: bool = False) -> None:
    """Aligned with spaces and never wrapped, so that awk and grep can read it."""
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join(" ".join(map(str.ljust, row, widths)).rstrip() for row in cells), err=err)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def complain(message: str, kind: str = "error") -> None:
    click.echo(f"{kind}: {printable(message)}", err=True)


def print_error(text: str) -> None:
    """Print the error that ends a command. A line that repeats a huge input loses its middle."""
    half = _LONGEST_LINE // 2
    for line in map(printable, f"error: {text}".split("\n")):
        click.echo(line if len(line) <= _LONGEST_LINE else f"{line[:half]}...{line[-half:]}", err=True)


def report_lost_output(error: OSError) -> None:
    """Say that stdout could not be written. A reader that left by choice, like `head`, needs no message."""
    if error.errno != errno.EPIPE:
        cause = "it is closed" if error.errno == errno.EBADF else describe(error)
        complain(
            f"cannot write to stdout: {cause}; the command ran, but its output is lost, so send it elsewhere"
        )

"""Progress bars on stderr, where that is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from coordinator.backup.models import Round
from coordinator.cli.output import printable

if TYPE_CHECKING:
    from coordinator.restore.sources import RestoreSource


@contextlib.contextmanager
def download_bar() -> Iterator[Callable[["RestoreSource", int], None] | None]:
    with _bars() as update:
        if update is None:
            yield None
        else:
            yield lambda source, done: update(
                source.location.rpartition("/")[2], done, source.copy.size if source.copy else 0
            )


@contextlib.contextmanager
def _bars() -> Iterator[Callable[[str, int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = (label, progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def update(title: str, done: int, total: int) -> None:
            if title not in tasks:
                tasks[title] = bars.add_task(printable(title), total=None)
            bars.update(tasks[title], completed=done, total=max(total, done) if total else None)

        yield update


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[Round], None] | None]:
    with _bars() as update:
        if update is None:
            yield None
            return

        def show(round_: Round) -> None:
            for member in round_.progress:
                update(f"{member.node} save", member.received, member.total)
                if member.uploaded is not None:
                    # The zip's final size is not known yet, so it is estimated from the part that is.
                    expected = member.stored * member.total // member.received if member.received else 0
                    update(f"{member.node} upload", member.uploaded, expected)

        yield show

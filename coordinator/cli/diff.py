import click

from coordinator.cli.options import (
    kind_option,
    moment_options,
    namespace_option,
    output_option,
    skip_hash_check_option,
)
from coordinator.cli.output import print_json, print_table
from coordinator.cli.running import inspector, run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.errors import UsageError
from coordinator.core.times import Moment, now
from coordinator.objects.selection import Selection


@command
@click.argument("sides", nargs=-1, metavar="A B")
@namespace_option
@kind_option
@moment_options
@skip_hash_check_option
@output_option("table", "json")
def diff(
    configuration: Configuration,
    sides: tuple[str, ...],
    namespace: str,
    kinds: tuple[str, ...],
    at_revision: int | None,
    at_time: str | None,
    output: str,
    skip_hash_check: bool = False,
) -> None:
    """Show the objects that were added, changed and removed from A to B.

    Each is a snapshot, a time like '10 minutes ago', rev:N or 'live'. --at-time or --at-revision may stand
    for A, and B defaults to live. No values are printed.
    """
    from coordinator.objects.contents import Difference, differences
    from coordinator.objects.inspector import LIVE, RecoveryPoint

    time, selection = now(), Selection.of(namespace, kinds, need_names=False)
    points = [
        RecoveryPoint(moment=moment)
        if (moment := Moment.in_text(side, time))
        else RecoveryPoint(side, None, skip_hash_check)
        for side in sides
    ]
    if first := Moment.of(at_revision, at_time, time):
        points = (
            [RecoveryPoint(points[0].snapshot, first), points[1]]
            if len(points) == 2 and not points[0].moment
            else [RecoveryPoint(moment=first), *points]
        )
    if len(points) not in (1, 2):
        raise UsageError("give two things to compare, like: coordinator diff '1 hour ago' live")
    old, new, *_ = *points, RecoveryPoint(LIVE)

    async def work() -> list[Difference]:
        async with inspector(configuration.settings) as inspecting:
            return differences(
                await inspecting.summaries(old, selection), await inspecting.summaries(new, selection)
            )

    found = run_until_signal(work)
    if output == "json":
        print_json({"changes": [row.model_dump(mode="json") for row in found]})
    else:
        print_table(
            ("Change", "Kind", "Namespace", "Name"),
            ((r.change, r.kind, r.namespace or "-", r.name) for r in found),
        )

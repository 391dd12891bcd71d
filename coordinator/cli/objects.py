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
from coordinator.core.times import Moment, now
from coordinator.objects.selection import Selection


@command
@click.argument("snapshot", default="latest")
@namespace_option
@kind_option
@moment_options
@skip_hash_check_option
@output_option("table", "wide", "json")
def objects(
    configuration: Configuration,
    snapshot: str,
    namespace: str,
    kinds: tuple[str, ...],
    at_revision: int | None,
    at_time: str | None,
    output: str,
    skip_hash_check: bool = False,
) -> None:
    """Show what a snapshot holds, by kind and namespace, largest first. With -o wide, each object.

    SNAPSHOT is a name, a path, an s3:// URL, 'live' or 'latest', which is the default. No values are printed.
    """
    from coordinator.objects.contents import Inventory, inventory
    from coordinator.objects.inspector import RecoveryPoint

    point = RecoveryPoint(snapshot, Moment.of(at_revision, at_time, now()), skip_hash_check)
    selection = Selection.of(namespace, kinds, need_names=False)

    async def work() -> Inventory:
        async with inspector(configuration.settings) as inspecting:
            return inventory(await inspecting.summaries(point, selection))

    found = run_until_signal(work)
    if output == "json":
        print_json(found.model_dump(mode="json"))
    elif output == "wide":
        rows = ((row.kind, row.namespace or "-", row.name, row.size, row.revision) for row in found.objects)
        print_table(("Kind", "Namespace", "Name", "Size", "Revision"), rows)
    else:
        print_table(
            ("Kind", "Namespace", "Count", "Size"),
            ((g.kind, g.namespace or "-", g.count, g.size) for g in found.groups),
        )

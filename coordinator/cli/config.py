"""`coordinator config`: prints the settings in effect."""

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import print_json, print_table
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.config.shown import as_text, destination_rows, shown_settings

_WIDEST_VALUE = 100
_DEFAULT_ORIGIN = "default"


@command
@click.option("--set", "only_set", is_flag=True, help="Leave out the settings that nothing has set.")
@output_option("table", "json")
def config(configuration: Configuration, only_set: bool, output: str) -> None:
    """Show each setting's value and where it came from. Secrets are hidden."""
    shown = shown_settings(configuration)
    if output != "json":
        shown += destination_rows(configuration)
    if only_set:
        shown = [(name, value, origin) for name, value, origin in shown if origin != _DEFAULT_ORIGIN]
    if output == "json":
        document = {name: {"value": value, "origin": origin} for name, value, origin in shown}
        for problem in configuration.settings.problems:
            if problem.setting in document:
                document[problem.setting]["problem"] = str(problem)
        print_json(document)
        return
    rows = [(name, _shorten(as_text(value)) or "-", origin) for name, value, origin in shown]
    print_table(("Setting", "Value", "Origin"), rows)
    if configuration.cluster and configuration.cluster.no_etcd:
        click.echo(f"warning: {configuration.cluster.no_etcd}", err=True)


def _shorten(text: str) -> str:
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."

"""`coordinator kit`: lists and extracts recovery kits."""

import click


@click.group
def kit() -> None:
    """List and extract recovery kits: the keys and settings that a host needs and etcd lacks."""

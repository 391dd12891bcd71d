"""Lets a round prove and hold its copies before it ends."""

from coordinator.app.coordinator import Coordinator


def attach_gate(coordinator: Coordinator) -> None:
    pass

"""Puts defragmentation together from the coordinator's parts."""

from collections.abc import Coroutine
from typing import Any

from coordinator.app.coordinator import Coordinator


def defrag_jobs(coordinator: Coordinator) -> list[Coroutine[Any, Any, None]]:
    return []

"""Chooses each host's recovery kit for a plan, and opens that kit again on the host."""

from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError, NotFoundError
from coordinator.host.kit import Kit
from coordinator.recover.plan import PlannedHost
from coordinator.restore.kits import all_kits, open_kit
from coordinator.restore.sources import Stores


async def open_planned_kit(host: PlannedHost, stores: Stores, keys: AgeKeys) -> Kit | None:
    """Open the kit that the plan names for the host, from any store. Returns None if it names none."""
    if not host.kit:
        return None
    errors: list[CoordinatorError] = []
    for stored in await all_kits(stores):
        if stored.label == host.kit and host.kit_sha256 in ("", stored.note.sha256):
            try:
                return await open_kit(stored, keys)
            except CoordinatorError as error:
                errors.append(error)
    raise next(
        iter(errors),
        NotFoundError(
            f"no store that answers has {host.node}'s recovery kit {host.kit}",
            "use the settings with which the plan was made, or make a new plan",
        ),
    )

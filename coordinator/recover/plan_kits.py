"""Opens the recovery kit that a plan has chosen for a host."""

from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError, NotFoundError
from coordinator.host.kit import Kit
from coordinator.recover.plan import PlannedHost
from coordinator.restore.kits import all_kits, named, open_kit
from coordinator.restore.sources import Stores


async def open_planned_kit(host: PlannedHost, stores: Stores, keys: AgeKeys) -> Kit:
    """Open the kit that the plan names for the host, from any store."""
    errors: list[CoordinatorError] = []
    for stored in named(await all_kits(stores), host.kit):
        try:
            return await open_kit(stored, keys, host.kit_sha256)
        except CoordinatorError as error:
            errors.append(error)
    raise next(
        iter(errors),
        NotFoundError(
            f"no store that answers has {host.node}'s recovery kit {host.kit}",
            settings_remedy(stores),
        ),
    )


def settings_remedy(stores: Stores) -> str:
    """Return the remedy for stores that lack something of the plan's."""
    remedy = "use the settings with which the plan was made"
    if any(store.shared for store in stores.values()):
        return f"{remedy}, or make a new plan for all hosts"
    return f"{remedy}; the present ones name no remote store, so check --config or COORDINATOR_CONFIG"

"""Finds the objects that `get` asks for."""

from collections.abc import Collection
from dataclasses import dataclass, field

from coordinator.core.errors import PermanentError
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment
from coordinator.kube.documents import Document
from coordinator.objects.contents import ObjectVersion
from coordinator.objects.documents import open_each
from coordinator.objects.kind_search import by_any_name
from coordinator.objects.selection import OTHER, Ref, Selection, one_of_each
from coordinator.objects.source import ObjectSource, RecoveryPoint


@dataclass
class Found:
    """The objects that `get` found, in kubectl's order, and why others cannot be shown."""

    documents: list[Document] = field(default_factory=list)
    unreadable: dict[Ref, PermanentError] = field(default_factory=dict)


async def get_objects(
    source: ObjectSource, selection: Selection, point: RecoveryPoint | None, *, all_namespaces: bool
) -> Found:
    """Return the selected objects at `point`, or without one at the newest point that is backed up.

    A name must match exactly one object, unless `all_namespaces` is set. A kind without a name means those in
    the selection's namespace or in `default`, as in kubectl.
    """
    at_rest = await source.at_rest_if_readable()
    where = "at that point" if point else "at the newest backed-up point"
    point = point or RecoveryPoint(moment=Moment() if await source.current_journal() else None)
    resources: set[str] = set()

    async def search(selection: Selection) -> dict[Ref, ObjectVersion]:
        parts = [part for part in _names_and_kinds(selection, all_namespaces) if part.items]
        both = Selection("", selection.items)  # It turns most objects down more quickly.

        def wanted(ref: Ref) -> bool:
            resources.add(ref.resource)
            return ref.resource != OTHER and both.includes(ref) and any(part.includes(ref) for part in parts)

        return await read(wanted, ObjectVersion.of)

    async with source.opened(point) as read:
        selection, versions = await by_any_name(
            source, selection, [read], search, lambda _: resources, must_exist=True
        )
    refs = await in_thread(_choose, selection, versions, all_namespaces, where, source.advice_without_journal)
    chosen = {ref: versions[ref] for ref in refs}
    await source.gains_keys(at_rest, chosen.values())
    found = Found()
    await in_thread(found.documents.extend, open_each(chosen, at_rest, found.unreadable))
    return found


def _names_and_kinds(selection: Selection, all_namespaces: bool) -> tuple[Selection, Selection]:
    """Split a selection into the named objects and the whole kinds."""
    listed = "" if all_namespaces else selection.namespace or "default"
    return (
        Selection(selection.namespace, [item for item in selection.items if item[1]]),
        Selection(listed, [item for item in selection.items if not item[1]]),
    )


def _choose(
    selection: Selection, among: Collection[Ref], all_namespaces: bool, where: str, advice: str
) -> list[Ref]:
    named, kinds = _names_and_kinds(selection, all_namespaces)
    chosen = [ref for item in kinds.items for ref in kinds.meant_by(item, among)]
    for item in named.items:
        everywhere = named.meant_by(item, among) if all_namespaces else []
        chosen += everywhere or one_of_each(Selection(named.namespace, [item]), set(among), where, advice)
    return chosen

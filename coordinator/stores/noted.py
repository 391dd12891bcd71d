"""Copies together with the notes on them."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from coordinator.model.copies import Copy
from coordinator.model.drills import Drill
from coordinator.model.names import StoreKind
from coordinator.model.notes import Hold, label_of
from coordinator.stores.base import Store


def hold_clock(stores: Iterable[Store]) -> datetime:
    """The time by which holds end: the earliest, so that one clock that runs ahead ends none."""
    return min(store.now() for store in stores)


async def hold_on(name: str, store: Store, stores: Mapping[StoreKind, Store]) -> Hold | None:
    """A local hold covers the S3 copy too, since S3 may have been down when it was set."""
    for holder in {"local": stores["local"], store.kind: store}.values():
        hold = await holder.notes.get(Hold, label_of(name))
        if hold and hold.applies(hold_clock(stores.values())):
            return hold
    return None


async def list_with_notes(store: Store, others: Iterable[Store] = ()) -> list[Copy]:
    """The clocks of the `others` have a say in whether a hold has ended."""
    copies = await store.list()
    if not copies:
        return copies
    drills, notes = await store.notes.all(Drill), await store.notes.all(Hold)
    now = hold_clock([store, *others])
    holds = {label: hold for label, hold in notes.items() if hold.applies(now)}

    def attach(copy: Copy) -> Copy:
        drill, hold = drills.get(label_of(copy.name)), holds.get(label_of(copy.name))
        return replace(copy, drill=drill, hold=hold) if drill or hold else copy

    return await asyncio.to_thread(lambda: list(map(attach, copies)))


async def stat_with_drill(store: Store, name: str) -> Copy | None:
    copy = await store.stat(name)
    return replace(copy, drill=await store.notes.get(Drill, label_of(name))) if copy else None


async def record_drill(store: Store, name: str, drill: Drill) -> Drill:
    label = label_of(name)
    drill = drill.after(await store.notes.get(Drill, label))
    await store.notes.put(label, drill)
    return drill

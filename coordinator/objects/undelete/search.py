"""Finds the objects that an `undelete` means, and the version of each to create again."""

import difflib
from collections.abc import Callable, Collection, Mapping
from functools import partial

import structlog

from coordinator.core.durations import format_duration
from coordinator.core.errors import NotFoundError, PermanentError, UsageError
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment
from coordinator.datastores.stored_objects import Stored, decode
from coordinator.objects.backed_up_cluster import KUBE_SYSTEM, BackedUpCluster
from coordinator.objects.contents import ObjectVersion
from coordinator.objects.encryption_at_rest import AtRestDecryptor, NoAtRestKeyError
from coordinator.objects.kind_names import DEFINITIONS
from coordinator.objects.selection import Ref, Selection, is_kind, one_of_each
from coordinator.objects.source import ObjectSource, RecoveryPoint
from coordinator.objects.undelete.deletions import ObjectDeletion, deletions
from coordinator.objects.undelete.mass_deletions import deleted_with_definition, deleted_with_namespace
from coordinator.objects.undelete.options import DEFAULTS, UndeleteOptions
from coordinator.objects.undelete.plan import identities, identity
from coordinator.objects.undelete.rules import is_lasting
from coordinator.objects.writing import in_short
from coordinator.restore.find import LATEST
from coordinator.restore.older_versions import naming_older_versions
from coordinator.restore.point_in_time import Journals

log = structlog.get_logger()

_Versions = dict[Ref, ObjectVersion | None]
_Gone = Mapping[Ref, ObjectDeletion]
_RECENT_MILLISECONDS = 3_600_000  # For so long after a CRD's deletion, `-n` may mean its resources.


async def versions_to_undelete(
    source: ObjectSource,
    selection: Selection,
    point: RecoveryPoint | None,
    at_rest: AtRestDecryptor,
    options: UndeleteOptions = DEFAULTS,
    origin: BackedUpCluster | None = None,
) -> _Versions:
    """Return the version to create again for each selected object, and for the Namespaces that hold them.

    With a `point`, the versions are those at that point. Without one, each comes from the journal, from
    just before the object's deletion, and is None if the journal saw only the deletion. If there is no
    journal, or it has stopped, the latest snapshot is used instead.

    If `at_rest` lacks a key that these versions need, it gets the keys of the recovery kits. `origin` learns
    which cluster they are from.
    """
    journal = None if point else await source.current_journal()
    search = partial(
        _Search(source, selection, at_rest, options, origin or BackedUpCluster()).versions, journal, point
    )
    # Without the key, the journal does not show that an object's deletion has begun, so it is read again.
    try:
        versions = await search()
    except NotFoundError:
        if not await source.gains_keys(at_rest):
            raise
        return await search()
    read_without_key = at_rest.lacks_keys
    if await source.gains_keys(at_rest, versions.values()) and read_without_key:
        return await search()
    return versions


class _Search:
    def __init__(
        self,
        source: ObjectSource,
        selection: Selection,
        at_rest: AtRestDecryptor,
        options: UndeleteOptions,
        origin: BackedUpCluster,
    ) -> None:
        self._origin = origin
        self._source, self._selection, self._at_rest, self._options = source, selection, at_rest, options
        named = {name for kind, name in selection.items if is_kind(kind, DEFINITIONS)}
        self._definitions = named if options.with_resources else set()

    async def versions(self, journal: Journals | None, point: RecoveryPoint | None) -> _Versions:
        found, chosen = await (self._in_journal(journal) if journal else self._at(point or RecoveryPoint()))
        chosen |= {Ref.of_namespace(ref.namespace) for ref in chosen} & found.keys()
        return {ref: found[ref] for ref in chosen}

    def _wanted(self, ref: Ref) -> bool:
        return (
            self._selection.includes(ref)
            or ref.resource in ("namespaces", DEFINITIONS)
            or self._is_resource(ref)
        )

    def _is_resource(self, ref: Ref) -> bool:
        return ref.resource in self._definitions and self._selection.namespace in ("", ref.namespace)

    def _around(self, resources: Collection[Ref]) -> Callable[[Ref], bool]:
        """Return a test that also wants the objects which these custom resources can own."""
        namespaces = {ref.namespace for ref in resources}
        return lambda ref: self._wanted(ref) or (is_lasting(ref) and bool({"", ref.namespace} & namespaces))

    async def _at(self, point: RecoveryPoint) -> tuple[_Versions, set[Ref]]:
        async with self._source.opened(point) as read:
            found: _Versions = dict(await read(self._wanted, ObjectVersion.of))
            self._origin.note_namespace(found.get(KUBE_SYSTEM), self._at_rest)
            chosen = one_of_each(
                self._selection,
                set(filter(self._selection.includes, found)),
                "at that point",
                self._source.advice_without_journal,
            )
            if resources := set(filter(self._is_resource, found)):
                found = dict(await read(self._around(resources), ObjectVersion.of))
                chosen |= await in_thread(self._with_dependents, resources, found)
        return found, chosen

    async def _in_journal(self, journal: Journals) -> tuple[_Versions, set[Ref]]:
        gone = await self._deletions(journal, self._wanted)
        self._origin.note_journal(journal)
        chosen = set(filter(self._selection.includes, gone))
        if not self._selection.items:
            chosen = await in_thread(self._last_mass_deletion, gone)
        try:
            chosen = one_of_each(self._selection, chosen, "deleted in the journal")
        except NotFoundError as error:
            lag = format_duration(self._source.settings.journal_interval)
            remedy = f"the journal is up to {lag} behind, so try again if it has only just been deleted"
            raise NotFoundError(error.cause, f"{self._near_name(gone)}{remedy}; {error.remedy}") from None
        lost = {name: set(filter(self._is_resource, _resources_of(name, gone))) for name in self._definitions}
        if resources := {ref for refs in lost.values() for ref in refs}:
            gone = await self._deletions(journal, self._around(resources))
            for name, refs in lost.items():
                chosen |= await in_thread(self._went_with, name, refs, gone)
        for name in self._definitions:
            _log_earlier(
                {ref for ref in gone if ref.resource == name and self._is_resource(ref)} - chosen, gone
            )
        return {ref: deletion.version for ref, deletion in gone.items()}, chosen

    def _near_name(self, gone: _Gone) -> str:
        """Return a question if a deleted namespace or CRD has nearly the name that was given, or ""."""
        typed = [(DEFINITIONS, name) for kind, name in self._selection.items if is_kind(kind, DEFINITIONS)]
        for resource, name in typed if self._selection.items else [("namespaces", self._selection.namespace)]:
            names = sorted(ref.name for ref in gone if ref.resource == resource)
            near = [one for one in names if one.startswith(f"{name}.")]
            if name not in names and (near := near or difflib.get_close_matches(name[:253], names, n=1)):
                return f"did you mean {near[0]}? "
        return ""

    async def _deletions(self, journal: Journals, wanted: Callable[[Ref], bool]) -> _Gone:
        source = self._source
        keys = await source.config.keys()
        async with (
            naming_older_versions(LATEST, source.stores, source.command, Moment()),
            source.scratch_file() as draft,
        ):
            return await journal.read(None, lambda one: deletions(one, wanted, self._at_rest, keys, draft))

    def _went_with(self, definition: str, resources: set[Ref], gone: _Gone) -> set[Ref]:
        """Return a CRD's lost `resources`, and what the garbage collector deleted because they were gone."""
        start = gone[Ref("", DEFINITIONS, definition)].began
        since = {ref: deletion.version for ref, deletion in gone.items() if deletion.began >= start}
        return self._with_dependents(resources, since)

    def _with_dependents(self, owners: set[Ref], among: _Versions) -> set[Ref]:
        """Return the `owners`, and the lasting objects that they own directly or through others. Blocking.

        Those that lack their key are returned too, so that the plan does not start an owner without them.
        """
        opened: dict[Ref, Stored] = {}
        unreadable, found = [], set[Ref]()
        for ref, version in among.items():
            try:
                if version and is_lasting(ref):
                    opened[ref] = decode(self._at_rest.open(version.key, version.value))
            except NoAtRestKeyError:
                found.add(ref)
            except PermanentError:
                unreadable.append(ref)
        if unreadable:
            message = "objects that cannot be read may have belonged to the resources; name one to see why"
            log.warning(message, count=len(unreadable), first=str(min(unreadable)))
        new = set(owners)
        while new:
            found |= new
            names = {identity(opened[ref], ref) for ref in new & opened.keys()}
            new = {
                ref
                for ref in opened.keys() - found
                if any(names.intersection(identities(owner, ref)) for owner in opened[ref].owners)
            }
        return found

    def _last_mass_deletion(self, gone: _Gone) -> set[Ref]:
        """Return the objects in `gone` that `-n` alone means. Blocking.

        That is the namespace's last mass deletion, as `deleted_with_namespace` defines it, unless resources
        went with a CRD before it. Raises `UsageError` if either could be meant.
        """
        namespace, options = self._selection.namespace, self._options
        began = {ref: deletion.began for ref, deletion in gone.items() if self._selection.includes(ref)}
        itself = gone.get(Ref.of_namespace(namespace))
        chosen = deleted_with_namespace(namespace, began, itself.back if itself else None)
        if not chosen:
            return chosen
        start, is_whole = min(map(began.__getitem__, chosen)), Ref.of_namespace(namespace) in chosen
        instead: set[Ref] = set()
        for ref, definition in sorted(gone.items()):
            earlier = _resources_of(ref.name, gone) - chosen if ref.resource == DEFINITIONS else set()
            if not (resources := earlier & began.keys()):
                continue
            command = options.undelete(f"crd/{ref.name}", "--with-resources")
            if not is_whole and definition.back and definition.back > start:
                instead |= self._went_with(ref.name, resources, gone) & began.keys()
            elif all(gone[one].back for one in resources):
                continue
            elif is_whole or start.time - definition.began.time > _RECENT_MILLISECONDS:
                log.warning("resources that went with a CRD earlier stay gone", to_bring_them_back=command)
            else:
                named = [f"{one.resource}/{one.name}" for one in sorted(chosen) if is_lasting(one)]
                words = named if len(named) <= 10 else [f"--at-revision={start.revision - 1}"]
                raise UsageError(
                    f"{namespace} lost resources with the CRD {ref.name}, and later {in_short(named)} "
                    "in a deletion of its own",
                    f"for the first run: {command} ; for the second run: "
                    f"{options.undelete(*words, namespace=namespace)}",
                )
        if instead:
            log.info("a CRD was created again after the last deletion, so its resources are meant")
        _log_earlier(began.keys() - (instead or chosen), gone)
        return instead or chosen


def _resources_of(definition: str, gone: _Gone) -> set[Ref]:
    itself = Ref("", DEFINITIONS, definition)
    began = {
        ref: deletion.began for ref, deletion in gone.items() if ref == itself or ref.resource == definition
    }
    return deleted_with_definition(definition, began, gone[itself].back)


def _log_earlier(passed_over: set[Ref], gone: _Gone) -> None:
    if missing := [ref for ref in passed_over if is_lasting(ref) and not gone[ref].back]:
        log.info(
            "objects that were deleted at another time stay gone, unless you name them or give a point",
            count=len(missing),
            last=str(max(missing, key=lambda ref: gone[ref].began)),
        )

"""Puts earlier versions of live objects back in place, through the API server."""

import contextlib
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError, TransientError
from coordinator.core.models import Outcome
from coordinator.datastores.stored_objects import decode
from coordinator.kube.documents import Document
from coordinator.kube.errors import ApiUnreachableError, ConflictError
from coordinator.kube.field_managers import restore_managers
from coordinator.kube.objects import ObjectsApi
from coordinator.objects.contents import ObjectVersion, Row, row_of
from coordinator.objects.documents import document_of
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.objects.fields import FieldChange
from coordinator.objects.masking import shown_changes
from coordinator.objects.revert import kept_fields
from coordinator.objects.revert.rewrite import Rewrite
from coordinator.objects.revert.search import Edit, Past
from coordinator.objects.revert.warnings import changes_replicas, warnings_for
from coordinator.objects.selection import Ref
from coordinator.objects.served_versions import NeedsConversionError, move_to_served_version
from coordinator.objects.writing import NOT_TRIED, SECRET_REFUSED, Commands, in_short, outcome_of, reason_of
from coordinator.restore.find import LATEST

_SET_AGAIN = "the API server or an admission webhook sets it again"
_DROPPED = "the API server drops it, as it does with a field that a CRD's schema lacks"
# The field managers of Kubernetes' own controllers. In k3s, all of them run in one program.
_CONTROLLERS = ("kube-controller-manager", "cloud-controller-manager", "k3s")
_ANOTHER_OBJECT = (
    "the live object has another UID than the one in the backups, "
    "so it was created again since, or kubeconfig names another cluster"
)
_LONGEST_REASON = 200


class KeptField(BaseModel):
    """A field that differs from the earlier version, and stays as it is."""

    path: str
    reason: str


class RevertStep(Row):
    """What `revert` does with one object. The action "revert" means that it is only planned so far."""

    action: Literal["revert", "reverted", "unchanged", "failed"] = "unchanged"
    reason: str = ""
    revision: int | None = None  # That of the write which made the earlier version.
    time: datetime | None = None
    undoes: list[Edit] = Field(default_factory=list)
    undoes_unrecorded: bool = False  # It also undoes changes that the journal does not have.
    # In each, `old` is the live value and `new` the one that is put back.
    fields: list[FieldChange] = Field(default_factory=list)
    kept: list[KeptField] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)


class RevertResult(BaseModel):
    """The plan or the outcome of `revert`. It is the JSON output."""

    objects: list[RevertStep]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Outcome:
        return outcome_of({step.action for step in self.objects}, ("revert", "reverted"))


class Reverter:
    """Plans a revert, and then carries it out. Between the two, `report` can be shown for confirmation."""

    def __init__(self, commands: Commands, edit: int | None = None, *, show_secrets: bool = False) -> None:
        """With `edit`, only the edit at that revision is undone, and later ones stay."""
        self._commands, self._edit, self._show_secrets = commands, edit, show_secrets
        self._steps: dict[Ref, RevertStep] = {}
        self._rewrites: dict[Ref, Rewrite] = {}
        # For each object, this revert with its version named. A plain one would undo it if it was made.
        self._again: dict[Ref, str] = {}
        self._writing: Ref | None = None
        self._mismatch = ""

    @property
    def report(self) -> RevertResult:
        """The plan, or after `carry_out` the outcome."""
        return RevertResult(objects=list(self._steps.values()))

    async def plan(
        self, api: ObjectsApi, pasts: Mapping[Ref, Past], at_rest: AtRestDecryptor, mismatch: str = ""
    ) -> None:
        """Find out with dry runs what would change in each object, and put that in `report`.

        `mismatch` is the warning that `api` is another cluster than that of the backups, if it is.
        """
        self._mismatch = mismatch
        for ref, past in pasts.items():
            step = self._steps[ref] = RevertStep(**row_of(ref))
            try:
                await self._plan(api, ref, past, at_rest)
            except ApiUnreachableError:
                raise
            except CoordinatorError as error:
                step.action, step.reason = "failed", reason_of(ref, error)

    async def _plan(self, api: ObjectsApi, ref: Ref, past: Past, at_rest: AtRestDecryptor) -> None:
        step = self._steps[ref]
        if self._edit:
            before, after = past.around(self._edit)
            rewrite = await self._rewrite(api, ref, before, at_rest)
            edited = document_of(after, at_rest)
            if again := kept_fields.changed_again(rewrite.earlier, edited, rewrite.live):
                raise PermanentError(
                    f"a later edit changed {again[0].path} again, so this one cannot be undone alone",
                    f"undo the later ones too with {self._command('revert', ref, past.point_of(before))}",
                )
            rewrite.earlier = kept_fields.with_later_edits(rewrite.earlier, edited, rewrite.live)
            await self._preview(ref, rewrite)
            version, step.undoes = before, [past.edit_of(after)]
        else:
            version, rewrite = await self._go_back(api, ref, past, at_rest)
            step.undoes = [edit for edit in past.edits if edit.revision > version.revision]
            step.undoes_unrecorded = not past.newest or _may_differ(past.newest, rewrite.live, at_rest)
            if not (past.chosen or step.undoes_unrecorded):
                self._refuse_for_controller(ref, past)
        made = past.edit_of(version)
        step.revision, step.time = made.revision, made.time
        point = (self._commands.point or [f"--from={LATEST}"]) if past.chosen else [past.point_of(version)]
        if step.fields:
            known = past.uid, rewrite.earlier["metadata"].get("uid")
            if self._mismatch or rewrite.live["metadata"]["uid"] not in known:
                step.warnings.insert(0, self._mismatch or _ANOTHER_OBJECT)
            step.action, self._rewrites[ref] = "revert", rewrite
            self._again[ref] = self._command(
                "revert", ref, *([f"--edit={self._edit}"] if self._edit else point)
            )
            return
        step.undoes, step.undoes_unrecorded = [], False
        if rewrite.refused:
            raise PermanentError(
                "none of the fields that differ can be changed in place",
                f"to replace it, delete it and run {self._command('undelete', ref, *point)}",
            )
        if _is_overruled(rewrite):
            raise PermanentError(
                "the API server or an admission webhook undoes each change that the revert would make",
                "check the webhooks and the CRD's schema, or undo another edit with --edit REVISION",
            )
        step.reason = "nothing that a revert changes differs from that version"
        if past.chosen and not self._commands.point:
            step.reason += "; if the latest snapshot has the edit already, take an earlier one with --from"

    def _refuse_for_controller(self, ref: Ref, past: Past) -> None:
        """Raise `PermanentError` if a plain revert would undo only the work of a controller.

        That mostly follows the edit that the user means, as a taint follows `kubectl cordon`.
        """
        step = self._steps[ref]
        if not (step.undoes and all(edit.manager in _CONTROLLERS for edit in step.undoes)):
            return
        last, others = step.undoes[-1], [edit for edit in past.edits[1:] if edit.manager not in _CONTROLLERS]
        step.fields, step.undoes, step.kept, step.warnings = [], [], [], []
        meant, remedy = last, "to undo it all the same"
        if others:
            meant = others[-1]
            remedy = (
                f"--edit={last.revision} undoes it all the same; "
                f"for the edit of revision {meant.revision} ({in_short(meant.fields) or 'not readable'})"
            )
        raise PermanentError(
            f"its last edit, of revision {last.revision}, is by {last.manager}, which would make it again",
            f"{remedy}, run {self._command('revert', ref, f'--edit={meant.revision}')}",
        )

    async def _go_back(
        self, api: ObjectsApi, ref: Ref, past: Past, at_rest: AtRestDecryptor
    ) -> tuple[ObjectVersion, Rewrite]:
        """Preview the chosen version, or else the newest one that differs from the live object.

        That is the one before the last edit, or the journal's newest if the journal lacks that edit yet.
        """
        step = self._steps[ref]
        if past.chosen:
            rewrite = await self._rewrite(api, ref, past.chosen, at_rest)
            await self._preview(ref, rewrite)
            return past.chosen, rewrite
        recent = [past.versions[one.revision] for one in past.edits if one.revision in past.versions]
        while recent:
            version = recent.pop()
            rewrite = await self._rewrite(api, ref, version, at_rest)
            if _may_differ(version, rewrite.live, at_rest):
                await self._preview(ref, rewrite)
            if step.fields and recent and not _may_differ(recent[-1], rewrite.live, at_rest):
                step.warnings.append(
                    "its last edit put an earlier version back, as a revert does, so this makes the edit of "
                    f"revision {past.edit_of(version).revision} again"
                )
            if step.fields or rewrite.refused or _is_overruled(rewrite):
                return version, rewrite
        raise NotFoundError(
            "the journal has no edit of it that a revert would undo",
            "for an older version, name a snapshot with --from; 'coordinator ls' lists them",
        )

    async def _rewrite(
        self, api: ObjectsApi, ref: Ref, version: ObjectVersion, at_rest: AtRestDecryptor
    ) -> Rewrite:
        """Open a version, and read the live object in the same API version."""
        stored = decode(at_rest.open(version.key, version.value))
        try:
            await move_to_served_version(api, stored, ref.resource)
        except NeedsConversionError as error:
            serve = error.command(self._commands)
            raise PermanentError(error.cause, error.remedy + (f" with {serve}" if serve else "")) from None
        live = await api.get(stored.api_version, stored.kind, ref.namespace, ref.name)
        if not live:
            undelete = self._command("undelete", ref, *self._commands.point)
            raise NotFoundError("it does not exist", f"bring it back with {undelete}")
        return Rewrite(api, bytes(stored), stored.document(), live)

    def _command(self, name: str, ref: Ref, *flags: str) -> str:
        return self._commands.coordinator(name, f"{ref.resource}/{ref.name}", *flags, namespace=ref.namespace)

    async def _preview(self, ref: Ref, rewrite: Rewrite) -> None:
        """Put the changes, the kept fields and the warnings into the object's step."""
        step = self._steps[ref]
        result = await rewrite.preview()
        step.fields, step.kept = self._shown(rewrite.live, result), _kept(ref, rewrite)
        if changed := kept_fields.changes_but_status(rewrite.live, result):
            autoscalers = await _autoscalers(rewrite.api, ref) if changes_replicas(changed) else []
            step.warnings = warnings_for(rewrite.live, changed, autoscalers, self._commands)

    def _shown(self, old: Document, new: Document) -> list[FieldChange]:
        return shown_changes(old | {"status": None}, new | {"status": None}, show_secrets=self._show_secrets)

    async def carry_out(self, api: ObjectsApi) -> None:
        """Write each object that `plan` marked "revert", and put the outcome in `report`.

        One that fails, or has changed in more than its status since the plan, does not stop the others.
        """
        for ref, rewrite in self._rewrites.items():
            self._writing, rewrite.api = ref, api
            try:
                written = await rewrite.write()
                self._record(ref, written)
                await restore_managers(api, written, rewrite.earlier)
            except CoordinatorError as error:
                is_in_doubt = isinstance(error, TransientError) and not isinstance(error, ConflictError)
                self._stop_writing(reason_of(ref, error), is_in_doubt=is_in_doubt)
                if isinstance(error, ApiUnreachableError):
                    self.give_up(NOT_TRIED)
                    return
            self._writing = None

    def _record(self, ref: Ref, written: Document) -> None:
        """Put into an object's step what its write has really changed."""
        step, rewrite = self._steps[ref], self._rewrites[ref]
        step.action, step.fields = "reverted", self._shown(rewrite.live, written)
        if not step.fields:
            step.action, step.undoes, step.undoes_unrecorded = "failed", [], False
            step.reason = "unlike its dry run, the write changed nothing; check the admission webhooks"
        elif other := kept_fields.changes_but_status(rewrite.expected, written):
            paths = in_short([field.path for field in other])
            step.warnings.append(f"what the API server has stored differs from the plan in {paths}")

    def _stop_writing(self, reason: str, *, is_in_doubt: bool) -> None:
        """Record why the object that is being written is not finished."""
        ref, self._writing = self._writing, None
        if not ref:
            return
        step = self._steps[ref]
        if step.action == "revert":
            doubt = f"; it may have been written, so make sure with {self._again[ref]}"
            step.action, step.reason = "failed", reason + (doubt if is_in_doubt else "")
        else:
            step.warnings.append(
                "its field managers are not back, so the next server-side apply may need "
                f"--force-conflicts: {reason}"
            )

    def give_up(self, cause: str) -> None:
        """Mark the objects as failed that an interrupted `carry_out` has not finished."""
        self._stop_writing(cause, is_in_doubt=True)
        for ref, step in self._steps.items():
            if step.action == "revert":
                step.action, step.reason = "failed", f"{cause}; revert it with {self._again[ref]}"


def _kept(ref: Ref, rewrite: Rewrite) -> list[KeptField]:
    unsafe = kept_fields.unsafe_differences(rewrite.earlier, rewrite.live)
    kept = [KeptField(path=path, reason=reason) for path, reason in unsafe.items()]
    kept += (
        KeptField(path=field.path, reason=_DROPPED if field.change == "removed" else _SET_AGAIN)
        for field in rewrite.set_again
    )
    for one in rewrite.refused:
        reason = SECRET_REFUSED if ref.resource == "secrets" else _shortened(one.message)
        kept.append(KeptField(path=one.field.path, reason=reason))
    return sorted(kept, key=lambda field: field.path)


def _is_overruled(rewrite: Rewrite) -> bool:
    """Whether a value of the earlier version does not take effect. One that it lacks is just a default."""
    return any(field.change != "added" for field in rewrite.set_again)


def _may_differ(version: ObjectVersion, live: Document, at_rest: AtRestDecryptor) -> bool:
    """False only if the live object has no edit since `version`. Only a dry run can tell for certain."""
    try:
        return kept_fields.may_be_edited(document_of(version, at_rest), live)
    except PermanentError:
        return str(version.revision) != str(live["metadata"]["resourceVersion"])


async def _autoscalers(api: ObjectsApi, ref: Ref) -> list[Document]:
    """List the namespace's HorizontalPodAutoscalers. A user who may not do so only misses a warning."""
    with contextlib.suppress(CoordinatorError):
        return await api.all_of("horizontalpodautoscalers.autoscaling", ref.namespace)
    return []


def _shortened(message: str) -> str:
    """Keep the end of a refusal, which has the rule. It may start with the whole refused value."""
    message = " ".join(message.split())
    if message.startswith("Invalid value: "):
        message = message.rpartition(": ")[2]
    return message if len(message) <= _LONGEST_REASON else f"{message[:_LONGEST_REASON]}..."

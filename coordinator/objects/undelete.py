"""Creating deleted objects again through the live API server. Nothing that existed before is changed."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel, computed_field

from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError
from coordinator.core.models import Outcome
from coordinator.datastores.stored_objects import Owner, Stored, decode
from coordinator.kube.api import KubeApi
from coordinator.kube.documents import Document
from coordinator.kube.errors import ConflictError, InvalidError
from coordinator.kube.objects import ObjectsApi
from coordinator.objects import undelete_plan
from coordinator.objects.contents import Row, row_of
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.objects.history import ObjectVersion
from coordinator.objects.selection import Ref

_VOLUMES = (
    "The contents of volumes are not in etcd. A claim gets its data back only if its volume was retained; "
    "to let it bind again: kubectl patch pv VOLUME --type=json "
    '-p \'[{"op":"remove","path":"/spec/claimRef/uid"}]\''
)
_SECRET_REFUSED = "the API server refuses it; the reason is not shown, since it can quote the Secret"


class UndeleteStep(Row):
    action: Literal["create", "created", "exists", "left-out", "failed"]
    reason: str = ""


class UndeleteResult(BaseModel):
    objects: list[UndeleteStep]
    notes: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Outcome:
        actions = {step.action for step in self.objects}
        return "ok" if "failed" not in actions else "partial" if actions & {"create", "created"} else "failed"


class Undeleter:
    def __init__(self) -> None:
        self._objects: dict[Ref, Stored] = {}
        self._steps: dict[Ref, UndeleteStep] = {}

    @property
    def report(self) -> UndeleteResult:
        claims = any(ref.resource.startswith("persistentvolume") for ref in self._steps)
        return UndeleteResult(
            objects=list(self._steps.values()),
            notes=[_VOLUMES if claims else "The contents of volumes are not in etcd."],
        )

    async def plan(
        self,
        api: ObjectsApi,
        versions: Mapping[Ref, ObjectVersion | None],
        named: Collection[Ref],
        at_rest: AtRestDecryptor,
    ) -> None:
        """It only reads."""
        others = {}
        for ref, version in sorted(versions.items()):
            try:
                if why := undelete_plan.never_restored(ref):
                    others[ref] = UndeleteStep(**row_of(ref), action="left-out", reason=why)
                elif version is None:
                    raise PermanentError("the journal has no version of it from before its deletion")
                else:
                    self._objects[ref] = decode(at_rest.open(version.key, version.value))
            except PermanentError as error:
                others[ref] = UndeleteStep(**row_of(ref), action="failed", reason=str(error))
        coming_back: set[str] = set()
        created: set[str] = set()
        for ref in undelete_plan.in_order(self._objects):
            stored = self._objects[ref]
            for owner in stored.owners:
                if owner.controller and owner.uid not in coming_back and await _live_uid(api, owner, ref):
                    coming_back.add(owner.uid)
            step = self._steps[ref] = await self._step(api, ref, ref in named, coming_back)
            if step.action == "create":
                for owner in stored.owners:
                    if owner.uid not in created and await _live_uid(api, owner, ref) != owner.uid:
                        _add_note(step, _orphaned(owner))
                created.add(stored.uid)
            if step.action != "failed":
                coming_back.add(stored.uid)
        self._steps |= others

    async def _step(
        self, api: ObjectsApi, ref: Ref, named: bool, coming_back: Collection[str]
    ) -> UndeleteStep:
        stored, step = self._objects[ref], partial(UndeleteStep, **row_of(ref))
        home = self._steps.get(Ref.of_namespace(ref.namespace))
        if home and home.action == "failed":
            return step(action="failed", reason="its namespace is still being deleted")
        if live := await api.metadata(stored.api_version, stored.kind, ref.namespace, ref.name):
            if live.get("deletionTimestamp"):
                return step(action="failed", reason="it is still being deleted; wait until it is gone")
            return step(action="exists", reason="it is left as it is")
        if not named and (why := undelete_plan.why_left_out(ref, self._objects, coming_back)):
            return step(action="left-out", reason=why)
        if Ref("", undelete_plan.DEFINITIONS, ref.resource) not in self._objects:
            try:
                await api.require(stored.api_version, stored.kind)
            except NotFoundError as error:
                return step(action="failed", reason=str(error))
        return step(action="create", reason=undelete_plan.adapt(stored))

    async def carry_out(self, api: ObjectsApi, kube: KubeApi | None = None) -> None:
        """Create what was planned. `kube` is needed to restore a new namespace's default ServiceAccount."""
        new_uids: dict[str, str] = {}
        new_kinds = False
        for ref, step in self._steps.items():
            if step.action != "create":
                continue
            stored = self._objects[ref]
            try:
                # A reference to an owner that is gone would have the garbage collector delete it again.
                owners = {}
                for owner in stored.owners:
                    if uid := new_uids.get(owner.uid) or (
                        await _live_uid(api, owner, ref) == owner.uid and owner.uid
                    ):
                        owners[owner.uid] = uid
                    else:
                        _add_note(step, _orphaned(owner))
                try:
                    new_uids[stored.uid] = await self._create(api, ref, step, owners, new_kinds)
                except ConflictError:
                    if not (kube and self._came_with_namespace(ref)):
                        raise
                    body_for = partial(stored.for_creation, owners)
                    new_uids[stored.uid] = await fill_in(kube, ref.namespace, body_for, stored.content_type)
                new_kinds |= stored.kind == "CustomResourceDefinition"
                step.action = "created"
            except ConflictError:
                step.action, step.reason = "exists", "it was made again meanwhile, and is left as it is"
            except CoordinatorError as error:
                # A refusal of a Secret, by validation or by an admission policy, can quote it.
                quotes = stored.kind == "Secret" and (
                    isinstance(error, InvalidError) or "denied" in str(error)
                )
                step.action, step.reason = "failed", _SECRET_REFUSED if quotes else str(error)

    def _came_with_namespace(self, ref: Ref) -> bool:
        """Whether Kubernetes made this object because this run created its namespace."""
        home = self._steps.get(Ref.of_namespace(ref.namespace))
        return is_default_account(ref) and home is not None and home.action == "created"

    async def _create(
        self, api: ObjectsApi, ref: Ref, step: UndeleteStep, owners: dict[str, str], new_kinds: bool
    ) -> str:
        stored = self._objects[ref]
        while True:
            body = stored.for_creation(owners)
            try:
                return await api.create(
                    stored.api_version,
                    stored.kind,
                    ref.namespace,
                    body,
                    stored.content_type,
                    new_kinds=new_kinds,
                )
            except CoordinatorError as error:
                if not (released := undelete_plan.release_taken(stored, str(error))):
                    raise
                _add_note(step, released)


async def _live_uid(api: ObjectsApi, owner: Owner, owned: Ref) -> str | None:
    live = await api.metadata(owner.api_version, owner.kind, owned.namespace, owner.name)
    return str(live["uid"]) if live and not live.get("deletionTimestamp") else None


def _orphaned(owner: Owner) -> str:
    return f"no longer owned by {owner.kind} {owner.name}"


def _add_note(step: UndeleteStep, note: str) -> None:
    if note not in step.reason.split("; "):
        step.reason = f"{step.reason}; {note}" if step.reason else note


_SET_BY_KUBERNETES = {"name", "namespace", "uid", "resourceVersion", "creationTimestamp", "managedFields"}


def is_default_account(ref: Ref) -> bool:
    return (ref.resource, ref.name) == ("serviceaccounts", "default")


async def fill_in(api: KubeApi, namespace: str, body_for: Callable[[str], bytes], content_type: str) -> str:
    """Give the empty account its old contents, and return its UID.

    `body_for` gives those contents for a resource version. Raises ConflictError if the account is not empty.
    """
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/serviceaccounts/default"
    live = await api.request("GET", path)
    if not _is_empty(live):
        raise ConflictError(f"{path} has been changed since Kubernetes made it")
    body = body_for(live["metadata"]["resourceVersion"])
    content = json.loads(body) if content_type == "application/json" else body
    await api.request("PUT", path, content, content_type=content_type)
    return str(live["metadata"]["uid"])


def _is_empty(account: Document) -> bool:
    return account.keys() <= {"apiVersion", "kind", "metadata"} and (
        account["metadata"].keys() <= _SET_BY_KUBERNETES
    )

"""Decodes Kubernetes objects as etcd holds them: protobuf for built-in kinds, JSON for custom ones."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from coordinator.core.errors import PermanentError
from coordinator.datastores.kube_schema import fields_of_kind
from coordinator.datastores.protobuf import Message
from coordinator.datastores.protobuf_documents import MAX_DEPTH, edited, load_json, to_document

ENCRYPTED = b"k8s:enc:"  # The start of a value that is encrypted at rest.
PROTOBUF = b"k8s\0"
_CBOR = b"\xd9\xd9\xf7"
# The kube-system namespace's key, under the API server's default --etcd-prefix and under OpenShift's.
KUBE_SYSTEM_KEYS = (b"/registry/namespaces/kube-system", b"/kubernetes.io/namespaces/kube-system")
_MAX_UID_LENGTH = 64

# Field numbers in Kubernetes' protobuf schemas, which never change.
_TYPE, _RAW = 1, 2
_META, SPEC = 1, 2
_UID, _RESOURCE_VERSION, _DELETION_TIME, _DELETION_GRACE, _ANNOTATIONS, _OWNERS = 5, 6, 9, 10, 12, 13
_OWNER_KIND, _OWNER_NAME, _OWNER_UID, _OWNER_API_VERSION, _OWNER_CONTROLLER = 1, 3, 4, 5, 6


@dataclass(frozen=True)
class Owner:
    """One of an object's ownerReferences."""

    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool


class ProtobufObject:
    """An object of a built-in kind. Fields that are not known here pass through unchanged."""

    content_type = "application/vnd.kubernetes.protobuf"

    def __init__(self, value: bytes) -> None:
        self._envelope = Message(value.removeprefix(PROTOBUF))
        self.api_version, self.kind = map(self._envelope.child(_TYPE).text, (1, 2))
        self._take(self._envelope.child(_RAW))

    def _take(self, body: Message) -> None:
        self.body, self._meta = body, body.child(_META)
        self.uid = self._meta.text(_UID)
        self.terminating = bool(self._meta.raw(_DELETION_TIME))
        self.owners = [
            Owner(
                ref.text(_OWNER_API_VERSION),
                ref.text(_OWNER_KIND),
                ref.text(_OWNER_NAME),
                ref.text(_OWNER_UID),
                bool(ref.integer(_OWNER_CONTROLLER)),
            )
            for ref in map(Message, self._meta.all(_OWNERS))
        ]

    def __bytes__(self) -> bytes:
        return PROTOBUF + bytes(self._envelope.set(_RAW, self.body))

    def document(self) -> dict[str, Any]:
        """Return the object as kubectl shows it, but for its resourceVersion, which etcd keeps apart.

        The result is the caller's to change. Raises `PermanentError` if the value is damaged.
        """
        with _decoding():
            fields = to_document(bytes(self.body), fields_of_kind(self.api_version, self.kind))
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": {}} | fields

    def update(self, document: dict[str, Any]) -> None:
        """Take over the changes in an edited `document()`. All other fields keep their stored bytes.

        The apiVersion can change to one in which the stored fields mean the same. Any other raises
        `PermanentError`, since only an API server can convert between those.
        """
        body, api_version = bytes(self.body), document.get("apiVersion", self.api_version)
        fields = fields_of_kind(api_version, self.kind)
        if api_version != self.api_version:
            with _decoding():
                alike = to_document(body, fields) == to_document(
                    body, fields_of_kind(self.api_version, self.kind)
                )
            if not alike:
                raise PermanentError(
                    f"it is stored as {self.api_version}, whose fields differ in {api_version}"
                )
            self._envelope.set(_TYPE, self._envelope.child(_TYPE).set(1, api_version))
            self.api_version = api_version
        self._take(edited(body, fields, document))

    def drop_annotations(self, unwanted: Callable[[str], bool]) -> None:
        kept = (pair for pair in self._meta.all(_ANNOTATIONS) if not unwanted(Message(pair).text(1)))
        self.body.set(_META, self._meta.set(_ANNOTATIONS, *kept))

    def for_creation(self, owner_uids: dict[str, str], resource_version: str = "") -> bytes:
        """Encode the object for the API server to create anew, without its UID, version and deletion marks.

        Only the owners in `owner_uids` stay, under the UIDs that it maps them to. With a `resource_version`,
        the result replaces the object that has that version.
        """
        refs = (ref for ref in map(Message, self._meta.all(_OWNERS)) if ref.text(_OWNER_UID) in owner_uids)
        meta = Message(bytes(self._meta)).set(
            _OWNERS, *(ref.set(_OWNER_UID, owner_uids[ref.text(_OWNER_UID)]) for ref in refs)
        )
        for field in (_UID, _RESOURCE_VERSION, _DELETION_TIME, _DELETION_GRACE):
            meta.set(field)
        if resource_version:
            meta.set(_RESOURCE_VERSION, resource_version)
        return PROTOBUF + bytes(self._envelope.set(_RAW, Message(bytes(self.body)).set(_META, meta)))


class JsonObject:
    """An object that is stored as JSON, as custom resources are."""

    content_type = "application/json"

    def __init__(self, value: bytes) -> None:
        self.update(_as_served(load_json(value)))

    def __bytes__(self) -> bytes:
        return json.dumps(self._document).encode()

    def document(self) -> dict[str, Any]:
        """Return the object, as `ProtobufObject.document` does."""
        return dict(json.loads(bytes(self)))

    def update(self, document: dict[str, Any]) -> None:
        """Take over the changes in an edited `document()`."""
        self._document = document
        self.api_version, self.kind = str(self._document["apiVersion"]), str(self._document["kind"])
        self._meta: dict[str, Any] = {**self._document["metadata"]}
        for key in ("labels", "annotations"):
            if not all(isinstance(value, str) for value in (self._meta.get(key) or {}).values()):
                raise TypeError(f"the {key} are not text")
        self.uid = str(self._meta.get("uid", ""))
        self.terminating = bool(self._meta.get("deletionTimestamp"))
        self.owners = [
            Owner(ref["apiVersion"], ref["kind"], ref["name"], ref["uid"], bool(ref.get("controller")))
            for ref in self._meta.get("ownerReferences") or []
        ]

    def for_creation(self, owner_uids: dict[str, str], resource_version: str = "") -> bytes:
        """Encode the object for the API server, as `ProtobufObject.for_creation` does."""
        gone = ("uid", "resourceVersion", "deletionTimestamp", "deletionGracePeriodSeconds")
        meta = {key: value for key, value in self._meta.items() if key not in gone}
        if resource_version:
            meta["resourceVersion"] = resource_version
        refs = meta.get("ownerReferences") or []
        meta["ownerReferences"] = [
            ref | {"uid": owner_uids[ref["uid"]]} for ref in refs if ref["uid"] in owner_uids
        ]
        return json.dumps(self._document | {"metadata": meta}).encode()


def _as_served(document: dict[str, Any]) -> dict[str, Any]:
    """Convert a CRD or an APIService from v1beta1 to v1.

    They are still stored as v1beta1, which no API server has accepted since 1.22.
    """
    group, _, version = document["apiVersion"].partition("/")
    if version != "v1beta1" or group not in ("apiextensions.k8s.io", "apiregistration.k8s.io"):
        return document
    if document["kind"] == "CustomResourceDefinition":
        _convert_definition(document["spec"])
    return document | {"apiVersion": f"{group}/v1"}


def _convert_definition(spec: dict[str, Any]) -> None:
    spec.pop("version", None)
    if not spec.get("preserveUnknownFields"):
        spec.pop("preserveUnknownFields", None)
    # v1beta1 keeps at the top what all versions have in common.
    for old in ("validation", "subresources", "additionalPrinterColumns", "selectableFields"):
        if (shared := spec.pop(old, None)) is not None:
            for version in spec["versions"]:
                version["schema" if old == "validation" else old] = shared
    for version in spec["versions"]:
        for column in version.get("additionalPrinterColumns") or []:
            if "JSONPath" in column:
                column["jsonPath"] = column.pop("JSONPath")
    conversion = spec.get("conversion") or {}
    if client := conversion.pop("webhookClientConfig", None):
        versions = conversion.pop("conversionReviewVersions", None)
        conversion["webhook"] = {"clientConfig": client, "conversionReviewVersions": versions}


Stored = ProtobufObject | JsonObject


def decode(value: bytes) -> Stored:
    """Decode a value from etcd, or raise `PermanentError`. No error quotes the value, which may be secret."""
    if value.startswith(_CBOR):
        raise PermanentError("it is stored as CBOR, an alpha feature of Kubernetes that cannot be read here")
    with _decoding():
        return ProtobufObject(value) if value.startswith(PROTOBUF) else JsonObject(value)


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, PermanentError):
        raise PermanentError(
            "its stored value is neither Kubernetes' protobuf nor JSON, "
            f"or is nested more than {MAX_DEPTH} levels deep"
        ) from None


def is_terminating(value: bytes) -> bool:
    """Whether the object has a deletionTimestamp. False if it cannot be decoded."""
    try:
        return decode(value).terminating
    except PermanentError:
        return False


def cluster_uid_in(namespace: bytes) -> str | None:
    """Return the UID in the stored value of kube-system. None if it is encrypted, or fits no S3 header."""
    with contextlib.suppress(PermanentError):
        uid = decode(namespace).uid
        return uid if 0 < len(uid) <= _MAX_UID_LENGTH and uid.isascii() and uid.isprintable() else None
    return None

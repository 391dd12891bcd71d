"""Names Kubernetes objects by their keys in etcd, and selects them as kubectl does. No I/O."""

import functools
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from coordinator.core.errors import NotFoundError, UsageError

DEFAULT_PREFIX = b"/registry/"  # The API server's --etcd-prefix. It always adds the slashes itself.
# With the prefix "/", the API server shares the top level with k3s, Calico, flannel and CoreDNS.
_OTHER_PROGRAMS = frozenset({"bootstrap", "calico", "coreos.com", "skydns"})
# Where the API server's directory is not the resource's name.
_DIRECTORIES = {
    "services/specs": "services",
    "services/endpoints": "endpoints",
    "minions": "nodes",
    "controllers": "replicationcontrollers",
    "ingress": "ingresses",
}
_SHORT_NAMES = {
    "cj": "cronjobs",
    "cm": "configmaps",
    "crd": "customresourcedefinitions",
    "crds": "customresourcedefinitions",
    "csr": "certificatesigningrequests",
    "deploy": "deployments",
    "ds": "daemonsets",
    "ep": "endpoints",
    "ev": "events",
    "hpa": "horizontalpodautoscalers",
    "ing": "ingresses",
    "ip": "ipaddresses",
    "limits": "limitranges",
    "netpol": "networkpolicies",
    "no": "nodes",
    "ns": "namespaces",
    "pc": "priorityclasses",
    "pdb": "poddisruptionbudgets",
    "po": "pods",
    "pv": "persistentvolumes",
    "pvc": "persistentvolumeclaims",
    "quota": "resourcequotas",
    "rc": "replicationcontrollers",
    "rs": "replicasets",
    "sa": "serviceaccounts",
    "sc": "storageclasses",
    "sts": "statefulsets",
    "svc": "services",
    "vac": "volumeattributesclasses",
}
OTHER = "(other)"  # The resource of keys that are no Kubernetes objects.
# Programs write these all the time, and nobody edits them.
_ROUTINE = frozenset({"events", "leases", "masterleases", "peerserverleases", OTHER})


@dataclass(frozen=True, order=True, slots=True)
class Ref:
    """Identifies a Kubernetes object. The namespace is empty for one that is cluster-wide."""

    namespace: str
    resource: str  # Plural. A custom resource's is followed by its group.
    name: str

    @classmethod
    def of_key(cls, key: bytes, prefix: bytes = DEFAULT_PREFIX) -> "Ref":
        """Parse an etcd key. One that is not an object's below `prefix` gets the resource `OTHER`."""
        directory, _, name = key.rpartition(b"/")
        if place := _place(directory, prefix):
            return cls(place[0], place[1], name.decode("utf-8", "backslashreplace"))
        return cls("", OTHER, key.decode("utf-8", "backslashreplace"))

    @classmethod
    def of_namespace(cls, name: str) -> "Ref":
        """Return the reference to the cluster-wide Namespace object with this name."""
        return cls("", "namespaces", name)

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}" + (f" in {self.namespace}" if self.namespace else "")


@functools.lru_cache(maxsize=1 << 14)
def _place(directory: bytes, prefix: bytes) -> tuple[str, str] | None:
    """Return the namespace and the resource of the objects in a directory, or None if it holds none."""
    if not directory.startswith(prefix):
        return None
    parts = directory.removeprefix(prefix).decode(errors="backslashreplace").split("/")
    if prefix == b"/" and parts[0] in _OTHER_PROGRAMS:
        return None
    if "/".join(parts[:2]) in _DIRECTORIES:
        parts[:2] = [_DIRECTORIES["/".join(parts[:2])]]
    elif len(parts) > 1 and "." in parts[0]:
        parts[:2] = [f"{parts[1]}.{parts[0]}"]
    if len(parts) > 2:
        return None
    return parts[1] if len(parts) == 2 else "", _DIRECTORIES.get(parts[0], parts[0])


@dataclass(frozen=True)
class Selection:
    """The objects that a command's `-n` and KIND/NAME arguments select.

    An empty part selects everything. A namespace includes the Namespace object itself.
    """

    namespace: str = ""
    items: Sequence[tuple[str, str]] = ()  # Kind and name.

    @classmethod
    def of(cls, namespace: str, items: Sequence[str], *, need_names: bool) -> "Selection":
        """Parse arguments of the form KIND or KIND/NAME. With `need_names`, only the latter is accepted."""
        pairs = [(kind.lower(), name) for kind, _, name in (item.partition("/") for item in items)]
        for item, (kind, name) in zip(items, pairs, strict=True):
            if not kind or "/" in name or (need_names and not name):
                raise UsageError(f"expected KIND/NAME, like secret/db-password, not {item[:80]!r}")
        return cls(namespace, pairs)

    def includes(self, ref: Ref) -> bool:
        # It runs for every entry of a database, so it makes no object and no generator.
        if not self.items:
            if self.namespace in ("", ref.namespace):
                return True
            return ref.name == self.namespace and ref == Ref.of_namespace(self.namespace)
        if self.namespace and ref.namespace not in ("", self.namespace):
            return False
        for kind, name in self.items:  # noqa: SIM110
            if name in ("", ref.name) and is_kind(kind, ref.resource):
                return True
        return False

    def is_routine(self, resource: str) -> bool:
        """Whether `--edits` leaves out this resource, such as Events. It never does if kinds are named."""
        return not self.items and resource in _ROUTINE

    def includes_unless_routine(self, ref: Ref) -> bool:
        return self.includes(ref) and not self.is_routine(ref.resource)

    def meant_by(self, item: tuple[str, str], among: Collection[Ref]) -> list[Ref]:
        """Return the objects in `among` that match the (kind, name) pair `item` and `self.namespace`.

        As in kubectl, a kind that is given without a group means the built-in resource, if both that and a
        custom resource match.
        """
        matches = sorted(filter(Selection(self.namespace, [item]).includes, among))
        custom = "." in item[0]
        return [ref for ref in matches if ("." in ref.resource) == custom] or matches


def one_of_each(selection: Selection, found: set[Ref], where: str, advice: str = "") -> set[Ref]:
    """Resolve each KIND/NAME of the selection to one object in `found`. With no KIND/NAME, return `found`.

    Raises `NotFoundError` if nothing matches, and `UsageError` if a name is ambiguous. `where` tells in the
    error where the objects were looked for, like "at that point". `advice` replaces the remedy that needs
    the journal.
    """

    def remedy(*named: str) -> str:
        if advice:
            return advice
        namespace = ["-n", selection.namespace] if selection.namespace else []
        command = shlex.join(["coordinator", "history", *named, *namespace])
        return f"--from or --at-time take objects from an earlier point, and this shows deletions: {command}"

    if not (found or selection.items):
        raise NotFoundError(f"nothing of the namespace {selection.namespace} is {where}", remedy())
    meant, within = set(), f" in the namespace {selection.namespace}" if selection.namespace else ""
    for item in selection.items:
        matches = selection.meant_by(item, found)
        if not matches:
            raise NotFoundError(f"{'/'.join(item)} is not {where}{within}", remedy("/".join(item)))
        if len(matches) > 1:
            choices = " or ".join(map(str, matches[:5]))
            raise UsageError(f"{'/'.join(item)} could be {choices}", "pick one with -n or the kind's group")
        meant.add(matches[0])
    return meant or found


@functools.lru_cache(maxsize=1 << 12)
def is_kind(kind: str, resource: str) -> bool:
    """Whether the user's word `kind` names the resource.

    `kind` is in lower case: singular, plural or short, and with or without its group.
    """
    word, _, group = kind.partition(".")
    plural, _, its_group = resource.partition(".")
    group = re.sub(r"^v\d+((alpha|beta)\d+)?(\.|$)", "", group) if group != its_group else group
    # The keys of built-in kinds name no group.
    if group and not (group == its_group if its_group else "." not in group or group.endswith(".k8s.io")):
        return False
    return plural in (word, f"{word}s", f"{word}es", f"{word[:-1]}ies", _SHORT_NAMES.get(word))

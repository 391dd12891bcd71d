"""Reads and edits the static pod manifests that kubeadm writes. No I/O."""

import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from coordinator.core.errors import PermanentError

MANIFESTS = "/etc/kubernetes/manifests"
ETCD, API_SERVER = "etcd", "kube-apiserver"
COMPONENTS = (ETCD, API_SERVER, "kube-controller-manager", "kube-scheduler")


def manifest_path(component: str) -> str:
    """Return where the kubelet finds a component's manifest."""
    return f"{MANIFESTS}/{component}.yaml"


def flags_of(words: list[str]) -> dict[str, str]:
    """Return the flags of a command line, given as `--name=value` or `--name value`. The last one counts."""
    flags = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags[name] = value if equals or following.startswith("-") else following
    return flags


def version_in(text: str) -> tuple[int, ...]:
    """Return the first version in a text as numbers, like (1, 34, 3), or () if it has none."""
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


class StaticPod:
    """The manifest of one control-plane component."""

    def __init__(self, component: str, content: bytes) -> None:
        """Raises `PermanentError` if `content` is no pod with a command."""
        self._content = content
        try:
            self.document: dict[str, Any] = yaml.safe_load(content)
            containers = self.document["spec"]["containers"]
            self._container = next((c for c in containers if c.get("name") == component), containers[0])
            usable = bool([self.host_path(flag) for flag in self.flags] and self.owner)
        except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError, RecursionError):
            usable = False
        if not usable:
            raise PermanentError(
                f"{manifest_path(component)} is not a static pod as kubeadm writes it",
                "repair it, or move it away so that the one in the recovery kit is used",
            )

    @property
    def flags(self) -> dict[str, str]:
        return flags_of([*self._container.get("command", []), *self._container.get("args", [])])

    @property
    def image(self) -> str:
        return str(self._container.get("image", ""))

    @property
    def version(self) -> str:
        """The version in the image's tag, like 3.6.5, or "" if it has none."""
        tag = self.image.partition("@")[0].rpartition("/")[2].partition(":")[2]
        return ".".join(map(str, version_in(tag)))

    @property
    def owner(self) -> tuple[int, int]:
        """The ids of the user and the group as which the container runs."""
        context = (self.document["spec"].get("securityContext") or {}) | (
            self._container.get("securityContext") or {}
        )
        return context.get("runAsUser", 0), context.get("runAsGroup", 0)

    def host_path(self, flag: str, default: str = "") -> str:
        """Return where the host has the file that a flag names inside the container."""
        if not (value := self.flags.get(flag, "")).startswith("/"):
            return default
        inside = PurePosixPath(value)
        volumes = {v["name"]: v.get("hostPath", {}) for v in self.document["spec"].get("volumes", [])}
        for mount in sorted(self._container.get("volumeMounts", []), key=lambda m: -len(m["mountPath"])):
            source = volumes.get(mount["name"], {}).get("path")
            if source and inside.is_relative_to(mount["mountPath"]):
                below = inside.relative_to(mount["mountPath"])
                return str(PurePosixPath(source, mount.get("subPath", ""), below))
        return value

    def set_flag(self, name: str, value: str | None) -> None:
        """Give a flag a value, or with None remove the flag."""
        if self.flags.get(name) == value:
            return
        last = "args" if self._container.get("args") else "command"
        for key in self._container.keys() & {"command", "args"}:
            words = self._container[key]
            self._container[key] = [
                word
                for before, word in zip(["", *words], words, strict=False)
                if word.partition("=")[0] != name and (before != name or word.startswith("-"))
            ]
        if value is not None:
            self._container[last].append(f"{name}={value}")

    def content(self) -> bytes:
        """Return the manifest. One that was not edited keeps its comments and its layout."""
        if self.document == yaml.safe_load(self._content):
            return self._content
        return yaml.safe_dump(self.document, sort_keys=False, width=4096).encode()

"""Reads all the settings with which systemd starts a k3s or RKE2 server, from the host or from its kit.

`config.server` reads only the few that the coordinator inherits. A recovery must start the server with all.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

import yaml

from coordinator.config.server.unit import (
    UNKNOWN,
    ServiceDefinition,
    UnitFiles,
    may_hold_a_secret,
    openrc_services,
    server_among,
    systemd_services,
    variable_of,
)
from coordinator.config.values import TRUE_WORDS
from coordinator.config.yamlfile import SERVER_LOADER
from coordinator.core.errors import PermanentError
from coordinator.core.names import Distribution
from coordinator.host.kit import KitEntry

BY_HAND = "restore by hand: 'coordinator restore --to FILE' prints the steps"

Values = dict[str, list[str]]  # Settings by name. The last value counts, unless the setting is a list.

_SHORT = {
    "c": "config",
    "d": "data-dir",
    "i": "node-ip",
    "l": "log",
    "o": "write-kubeconfig",
    "s": "server",
    "t": "token",
}
_VARIABLES = {"server": "url", "config": "config-file"}  # The others are named like their settings.


@dataclass(frozen=True)
class Flag:
    """One flag of the server's command line. A switch without a value has the value "true"."""

    key: str
    value: str = field(repr=False)
    words: tuple[str, ...] = field(repr=False)  # As they were written.

    @property
    def is_secret(self) -> bool:
        """Whether it might hold a secret. The server needs the two exceptions before it reads its files."""
        return self.key not in ("config", "data-dir") and any(map(may_hold_a_secret, self.words))


@dataclass(frozen=True)
class ServerSetup:
    """A server's unit and configuration files. Paths are as the host has them."""

    kind: Distribution
    unit: str
    head: tuple[str, ...]  # The command up to the word "server".
    flags: tuple[Flag, ...]
    variables: Mapping[str, str] = field(repr=False)
    config: str
    files: Mapping[str, Mapping[str, list[str]]] = field(repr=False)  # In the order in which they apply.

    @property
    def program(self) -> str:
        return self.head[0]

    @property
    def settings(self) -> Values:
        """What the files and the flags say together. A later file replaces a key, and `key+` extends it."""
        merged: Values = {}
        for written, values in (pair for pairs in self.files.values() for pair in pairs.items()):
            key = _SHORT.get(key := written.removesuffix("+"), key)
            merged[key] = [*merged.get(key, []), *values] if written.endswith("+") else values
        for flag in self.flags:
            merged[flag.key] = [*merged.get(flag.key, []), flag.value]
        return merged

    def value(self, key: str) -> str:
        """Return a setting's value, or "". Flags beat the files, which beat the environment."""
        from_variable = self.variables.get(variable_of(self.kind, _VARIABLES.get(key, key)), "")
        return (self.settings.get(key) or [from_variable])[-1].strip()

    def with_settings(self, settings: Values) -> Self:
        """Return the setup as it is with one more file."""
        return replace(self, files={**self.files, "": settings})

    def is_on(self, key: str) -> bool:
        return self.value(key).lower() in TRUE_WORDS

    @property
    def data_directory(self) -> str:
        """The data-dir. A service starts in /, as root."""
        path = re.sub(r"^(~|\$HOME\b|\$\{HOME\})", "/root", self.value("data-dir"))
        return os.path.normpath(os.path.join("/", path or f"var/lib/rancher/{self.kind}"))

    @property
    def named_paths(self) -> set[str]:
        """The absolute paths that the settings name, also inside an argument for another program."""
        values = (value for values in self.settings.values() for value in values)
        return {os.path.normpath(path) for v in values if (path := v.rpartition("=")[2]).startswith("/")}

    @property
    def secrets(self) -> set[str]:
        """The values that might be secret, to be kept out of messages."""
        pairs = [(f"--{key}", value) for key, values in self.settings.items() for value in values]
        return {
            part
            for key, value in (*pairs, *self.variables.items())
            if may_hold_a_secret(key) or may_hold_a_secret(value)
            for part in (value, value.partition("=")[2], *re.findall(r"://[^/:]*:([^/]*)@", value))
        }


class FilesWithKit(UnitFiles):
    """Reads a host's files as they will be once a kit's `entries` have been put in place."""

    def __init__(self, root: Path, entries: Mapping[str, KitEntry]) -> None:
        super().__init__(root)
        self._files = {root / path[1:]: e.content for path, e in entries.items() if e.type == "file"}

    def matching(self, pattern: str) -> list[Path]:
        wanted = PurePosixPath("/", pattern)
        in_kit = (p for p in self._files if PurePosixPath("/", p.relative_to(self.root)).match(str(wanted)))
        return sorted({*super().matching(pattern), *in_kit})

    def read(self, path: Path) -> str:
        if path not in self._files:
            return super().read(path)
        return self._files[path].decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")

    def is_from_kit(self, path: Path) -> bool:
        return path in self._files


def find_service(files: FilesWithKit, kind: Distribution, name: str = "") -> ServiceDefinition | None:
    """Return the server's systemd unit: the one with this name, or else the kit's, or else the host's.

    Blocking. Raises `PermanentError` if OpenRC runs the server.
    """
    services = [service for service in systemd_services(files, kind) if name in ("", service.name)]
    from_kit = [service for service in services if files.is_from_kit(service.path)]
    found = server_among(from_kit, kind) or server_among(services, kind)
    if not found and (script := server_among(openrc_services(files, kind), kind)):
        raise PermanentError(f"OpenRC starts {kind} here ({script.path}), and only systemd is known", BY_HAND)
    return found


def read_setup(files: UnitFiles, kind: Distribution, service: ServiceDefinition) -> ServerSetup:
    """Read the settings of the server that the unit starts. Blocking.

    Raises `PermanentError` if they cannot all be known, since the restore must run with the same ones.
    """
    command = [service.command[0].lstrip("-+!:"), *service.command[1:]]
    variables = {name: str(item.value) for name, item in service.variables.items()}
    if not (os.path.basename(command[0]).startswith(kind) and "server" in command and command[0][0] == "/"):
        raise PermanentError(f"{service.path} does not run '{kind} server' by its absolute path", BY_HAND)
    if any(UNKNOWN in word for word in (*command, *variables.values())) or not files.is_complete:
        raise PermanentError(
            f"a flag or variable of {service.path} is known only when systemd starts it, or cannot be read",
            f"write its value into the unit or config.yaml, or {BY_HAND}",
        )
    end = command.index("server") + 1
    flags = tuple(parse_flags(command[end:]))
    config = variables.get(variable_of(kind, "config-file")) or next(
        (flag.value for flag in flags if flag.key == "config"), f"/etc/rancher/{kind}/config.yaml"
    )
    if "://" in config:
        raise PermanentError(f"{service.path} has {kind} fetch its settings from a URL", BY_HAND)
    config = os.path.join("/", config)
    drop_ins = (p for p in files.matching(f"{config}.d/*") if p.suffix.lower() in (".yaml", ".yml"))
    paths = (files.root / config[1:], *drop_ins)
    parsed = {f"/{path.relative_to(files.root)}": _parse(files.read(path), path) for path in paths}
    return ServerSetup(kind, service.name, tuple(command[:end]), flags, variables, config, parsed)


def items_in(values: Sequence[str]) -> list[str]:
    """Return the items of a list setting, whose values may each have several, with commas between them."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def parse_flags(words: Sequence[str]) -> Iterator[Flag]:
    """Split the arguments after "server" into flags. The command has no other arguments."""
    remaining = list(reversed(words))
    while remaining:
        word = remaining.pop()
        name, equals, value = word.lstrip("-").partition("=")
        key = _SHORT.get(name, name)
        # The value of `--kubelet-arg --config=FILE` begins with a dash, and so may a token or a key.
        takes_any = key.endswith(("-arg", "token", "-key"))
        if not equals and remaining and (takes_any or not remaining[-1].startswith("-")):
            yield Flag(key, remaining[-1], (word, remaining.pop()))
        else:
            yield Flag(key, value if equals else "true", (word,))


def _parse(text: str, path: Path) -> Values:
    def texts(value: Any) -> list[str]:
        items = value if isinstance(value, list) else [value]
        return ["" if item in ("~", "null") else item for item in items if isinstance(item, str)]

    try:
        pairs = next(yaml.load_all(text.encode(errors="surrogateescape"), SERVER_LOADER), None) or {}
        return {str(key): texts(value) for key, value in pairs.items()}
    except (yaml.YAMLError, AttributeError):  # The parser's own text quotes the line, which may be a secret.
        raise PermanentError(f"{path} is not valid YAML with 'key: value' lines", "correct it") from None

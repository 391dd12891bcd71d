"""Decides which of a server's settings a recovery overrides, and builds the drop-ins that do it. No I/O.

The operator's own files are never edited. Temporary settings make the server restore or join, and are removed
once it runs. Lasting ones replace what would keep it from starting again, such as a token that was rotated.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from urllib.parse import urlsplit

import yaml

from coordinator.host.kit import KitEntry
from coordinator.recover.k3s.setup import Flag, ServerSetup, Values, items_in, parse_flags
from coordinator.recover.plan import PlannedHost

# Drop-ins apply in the order of their names, and the last one wins.
LASTING, TEMPORARY = "zzz-recovered", "zzz-recovery-in-progress"
_HEADERS = {
    LASTING: "# Written by 'coordinator recover apply'. It overrides the server's other settings.\n",
    TEMPORARY: "# Written by 'coordinator recover apply', which removes it when the server runs.\n",
}


def drop_in_paths(config: str, unit: str, name: str) -> tuple[str, str]:
    """Return the paths of the drop-ins of this name: for config.yaml, and for the unit."""
    return f"{config}.d/{name}.yaml", f"/etc/systemd/system/{unit}.service.d/{name}.conf"


def with_token(token: str) -> Values:
    """Return the settings that give a server its token. A token-file would beat the token."""
    return {"token": [token], "token-file": [""]}


def temporary_settings(setup: ServerSetup, token: str, join_url: str) -> Values:
    """Return the settings with which a server joins another, or without a URL, restores."""
    joins_k3s = join_url and setup.kind == "k3s"  # RKE2 has no such flag.
    return {"server": [join_url], **with_token(token), **({"cluster-init": ["false"]} if joins_k3s else {})}


def lost_flags(setup: ServerSetup, arguments: Sequence[str]) -> Values:
    """Return those of the old server's flags that the settings lack. A kit from a pod may have no unit."""
    lost, present = Values(), setup.settings
    for flag in parse_flags(arguments):
        if flag.key != "config" and flag.value not in present.get(flag.key, []):
            earlier = [] if flag.key == "data-dir" else present.get(flag.key, [])
            lost.setdefault(flag.key, list(earlier)).append(flag.value)  # A flag extends a list.
    return lost


def for_new_address(setup: ServerSetup, host: PlannedHost) -> Values:
    """Return the settings that move a server from its old address to its planned one."""
    if host.old_address in ("", host.address):
        return {}
    old = re.compile(rf"(?<![\w.]){re.escape(host.old_address)}(?![\w.])")
    moved = {
        key: [old.sub(host.address, value) for value in values]
        for key, values in setup.settings.items()
        if key not in ("server", "tls-san", "node-name") and any(map(old.search, values))
    }
    if addresses := items_in(moved.get("node-ip", [])):
        # One of each IP version. A drop-in's come before those of the unit's flags, and so replace them.
        other = [address for address in addresses if (":" in address) != (":" in addresses[0])]
        moved["node-ip"] = [",".join([addresses[0], *other[:1]])]
    elif not (setup.value("node-ip") or setup.value("flannel-iface")):
        moved["node-ip"] = [host.address]
    return moved | {"tls-san": list(dict.fromkeys([*setup.settings.get("tls-san", []), host.address]))}


def for_node_name(setup: ServerSetup, node: str, host_name: str) -> Values:
    """Return the setting that keeps a Node's name on a host with another name."""
    name = node.rpartition("-")[0] if setup.is_on("with-node-id") else node
    return {} if setup.value("node-name") or host_name.lower() == name else {"node-name": [name]}


def for_lost_server(setup: ServerSetup, gone: Collection[str], join_url: str) -> Values:
    """Return the setting that replaces a server URL whose address or node name is among those `gone`."""
    try:
        return {"server": [join_url]} if urlsplit(setup.value("server")).hostname in gone else {}
    except ValueError:
        return {}


def flags_that_stay(setup: ServerSetup, overridden: Collection[str]) -> list[Flag]:
    """Return the unit's flags that may stay on a command line: neither overridden nor perhaps secret."""
    return [flag for flag in setup.flags if flag.key not in overridden and not flag.is_secret]


def drop_ins(setup: ServerSetup, name: str, settings: Values) -> dict[str, KitEntry]:
    """Return the files that give a server these settings, in the order in which to write them.

    A flag beats every file. So if the unit has one of them as a flag, it gets a command without that. Flags
    that might be secret then move to the private file, as they always do for the temporary settings.
    """
    config_path, unit_path = drop_in_paths(setup.config, setup.unit, name)
    staying = flags_that_stay(setup, settings)
    leaving = [flag for flag in setup.flags if flag not in staying]
    new_command = any(name == TEMPORARY or flag.key in settings for flag in leaving)
    written = dict(setup.files.get(config_path, {})) if name == LASTING else {}  # Of an earlier recovery.
    for flag in leaving if new_command else ():
        # As on the command line, this extends a list, and replaces any other value.
        written[f"{flag.key}+"] = [*written.get(f"{flag.key}+", []), flag.value]
    written = {key: values for key, values in written.items() if key.removesuffix("+") not in settings}
    files = {config_path: _file(0o600, name, _as_yaml(written | settings))}
    if new_command:
        words = [*setup.head, *(word for flag in staying for word in flag.words)]
        command = " ".join(map(_for_systemd, words))
        files[unit_path] = _file(0o644, name, f"[Service]\nExecStart=\nExecStart={command}\n")
    return files


def _as_yaml(settings: Mapping[str, list[str]]) -> str:
    plain = {key: values[0] if len(values) == 1 else values for key, values in settings.items()}
    return yaml.safe_dump(plain, default_style='"', sort_keys=False, width=1 << 20)


def _for_systemd(word: str) -> str:
    escaped = re.sub(r'[\\"\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'


def _file(mode: int, name: str, text: str) -> KitEntry:
    return KitEntry("file", mode, content=(_HEADERS[name] + text).encode(errors="surrogateescape"))

"""Takes the files of a service into a recovery kit: the server's, the kubelet's and the coordinator's own."""

import posixpath

from coordinator.config.server.unit import ServiceDefinition, UnitFiles, systemd_services
from coordinator.config.settings import CONFIG_VARIABLE, VARIABLE_PREFIX
from coordinator.host.kit import Role
from coordinator.host.kit_reader import HostReader
from coordinator.host.kit_references import (
    Setting,
    flags_in,
    is_system_path,
    last_value,
    resolved,
    settings_in,
    take_named_files,
)

_COORDINATOR = "etcd-snapshot-coordinator"
# An earlier directory hides a file of the same name in a later one. What is in /run does not last.
_UNIT_DIRECTORIES = tuple(f"/{top}/systemd/system" for top in ("etc", "usr/local/lib", "usr/lib", "lib"))


def find_service(reader: HostReader, name: str) -> ServiceDefinition | None:
    """Read the systemd service with this name, or return None if it has no readable command."""
    return next((one for one in systemd_services(UnitFiles(reader.root), name) if one.name == name), None)


def take_unit(reader: HostReader, name: str, *, needed: bool = True, packaged: bool = True) -> str:
    """Take a systemd service's unit, drop-ins and environment files. Return the unit's path, if it was taken.

    Without `packaged`, the unit itself is taken only from /etc, since a package brings any other.
    """
    units = (f"{directory}/{name}.service" for directory in _UNIT_DIRECTORIES[: None if packaged else 1])
    unit = next(filter(reader.exists, units), "")
    drop_ins = {
        file: f"{directory}/{name}.service.d/{file}"
        for directory in reversed(_UNIT_DIRECTORIES)
        for file in reader.names_in(f"{directory}/{name}.service.d")
        if file.endswith(".conf")
    }
    service = find_service(reader, name)
    # A pod may see the usual environment files, but not the unit that names them.
    usual = (f"/etc/default/{name}", f"/etc/sysconfig/{name}")
    for path in (unit, *drop_ins.values(), *(service.environment_files if service else usual)):
        if path and not is_system_path(path):
            reader.take(path, needed=needed, optional=path in usual)
    return unit if reader.has_file(unit) else ""


def exclude_identities(reader: HostReader) -> None:
    """Keep out the identity file of the coordinator's unit, also when a command has other settings."""
    for name, value in _coordinator_settings(reader)[1]:
        if name == "identity-file":
            reader.exclude_identity(value)


def take_coordinator(reader: HostReader) -> dict[Role, str]:
    """Take the coordinator's unit, its settings and the files that they name. Return their roles.

    The cluster comes back without them, so none counts as needed.
    """
    config, settings = _coordinator_settings(reader)
    if not (unit := take_unit(reader, _COORDINATOR, needed=False)):
        return {}
    if config:
        reader.take(config, needed=False)
    take_named_files(reader, settings, needed=False)
    # Another directory, such as /etc or /root, holds more than the coordinator's files.
    if "coordinator" in posixpath.basename(directory := posixpath.dirname(config)):
        is_program = reader.exists(f"{directory}/bin")
        reader.take_tree(directory, needed=False, skip=lambda _: is_program)
    roles: dict[Role, str] = {"coordinator-unit": unit, "coordinator-config": config}
    return {role: path for role, path in roles.items() if reader.has_file(path)}


def _coordinator_settings(reader: HostReader) -> tuple[str, list[Setting]]:
    """Return the settings file of the coordinator's unit, and the settings from all that unit's sources."""
    if (service := find_service(reader, _COORDINATOR)) is None:
        return "", []
    flags = flags_in(service.command)
    variables = [(name, str(item.value)) for name, item in service.variables.items()]
    named = last_value(flags, "config") or last_value(variables, CONFIG_VARIABLE)
    config = reader.on_host(resolved("/", named)) if named else ""
    from_variables = [
        (name.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-"), value) for name, value in variables
    ]
    return config, [*settings_in(reader.document(config) if config else None), *from_variables, *flags]

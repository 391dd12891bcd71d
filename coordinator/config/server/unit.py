"""Reads the flags and variables with which systemd or OpenRC starts the server.

Start at `read_unit`. The parsers for the two service managers follow it.
"""

import errno
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.config.files import read_small_file, require_small_file
from coordinator.config.layers import Layer, RawValue, Unreadable
from coordinator.config.server.config_yaml import read_flags, with_flags
from coordinator.core.errors import WarningText, describe
from coordinator.core.names import Distribution

# The settings that also have a K3S_ or RKE2_ variable.
_FROM_VARIABLES = (
    *("data-dir", "node-name", "token", "token-file", "server"),
    *("datastore-endpoint", "datastore-cafile", "datastore-certfile", "datastore-keyfile"),
)

MAX_UNIT_BYTES = 1 << 20
# Marks a value that is known only when the server starts, or may be in a file that could not be read.
# No real argument holds a NUL.
UNKNOWN = "\0"

_MAY_HOLD_A_SECRET = re.compile(
    r"token|secret|passw|key|auth|credential|datastore|proxy|@|^--?t(=|$)", re.IGNORECASE
)
_HARMLESS_FLAGS = ("--secrets-encryption", "--disable-kube-proxy", "--token-file", "--agent-token-file")

# An earlier directory hides a file of the same name in a later one.
_DIRECTORIES = tuple(f"/{top}/systemd/system" for top in ("etc", "run", "usr/local/lib", "usr/lib", "lib"))
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_WORD = re.compile(rf"""(?:{_QUOTED}|\\.|[^\s'"\\])++""", re.DOTALL)
_WORD_PART = re.compile(rf"""{_QUOTED}|(?:\\.|[^'"\\])++""", re.DOTALL)
_SPECIFIER = re.compile("%[%a-zA-Z]")
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*+\))*+\)|`[^`]*+`")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtvs\\\"'", "\a\b\f\n\r\t\v \\\"'", strict=True))
_VALUE_PART = r"""[ \t]*+(?:'([^']*+)'|"((?:[^"\\]|\\.)*+)")"""
_ASSIGNMENT = re.compile(
    rf"^[ \t]*+(?P<name>\w++)[ \t]*+=(?P<quoted>(?:{_VALUE_PART})*)[ \t]*+(?P<bare>(?:[^\\\n]|\\.)*+)",
    re.DOTALL | re.MULTILINE | re.ASCII,
)

_SHELL_PART = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|(?:\\.|[^\s'"\\;])++"""
_SHELL_ASSIGNMENT = re.compile(
    rf"^[ \t]*+(?:export[ \t]++)?(\w++)=((?:{_SHELL_PART})*+)", re.DOTALL | re.MULTILINE
)
_SHELL_EXPANSION = re.compile(
    r"\\(?P<escaped>.)|\$(?P<name>\w+)|\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^${}]*))?\}", re.DOTALL
)


@dataclass(frozen=True)
class ServerUnit:
    """The flags and environment variables in the server's systemd unit or OpenRC script."""

    distribution: Distribution
    path: Path
    flags: Mapping[str, Any] = field(repr=False)
    variables: Layer
    warnings: tuple[str, ...] = ()

    @property
    def config(self) -> str:
        """The path or URL of config.yaml that the unit gives the server. Empty if absent or unknown.

        K3S_CONFIG_FILE, or RKE2_CONFIG_FILE, takes precedence over the --config flag.
        """
        variable = self.variables.get(variable_of(self.distribution, "config-file"))
        named = str(variable.value if variable else self.flags.get("config", ""))
        return "" if UNKNOWN in named else named

    def applied_to(self, config: Layer) -> dict[str, RawValue]:
        """Merge this unit's variables and flags with `config`, the settings in the server's files.

        The files override the variables, and the flags override the files.
        """
        names = {key: variable_of(self.distribution, key) for key in _FROM_VARIABLES}
        merged = {key: self.variables[name] for key, name in names.items() if name in self.variables}
        merged |= config
        if "etcd-s3-session-token" in self.flags:
            merged.pop("etcd-s3-session-token", None)
        unknown = Unreadable("it is known only when the server starts, or is in a file that cannot be read")
        flags = {
            key: unknown if isinstance(value, str) and UNKNOWN in value else value
            for key, value in self.flags.items()
        }
        return with_flags(merged, flags, str(self.path))


@dataclass(frozen=True)
class ServiceDefinition:
    """A service as its manager's files define it: its command line and its environment."""

    name: str
    path: Path  # The file that has the command.
    command: list[str] = field(repr=False)
    variables: dict[str, RawValue]
    environment_files: tuple[str, ...] = ()  # Those that exist, by their paths on the host.


class UnitFiles:
    """Reads a service manager's files on the host at `root`. A file that cannot be read is no error.

    All reads together may take `MAX_UNIT_BYTES`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.warnings: list[str] = []
        self.is_complete = True  # False once a file that exists could not be read.
        self._remaining = MAX_UNIT_BYTES

    def matching(self, pattern: str) -> list[Path]:
        """Return the files that an absolute path with wildcards names, in name order."""
        try:
            return sorted(self.root.glob(pattern.lstrip("/")))
        except (OSError, ValueError, IndexError, AttributeError):
            return []

    def read(self, path: Path) -> str:
        """Return a file's text, or an empty string if it cannot be read.

        A missing file, or one that only root may read, is normal. Any other failure adds a warning.
        """
        try:
            if os.path.realpath(path) == os.devnull:  # A masked unit.
                return ""
            require_small_file(path)
            content = read_small_file(path)
            self.count_against_limit(len(content))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                self.is_complete = False
                if not isinstance(error, PermissionError):
                    self.ignore(path, describe(error))
            return ""
        # The servers' settings are ASCII, so a comment in another encoding must do no harm.
        return re.sub(r"\r\n?|\0", "\n", content.decode("utf-8-sig", "surrogateescape"))

    def count_against_limit(self, size: int) -> None:
        """Deduct `size` from what is left of `MAX_UNIT_BYTES`, or raise OSError if too little is left.

        Both the files that are read and the expansions of variables in them are counted.
        """
        if size > self._remaining:
            raise OSError(errno.EFBIG, "the unit and its files are larger than 1 MiB together")
        self._remaining -= size

    def value_of(self, name: str, variables: dict[str, RawValue]) -> str:
        """Return the text that `$name` expands to, given the unit's `variables`.

        An unset variable gives an empty string. If a file could not be read, it gives `UNKNOWN` instead,
        since that file may set it.
        """
        value = str(variables[name].value) if name in variables else "" if self.is_complete else UNKNOWN
        self.count_against_limit(len(value))
        return value

    def ignore(self, path: Path, cause: str) -> None:
        """Add a warning that the file at `path` is not used."""
        self.warnings.append(
            WarningText(
                f"the server's flags or variables in {path} are not used: {cause}",
                "correct that file, or give this program the settings that it holds",
            )
        )


def read_unit(kind: Distribution, root: Path) -> ServerUnit | None:
    """Read the server's unit on the host at `root`. Blocking. A pod sees none, so absence is no error."""
    files = UnitFiles(root)
    service = server_among(systemd_services(files, kind), kind)
    service = service or server_among(openrc_services(files, kind), kind)
    if service is None:
        return ServerUnit(kind, root, {}, {}, tuple(files.warnings)) if files.warnings else None
    arguments = _arguments(service, kind) or []
    variables = {
        name: item
        for name, item in service.variables.items()
        if item.value.strip() and UNKNOWN not in item.value
    }
    # Without its first word, since only a running server's flags include those from its files.
    flags = read_flags(arguments[1:] if arguments[:1] == ["server"] else arguments)
    return ServerUnit(kind, service.path, flags, variables, tuple(files.warnings))


def variable_of(kind: Distribution, key: str) -> str:
    """Return the server's environment variable for one of its settings, such as K3S_DATA_DIR."""
    return f"{kind}_{'url' if key == 'server' else key}".upper().replace("-", "_")


def flags_in_variables(kind: Distribution, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that choose the datastore, by name, from a Node's `node-env` annotation."""
    values = {key: variables.get(variable_of(kind, key)) for key in ("server", "datastore-endpoint")}
    return {key: value for key, value in values.items() if value and isinstance(value, str)}


def may_hold_a_secret(word: str) -> bool:
    """Whether a word of the server's command line could be a secret, or the flag that comes before one."""
    return word.partition("=")[0] not in _HARMLESS_FLAGS and _MAY_HOLD_A_SECRET.search(word) is not None


def server_among(services: list[ServiceDefinition], kind: Distribution) -> ServiceDefinition | None:
    """Pick the service that runs the server, preferring the usual name.

    The installer's INSTALL_K3S_NAME gives other names. Such a service counts if it is the only server.
    """
    for service in services:
        if service.name in (kind, f"{kind}-server"):
            arguments = _arguments(service, kind)
            if arguments is None or "server" in arguments:  # A wrapper script still passes on the variables.
                return service
    servers = [service for service in services if "server" in (_arguments(service, kind) or [])]
    return servers[0] if len(servers) == 1 else None


def _arguments(service: ServiceDefinition, kind: Distribution) -> list[str] | None:
    """Return the words after the server's program, or None if the command does not name it."""
    for index, word in enumerate(service.command):
        if os.path.basename(word.lstrip("-@+!:")).startswith(kind) and not word.endswith(".sh"):
            return service.command[index + 1 :]
    return None


# systemd. Its files are read directly, since a restore may run where systemd does not. Their quoting
# differs from a shell's, so shlex would misread what the k3s installer writes.


def systemd_services(files: UnitFiles, kind: str) -> list[ServiceDefinition]:
    """Return the systemd services whose names start with the distribution's, except agents. Blocking."""
    found = []
    for name, path in _by_name(files, f"{kind}*.service").items():
        if name.endswith("-agent.service"):
            continue
        drop_ins = _by_name(files, f"{name}.d/*.conf")
        try:
            service = _read_systemd_unit(files, name.removesuffix(".service"), [path, *drop_ins.values()])
        except (OSError, ValueError) as error:
            files.ignore(path, describe(error))
        else:
            found += [service] if service.command else []
    return found


def _by_name(files: UnitFiles, pattern: str) -> dict[str, Path]:
    paths = (path for folder in reversed(_DIRECTORIES) for path in files.matching(f"{folder}/{pattern}"))
    return dict(sorted({path.name: path for path in paths}.items()))


def _read_systemd_unit(files: UnitFiles, name: str, paths: list[Path]) -> ServiceDefinition:
    settings: dict[str, list[tuple[str, Path]]] = {"ExecStart": [], "Environment": [], "EnvironmentFile": []}
    specifiers = {"%%": "%", "%N": name, "%p": name, "%n": f"{name}.service"}
    for path in paths:
        for key, value in _service_section(files.read(path)):
            if key in settings and value:
                settings[key].append((_SPECIFIER.sub(lambda m: specifiers.get(m[0], UNKNOWN), value), path))
            elif key in settings:  # An empty value resets the list.
                settings[key].clear()
    variables = {}
    for line, path in settings["Environment"]:
        for variable, _, value in (word.partition("=") for word in _words(line)):
            variables[variable] = RawValue(value, f"${variable} in {path}")
    environment_files = []
    for pattern, _ in settings["EnvironmentFile"]:
        for path in files.matching(pattern.removeprefix("-")):
            environment_files.append(f"/{path.relative_to(files.root)}")
            for variable, value in _assignments(files.read(path)):
                variables[variable] = RawValue(value, f"${variable} in {path}")
    line, path = settings["ExecStart"][-1] if settings["ExecStart"] else ("", paths[0])
    return ServiceDefinition(
        name, path, _command(files, line, variables), variables, tuple(environment_files)
    )


def _service_section(text: str) -> Iterator[tuple[str, str]]:
    lines = "".join(f"{line}\n" for line in text.split("\n") if not line.lstrip().startswith(("#", ";")))
    joined = re.sub(r"\\(.)", lambda match: " " if match[1] == "\n" else match[0], lines, flags=re.DOTALL)
    section = ""
    for line in map(str.strip, joined.split("\n")):
        if line.startswith("["):
            section = line
        elif section == "[Service]":
            key, _, value = line.partition("=")
            yield key.strip(), value.strip()


def _command(files: UnitFiles, line: str, variables: dict[str, RawValue]) -> list[str]:
    """Split a systemd ExecStart `line` into arguments, and expand its variables as systemd does.

    `$NAME` as a whole word may become any number of arguments, while `${NAME}` is replaced within its word.
    For `sh -c '…'`, the arguments of the inner command are returned.
    """

    def expand(match: re.Match[str]) -> str:
        return files.value_of(match[1], variables) if match[1] else "$"

    command = []
    for word in _words(line):
        if re.fullmatch(r"\$\w+", word):
            command += _words(files.value_of(word[1:], variables), c_escapes=False)
        else:
            command.append(re.sub(r"\$\$|\$\{(\w+)\}", expand, word))
    if len(command) == 3 and os.path.basename(command[0]) in ("sh", "bash") and command[1].endswith("c"):
        return shlex.split(re.sub(r"\$(\w+)", expand, _SUBSTITUTION.sub(UNKNOWN, command[2])))
    return command


def _words(line: str, *, c_escapes: bool = True) -> list[str]:
    def unescape(match: re.Match[str]) -> str:
        code = match[1]
        if not c_escapes:
            return code
        if len(code) > 1:
            return chr(int(code[1:], 16) if code[0] == "x" else int(code, 8))
        return _ESCAPED.get(code, match[0])  # systemd keeps an unknown one, such as the installer's `\*`.

    if not re.fullmatch(rf"(?:\s*+{_WORD.pattern})*+\s*+", line, re.DOTALL):
        raise ValueError("a quote is not closed")
    return [
        "".join(
            _ESCAPE.sub(unescape, part[1:-1] if part[0] in "'\"" else part)
            for part in _WORD_PART.findall(word)
        )
        for word in _WORD.findall(line)
    ]


def _assignments(text: str) -> Iterator[tuple[str, str]]:
    """Parse an environment file. systemd skips `export` lines, and a later `#` is part of the value."""
    for match in _ASSIGNMENT.finditer(text):
        quoted = "".join(
            single + re.sub(r'\\\n|\\(["\\`$])', r"\1", double)
            for single, double in re.findall(_VALUE_PART, match["quoted"], re.DOTALL)
        )
        yield match["name"], quoted + re.sub(r"\\\n|\\(.)", r"\1", match["bare"].rstrip())


# OpenRC. Its files are shell scripts, of which only plain assignments count. Nothing is run.


def openrc_services(files: UnitFiles, kind: str) -> list[ServiceDefinition]:
    """Return the OpenRC services whose names start with the distribution's. Blocking."""
    scripts = files.matching(f"/etc/init.d/{kind}*")
    # A pod sees the installer's environment file, which is beside config.yaml, but not the script.
    if not scripts and files.matching(f"/etc/rancher/{kind}/{kind}.env"):
        scripts = [files.root / "etc/init.d" / kind]
    found = []
    for script in scripts:
        try:
            found.append(_read_openrc_script(files, kind, script))
        except (OSError, ValueError) as error:
            files.ignore(script, describe(error))
    return found


def _read_openrc_script(files: UnitFiles, kind: str, script: Path) -> ServiceDefinition:
    etc, variables = files.root / "etc", dict[str, RawValue]()
    installers = etc / "rancher" / kind / f"{script.name}.env"
    for path in (etc / "conf.d" / script.name, script, etc / "environment", installers):
        for name, text in _SHELL_ASSIGNMENT.findall(files.read(path)):
            value = "".join(
                _expanded(files, part, variables) for part in re.findall(_SHELL_PART, text, re.DOTALL)
            )
            variables[name] = RawValue(value, f"${name} in {path}")
    arguments = variables.pop("command_args", None)
    return ServiceDefinition(
        script.name, script, [kind, *shlex.split(arguments.value)] if arguments else [], variables
    )


def _expanded(files: UnitFiles, part: str, variables: dict[str, RawValue]) -> str:
    if part.startswith("'"):
        return part[1:-1]
    is_quoted = part.startswith('"')

    def substitute(match: re.Match[str]) -> str:
        if (escaped := match["escaped"]) is None:
            default = (match["default"] or "").strip("'\"")
            return files.value_of(match["name"] or match["braced"], variables) or default
        if escaped == "\n":
            return ""
        return match[0] if is_quoted and escaped not in '"\\`$' else escaped

    return _SHELL_EXPANSION.sub(substitute, part[1:-1] if is_quoted else part)

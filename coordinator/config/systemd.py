"""Reading a service from systemd's files: its unit, drop-ins and environment files.

The files are read directly, since a restore may run on a host whose systemd does not. Their quoting differs
from a shell's, so shlex would misread what the k3s installer writes.
"""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from coordinator.config.given import Given
from coordinator.config.unit_files import UNKNOWN, Service, UnitFiles
from coordinator.core.errors import describe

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


def services(files: UnitFiles, kind: str) -> list[Service]:
    """Return the services that are named like this distribution's. Blocking."""
    found = []
    for name, path in _by_name(files, f"{kind}*.service").items():
        if name.endswith("-agent.service"):
            continue
        drop_ins = _by_name(files, f"{name}.d/*.conf")
        try:
            service = _read(files, name.removesuffix(".service"), [path, *drop_ins.values()])
        except (OSError, ValueError) as error:
            files.ignore(path, describe(error))
        else:
            found += [service] if service.command else []
    return found


def _by_name(files: UnitFiles, pattern: str) -> dict[str, Path]:
    paths = (
        path for directory in reversed(_DIRECTORIES) for path in files.matching(f"{directory}/{pattern}")
    )
    return dict(sorted({path.name: path for path in paths}.items()))


def _read(files: UnitFiles, name: str, paths: list[Path]) -> Service:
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
            variables[variable] = Given(value, f"${variable} in {path}")
    environment_files = []
    for pattern, _ in settings["EnvironmentFile"]:
        for path in files.matching(pattern.removeprefix("-")):
            environment_files.append(f"/{path.relative_to(files.root)}")
            for variable, value in _assignments(files.read(path)):
                variables[variable] = Given(value, f"${variable} in {path}")
    line, path = settings["ExecStart"][-1] if settings["ExecStart"] else ("", paths[0])
    return Service(name, path, _command(files, line, variables), variables, tuple(environment_files))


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


def _command(files: UnitFiles, line: str, variables: dict[str, Given]) -> list[str]:
    """Expand `$NAME` as a word of its own to any number of words, and `${NAME}` in place."""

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

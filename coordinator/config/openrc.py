"""Reading a service from OpenRC's files. They are shell scripts, of which only plain assignments count."""

import re
import shlex
from pathlib import Path

from coordinator.config.given import Given
from coordinator.config.unit_files import Service, UnitFiles
from coordinator.core.errors import describe

_PART = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|(?:\\.|[^\s'"\\;])++"""
_ASSIGNMENT = re.compile(rf"^[ \t]*+(?:export[ \t]++)?(\w++)=((?:{_PART})*+)", re.DOTALL | re.MULTILINE)
_SUBSTITUTION = re.compile(
    r"\\(?P<escaped>.)|\$(?P<name>\w+)|\$\{(?P<braced>\w+)(?::?[-=](?P<default>[^${}]*))?\}", re.DOTALL
)


def services(files: UnitFiles, kind: str) -> list[Service]:
    """Return the services that are named like this distribution's. Blocking."""
    scripts = files.matching(f"/etc/init.d/{kind}*")
    # A pod sees the installer's environment file, which is beside config.yaml, but not the script.
    if not scripts and files.matching(f"/etc/rancher/{kind}/{kind}.env"):
        scripts = [files.root / "etc/init.d" / kind]
    found = []
    for script in scripts:
        try:
            found.append(_read(files, kind, script))
        except (OSError, ValueError) as error:
            files.ignore(script, describe(error))
    return found


def _read(files: UnitFiles, kind: str, script: Path) -> Service:
    etc, variables = files.root / "etc", dict[str, Given]()
    installers = etc / "rancher" / kind / f"{script.name}.env"
    for path in (etc / "conf.d" / script.name, script, etc / "environment", installers):
        for name, text in _ASSIGNMENT.findall(files.read(path)):
            value = "".join(_expanded(files, part, variables) for part in re.findall(_PART, text, re.DOTALL))
            variables[name] = Given(value, f"${name} in {path}")
    arguments = variables.pop("command_args", None)
    return Service(script.name, script, [kind, *shlex.split(arguments.value)] if arguments else [], variables)


def _expanded(files: UnitFiles, part: str, variables: dict[str, Given]) -> str:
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

    return _SUBSTITUTION.sub(substitute, part[1:-1] if is_quoted else part)

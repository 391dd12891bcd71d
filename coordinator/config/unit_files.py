"""Reading the files of a service manager, within a limit, and without ever failing."""

import errno
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from coordinator.config.files import read_small_file, require_small_file
from coordinator.config.given import Given
from coordinator.core.errors import describe

MAX_UNIT_BYTES = 1 << 20
# Stands for a value that is known only when the server starts, or may be in a file that could not be read.
# No real argument holds a NUL.
UNKNOWN = "\0"


@dataclass(frozen=True)
class Service:
    name: str
    path: Path  # The file that has the command.
    command: list[str] = field(repr=False)
    variables: dict[str, Given]
    environment_files: tuple[str, ...] = ()  # Those that exist, by their paths on the host.


class UnitFiles:
    """The files of the host at `root`. All reads together may take MAX_UNIT_BYTES."""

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
        """Return a file's text, or nothing. A missing file, or one that only root may read, is normal."""
        try:
            if os.path.realpath(path) == os.devnull:  # A masked unit.
                return ""
            require_small_file(path)
            content = read_small_file(path)
            self.spend(len(content))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                self.is_complete = False
                if not isinstance(error, PermissionError):
                    self.ignore(path, describe(error))
            return ""
        # The servers' settings are ASCII, so a comment in another encoding must do no harm.
        return re.sub(r"\r\n?|\0", "\n", content.decode("utf-8-sig", "surrogateescape"))

    def spend(self, size: int) -> None:
        """Count text against the limit, or raise OSError. What variables expand to counts as well."""
        if size > self._remaining:
            raise OSError(errno.EFBIG, "the unit and its files are larger than 1 MiB together")
        self._remaining -= size

    def value_of(self, name: str, variables: dict[str, Given]) -> str:
        """Return what a reference to a variable expands to."""
        value = str(variables[name].value) if name in variables else "" if self.is_complete else UNKNOWN
        self.spend(len(value))
        return value

    def ignore(self, path: Path, cause: str) -> None:
        self.warnings.append(
            f"the server's flags or variables in {path} are not used: {cause}; "
            "correct that file, or give this program the settings that it holds"
        )

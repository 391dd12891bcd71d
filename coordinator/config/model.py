"""The base class of every group of settings, and what is needed to declare one."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from coordinator.config.files import read_small_file
from coordinator.core.errors import UsageError

NO_SECRET = SecretStr("")


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting. `description` is shown in --help and in docs/settings.md."""
    return Field(default, description=description, **limits)


class SettingsModel(BaseModel):
    """A group of settings. Each is written with hyphens, and an unknown one is an error."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        frozen=True,
        extra="forbid",
        hide_input_in_errors=True,
    )

    def secret(self, name: str) -> str:
        """Return the value of the secret setting `name`. Blocking.

        If the setting `<name>-file` is given, that file is read on each call, so a rotated secret is picked
        up.
        """
        value, path = self.secret_text(name), getattr(self, f"{name.replace('-', '_')}_file")
        if path is not None and not (value and value.isprintable()):
            raise UsageError(f"{name}-file: {path} must hold the secret alone, on one line")
        return value

    def secret_text(self, name: str) -> str:
        """Like `secret`, but the file may be empty, or have several lines. Blocking."""
        field = name.replace("-", "_")
        path: Path | None = getattr(self, f"{field}_file")
        if path is None:
            return str(getattr(self, field).get_secret_value())
        try:
            return read_small_file(path).decode("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "not UTF-8 text"
            cause = f"{name}-file: cannot read {path}: {reason}"
            raise UsageError(cause, "fix the path or the file") from None


def validation_messages(invalid: ValidationError) -> list[tuple[str, str]]:
    """Return the name of each invalid setting, with the reason. The name is empty for a bad combination."""
    return [
        (
            str(error["loc"][0]) if error["loc"] else "",
            error["msg"].removeprefix("Value error, ").replace("Input should be", "expected"),
        )
        for error in invalid.errors(include_input=False)
    ]

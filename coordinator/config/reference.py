"""Writes the table of settings into a page: `python -m coordinator.config.reference docs/settings.md`."""

import sys
import typing
from pathlib import Path

from coordinator.config.fields import Fields
from coordinator.config.server.config_yaml import KEYS
from coordinator.config.shown import as_json, as_text

MARK = "<!-- 'make docs' writes the rest of this page from coordinator/config/fields.py. -->\n"


def with_table(page: str) -> str:
    """Return the page with all that follows `MARK` replaced by the current table of settings."""
    lines = ["", "| Setting | Default | Meaning |", "|---|---|---|"]
    for field in Fields.model_fields.values():
        default, meaning = as_text(as_json(field.default)), str(field.description)
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
        cells = (
            f"`{field.alias}`" + (" †" if field.alias in KEYS else ""),
            f"`{default}`" if default else "",
            meaning.replace("<", "&lt;").replace("|", "\\|"),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return page.partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")

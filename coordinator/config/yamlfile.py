"""Reading a YAML file of settings, with every scalar left as the text that was typed."""

from pathlib import Path
from typing import Any

import yaml

from coordinator.config.bounded_yaml import TextLoader, TooComplexError
from coordinator.config.files import MAX_FILE_BYTES, read_small_file
from coordinator.model.errors import UsageError, describe

_NULLS = ("", "~", "null", "Null", "NULL")


def read_settings_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value, line in read_pairs(path):
        if key in values:
            raise UsageError(f"{path}, line {line}: {key} is set twice; keep one")
        values[key] = value
    return values


def read_pairs(path: Path) -> list[tuple[str, Any, int]]:
    """Each key, its value and its line.

    Scalars stay text, or YAML would turn `off` into false and a folder `010` into 8.
    """
    try:
        content = read_small_file(path, MAX_FILE_BYTES)
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {describe(error)}; check the path and its permissions"
        ) from None
    try:
        # A '---' at the end starts an empty document.
        roots = [root for root in yaml.compose_all(content, TextLoader) if _value(root) is not None]
    except TooComplexError as error:
        raise UsageError(f"cannot use {path}: {error}; write plain 'key: value' lines") from None
    except yaml.MarkedYAMLError as error:
        # Only the position: the parser's own text quotes the line, which may hold a secret.
        mark = error.problem_mark or error.context_mark
        raise UsageError(
            f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML; write 'key: value' lines, indent "
            "with spaces, and put quotes around a value that starts with * or @ or holds ': '"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(f"{path} is not YAML text; check the path, and save it as UTF-8") from None
    if not roots:
        return []
    root, *others = roots
    if others:
        raise UsageError(f"{path}, line {others[0].start_mark.line + 1}: a second document; remove the '---'")
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold 'key: value' lines, with a space after each colon")
    pairs = []
    for key_node, node in root.value:
        key, line = _value(key_node), key_node.start_mark.line + 1
        if not isinstance(key, str):
            raise UsageError(f"{path}, line {line}: expected a setting's name")
        pairs.append((key, _value(node), line))
    return pairs


def _value(node: yaml.Node, *, in_list: bool = False) -> Any:
    """Text, None or a flat list. No setting nests deeper, so anything else stands as an empty mapping."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode) and not in_list:
        return [value for item in node.value if (value := _value(item, in_list=True)) is not None]
    return {}

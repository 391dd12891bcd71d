"""Reading a YAML file of settings, with every scalar left as the text that was typed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from coordinator.config.bounded_yaml import SERVER_LOADER, TextLoader, TooComplexError
from coordinator.config.files import MAX_FILE_BYTES, read_small_file
from coordinator.core.errors import UsageError, describe

_NULLS = ("", "~", "null", "Null", "NULL")


def read_settings_file(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value, line in read_pairs(path):
        if key in values:
            raise UsageError(f"{path}, line {line}: {key} is set twice", "keep one")
        values[key] = value
    return values


def read_pairs(path: Path) -> list[tuple[str, Any, int]]:
    """Each key, its value and its line.

    Scalars stay text, or YAML would turn `off` into false and a folder `010` into 8.
    """
    with _explained(path):
        roots = list(_documents(path, TextLoader))
    if len(roots) > 1:
        raise UsageError(
            f"{path}, line {roots[1].start_mark.line + 1}: a second document", "remove the '---'"
        )
    pairs = _pairs(path, roots[0]) if roots else []
    for key, _, line in pairs:
        if not isinstance(key, str):
            raise UsageError(f"{path}, line {line}: expected a setting's name")
    return pairs


def read_server_pairs(path: Path) -> tuple[list[tuple[str, Any, int]], bool]:
    """Read a file as k3s does: its first document only. Also return whether more follows."""
    with _explained(path):
        documents = _documents(path, SERVER_LOADER)
        root = next(documents, None)
    try:
        has_more = next(documents, None) is not None
    except yaml.YAMLError:
        has_more = True
    return [pair for pair in (_pairs(path, root) if root else []) if isinstance(pair[0], str)], has_more


def _documents(path: Path, loader: Any) -> Iterator[yaml.Node]:
    # A '---' at the end starts an empty document.
    roots = yaml.compose_all(read_small_file(path, MAX_FILE_BYTES), loader)
    return (root for root in roots if _value(root) is not None)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {describe(error)}", "check the path and its permissions"
        ) from None
    except TooComplexError as error:
        raise UsageError(f"cannot use {path}: {error}", "write plain 'key: value' lines") from None
    except yaml.MarkedYAMLError as error:
        # Only the position: the parser's own text quotes the line, which may hold a secret.
        mark = error.problem_mark or error.context_mark
        raise UsageError(
            f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML",
            "write 'key: value' lines, indent "
            "with spaces, and put quotes around a value that starts with * or @ or holds ': '",
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(f"{path} is not YAML text", "check the path, and save it as UTF-8") from None


def _pairs(path: Path, root: yaml.Node) -> list[tuple[Any, Any, int]]:
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold 'key: value' lines, with a space after each colon")
    return [(_value(key), _value(node), key.start_mark.line + 1) for key, node in root.value]


def _value(node: yaml.Node, *, in_list: bool = False) -> Any:
    """Text, None or a flat list. No setting nests deeper, so anything else stands as an empty mapping."""
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode) and not in_list:
        return [value for item in node.value if (value := _value(item, in_list=True)) is not None]
    return {}

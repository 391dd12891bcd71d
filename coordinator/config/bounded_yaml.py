"""YAML loaders that refuse a document which would take much time or memory to read or to use.

An alias counts as all that it repeats, since a small file can otherwise stand for gigabytes.
"""

from typing import Any

import yaml

MAX_VALUES = 20_000
MAX_CHARACTERS = 4 << 20
MAX_DEPTH = 50
_MAX_DIGITS = 100


class TooComplexError(yaml.YAMLError):
    """The document is over a limit. The text names the limit, and quotes nothing of the document."""


class _BoundedComposer(yaml.composer.Composer):
    def __init__(self) -> None:
        self._values = self._characters = self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # Values and characters, of finished nodes.

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)  # type: ignore[attr-defined]
        if not is_alias:  # YAML lets an anchor be defined again, which PyYAML would refuse.
            self.anchors.pop(self.peek_event().anchor, None)  # type: ignore[attr-defined]
        values, characters = self._values, self._characters
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise TooComplexError(f"it is nested too deeply, by more than {MAX_DEPTH} levels")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._count(1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._values - values, self._characters - characters
        elif node in self._sizes:
            self._count(*self._sizes[node])
        else:
            raise TooComplexError("it has an alias that refers to itself")
        return node

    def _count(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise TooComplexError(
                f"it holds more than {MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB of text, "
                "counting what its aliases repeat"
            )


class TextLoader(_BoundedComposer, yaml.BaseLoader):
    """Leaves every scalar as text."""

    def __init__(self, content: bytes) -> None:
        yaml.BaseLoader.__init__(self, content)
        _BoundedComposer.__init__(self)


if yaml.__with_libyaml__:

    class _LibyamlTextLoader(_BoundedComposer, yaml.CBaseLoader):
        def __init__(self, content: bytes) -> None:
            yaml.CBaseLoader.__init__(self, content)
            yaml.composer.Composer.__init__(self)
            _BoundedComposer.__init__(self)


# k3s parses with a port of libyaml, which allows tabs in places where PyYAML's own parser does not.
SERVER_LOADER: Any = _LibyamlTextLoader if yaml.__with_libyaml__ else TextLoader


class _DataLoader(_BoundedComposer, yaml.SafeLoader):
    def __init__(self, content: bytes) -> None:
        yaml.SafeLoader.__init__(self, content)
        _BoundedComposer.__init__(self)

    def construct_short_int(self, node: yaml.ScalarNode) -> int | str:
        """Leave a very long number as text: converting one like 1:1:1:… takes quadratic time."""
        return self.construct_yaml_int(node) if len(node.value) <= _MAX_DIGITS else str(node.value)


_DataLoader.add_constructor("tag:yaml.org,2002:int", _DataLoader.construct_short_int)


def load_yaml(content: bytes) -> Any:
    """Do what `yaml.safe_load` does, within the limits."""
    return yaml.load(content, _DataLoader)

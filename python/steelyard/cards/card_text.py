"""Reading and writing of a card's YAML. Anchors, merges and `!include` are expanded within limits; no code is run."""

import io
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from steelyard.exceptions import Option, OptionError

# Each limit applies to a card together with its includes, and with its aliases expanded.
MAX_CARD_BYTES = 4 << 20  # 20,000 URLs of 200 characters
MAX_NESTING = 32
MAX_VALUES = 200_000
MAX_INCLUDES = 100


class DuplicateKey:
    """The value of a key that occurs twice. No schema accepts it, so it is an error wherever the key is read."""


class _Loader(yaml.CSafeLoader):
    """LibYAML's loader. It calls the resolver's two hooks around each node, so they can stop it at a limit."""

    depth = 0
    node_count = 0

    def descend_resolver(self, current_node: yaml.Node | None, current_index: Any) -> None:
        self.depth += 1
        self.node_count += 1
        _check_size(self.depth, self.node_count)

    def ascend_resolver(self) -> None:
        self.depth -= 1


class _Dumper(yaml.CSafeDumper):
    """Quotes any text that `_Loader` would read as a number."""


_Loader.add_constructor("!duplicate", lambda *_: DuplicateKey())
# YAML 1.1 would read 1e3 as text.
for yaml_class in (_Loader, _Dumper):
    yaml_class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


class _Composer:
    """Builds one node graph from a card and its includes, and measures it before any alias or merge is expanded."""

    def __init__(self) -> None:
        self._file_count = self._byte_count = self._value_count = self._character_count = 0

    def read_file(self, path: Path) -> str:
        self._file_count += 1
        if self._file_count > MAX_INCLUDES:
            raise ValueError(f"{path}: a card may include at most {MAX_INCLUDES} files, and none may include itself")
        with path.open("rb") as stream:
            content = stream.read(MAX_CARD_BYTES + 1)
        self._byte_count += len(content)
        if self._byte_count > MAX_CARD_BYTES:
            raise ValueError(f"{path} must be a YAML card of at most {MAX_CARD_BYTES:,} bytes, with its includes")
        try:
            return content.decode()
        except UnicodeDecodeError:
            raise ValueError(f"{path} must be a YAML card, in UTF-8") from None

    def load_text(self, text: str, origin: str) -> Any:
        try:
            return _Loader("").construct_document(self._compose_nodes(text, origin, 1))
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            location = f"{mark.name}, line {mark.line + 1}" if mark else origin
            raise ValueError(f"{location}: {', '.join(filter(None, (error.context, error.problem)))}") from error
        except yaml.YAMLError as error:
            raise ValueError(f"{origin} is not YAML: {error}") from error

    def _compose_nodes(self, text: str, origin: str, depth: int) -> yaml.Node:
        stream = io.StringIO(text)
        stream.name = origin  # for the marks of errors
        root = yaml.compose(stream, _Loader) or yaml.ScalarNode("tag:yaml.org,2002:null", "")
        return self._expand_includes(root, depth)

    def _expand_includes(self, node: yaml.Node, depth: int) -> yaml.Node:
        """Return `node` with each `!include` replaced by that file's nodes. A node counts once for each alias."""
        self._value_count += 1
        _check_size(depth, self._value_count)
        if isinstance(node, yaml.MappingNode):
            node.value = [
                (self._expand_includes(key, depth + 1), self._expand_includes(value, depth + 1))
                for key, value in node.value
            ]
            _mark_duplicate_keys(node)
        elif isinstance(node, yaml.SequenceNode):
            node.value = [self._expand_includes(item, depth + 1) for item in node.value]
        elif node.tag == "!include":
            return self._compose_nodes(self.read_file(Path(node.value)), node.value, depth)
        else:
            self._character_count += len(node.value)
            if self._character_count > MAX_CARD_BYTES:
                raise ValueError(f"a card may hold at most {MAX_CARD_BYTES:,} characters with its aliases expanded")
        return node


def format_card(card: dict[str, Any]) -> str:
    return yaml.dump(card, Dumper=_Dumper, sort_keys=False, default_flow_style=None)


def read_card(path: Path) -> dict[str, Any]:
    composer = _Composer()
    card = composer.load_text(composer.read_file(path), str(path))
    if not isinstance(card, dict):
        raise ValueError(f"{path} must be a YAML card of keys and values, got {repr(card)[:60]}")
    return card


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE, where VALUE is YAML as in a card."""
    key, separator, value = text.partition("=")
    if not separator:
        raise OptionError(Option("set"), f" takes KEY=VALUE, got {text!r}")
    return key.strip(), _Composer().load_text(value, repr(value))


def _check_size(depth: int, value_count: int) -> None:
    if depth > MAX_NESTING or value_count > MAX_VALUES:
        raise ValueError(f"a card may nest at most {MAX_NESTING} levels and hold {MAX_VALUES:,} values")


def _mark_duplicate_keys(mapping: yaml.MappingNode) -> None:
    keys: set[Hashable] = set()
    for index, (key, _) in enumerate(mapping.value):
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in keys:
                mapping.value[index] = key, yaml.ScalarNode("!duplicate", "")
            keys.add(key.value)

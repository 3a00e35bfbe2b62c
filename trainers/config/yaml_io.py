"""YAML as researchers write it: `8/255` and `1e-3` are numbers, `010` is ten, and a repeated key is an error.

The values of text keys stay as they were typed, so that `no` and `01` are valid class names and tags. The size and
the depth of a document are limited before any alias is expanded.
"""

import re
from pathlib import Path
from typing import IO, Any, NamedTuple

import yaml

from certlight.errors import InputError, require

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 32
# Enough for the names of the largest number of classes.
MAX_NODES = 110_000
# What aliases and merge keys may add to a document.
MAX_ALIASED_NODES = 10_000
MAX_ALIASED_CHARACTERS = 1 << 20

_DECIMAL = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_INT_TAG = "tag:yaml.org,2002:int"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_STR_TAG = "tag:yaml.org,2002:str"
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_TIMESTAMP_TAG = "tag:yaml.org,2002:timestamp"
# Keys whose value is one string.
_STRING_KEYS = {
    "out",
    *("data.source", "data.root", "data.file_column", "data.label_column", "data.split_column"),
    *("network.weights", "evaluation.earlier", "evaluation.examples"),
    *("wandb.project", "wandb.entity", "wandb.name", "wandb.group"),
}
# Keys whose value may also be a collection of strings. A single value of `data.classes` is a count.
_STRING_COLLECTION_KEYS = {
    *("data.classes", "data.ignore", "data.label_table", "data.class_directory"),
    *("data.train_directory", "data.validation_directory", "data.test_directory"),
    *("data.split_values", *(f"data.split_values.{key}" for key in ("train", "validation", "test", "ignore"))),
    "wandb.tags",
}
_COUNT_KEY = "data.classes"


class _NumberResolver(yaml.resolver.Resolver):
    """Shared by the loader and the dumper, so that a string that looks like a number is written in quotes."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [entry for entry in entries if entry[0] not in (_INT_TAG, _FLOAT_TAG, _TIMESTAMP_TAG)]
        for first_character, entries in yaml.resolver.Resolver.yaml_implicit_resolvers.items()
    }


_NumberResolver.add_implicit_resolver(_INT_TAG, re.compile(r"^[-+]?\d+(?:_\d{3})*$"), list("-+0123456789"))
_NumberResolver.add_implicit_resolver(
    _FLOAT_TAG,
    re.compile(rf"^(?:{_DECIMAL}(?: ?/ ?{_DECIMAL})?|[-+]?\.?(?i:nan|inf))$"),
    list("-+.0123456789nNiI"),
)


class _NodeSize(NamedTuple):
    """The size of a node with its aliases expanded."""

    node_count: int
    character_count: int
    height: int


class _Loader(yaml.SafeLoader):
    """Checks the limits while it composes the node graph, in which an alias is still a shared node."""

    yaml_implicit_resolvers = _NumberResolver.yaml_implicit_resolvers

    def __init__(self, stream: str | IO[bytes]) -> None:
        super().__init__(stream)
        self._depth = 0
        self._sizes: dict[yaml.Node, _NodeSize] = {}
        self._aliased_node_count = 0
        self._aliased_character_count = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        event = self.peek_event()
        self._check_limit(self._depth + 1, MAX_DEPTH, "levels of nesting", event)
        self._check_limit(len(self._sizes) + 1, MAX_NODES, "keys and values", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        else:
            _reject_repeated_keys(node)
            self._sizes[node] = self._measure_node(node)
        return node

    def _count_alias(self, node: yaml.Node, event: yaml.AliasEvent) -> None:
        if node not in self._sizes:
            raise yaml.MarkedYAMLError(problem=f"the alias *{event.anchor} is recursive", problem_mark=event.start_mark)  # type: ignore[arg-type]
        size = self._sizes[node]
        self._aliased_node_count += size.node_count
        self._aliased_character_count += size.character_count
        self._check_limit(self._depth + size.height, MAX_DEPTH, "levels of nesting", event)
        self._check_limit(self._aliased_node_count, MAX_ALIASED_NODES, "keys and values from aliases", event)
        self._check_limit(self._aliased_character_count, MAX_ALIASED_CHARACTERS, "characters from aliases", event)

    def _measure_node(self, node: yaml.Node) -> _NodeSize:
        if isinstance(node, yaml.ScalarNode):
            return _NodeSize(1, len(node.value), 1)
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        sizes = [self._sizes[child] for child in children]
        return _NodeSize(
            node_count=1 + sum(size.node_count for size in sizes),
            character_count=sum(size.character_count for size in sizes),
            height=1 + max((size.height for size in sizes), default=0),
        )

    def _check_limit(self, count: int, limit: int, unit: str, event: Any) -> None:
        if count > limit:
            raise yaml.MarkedYAMLError(problem=f"there are more than {limit:,} {unit}", problem_mark=event.start_mark)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _NumberResolver.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _reject_repeated_keys(node: yaml.Node) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    keys = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in keys:
                problem = f"the key '{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)  # type: ignore[arg-type]
            keys.add(key.value)


def _construct_int(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    return int(loader.construct_scalar(node))


def _construct_float(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    numerator, _, denominator = re.sub(r"\.(?=[nNiI])", "", loader.construct_scalar(node)).partition("/")
    if float(denominator or 1) == 0:
        raise yaml.MarkedYAMLError(problem=f"{node.value} divides by zero", problem_mark=node.start_mark)
    return float(numerator) / float(denominator or 1)


_Loader.add_constructor(_INT_TAG, _construct_int)
_Loader.add_constructor(_FLOAT_TAG, _construct_float)


def is_text_key(key: str) -> bool:
    """Return whether the values of the dotted config `key` stay the text that was typed."""
    return key in _STRING_KEYS or key in _STRING_COLLECTION_KEYS


def _tag_text_values(node: yaml.Node, key: str, is_item: bool = False) -> yaml.Node:
    """Return a copy of `node`, the value of the dotted `key`, in which the values of text keys are strings."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_tag_text_values(item, key, is_item=True) for item in node.value])
    if isinstance(node, yaml.MappingNode):
        pairs = []
        for name, value in node.value:
            is_named = isinstance(name, yaml.ScalarNode) and name.tag != _MERGE_TAG
            inner_key = f"{key}.{name.value}".removeprefix(".") if is_named else key
            pairs.append((name, _tag_text_values(value, inner_key)))
        return yaml.MappingNode(node.tag, pairs, node.start_mark, node.end_mark)
    is_text = is_text_key(key) and (is_item or (node.tag != _NULL_TAG and key != _COUNT_KEY))
    return yaml.ScalarNode(_STR_TAG, node.value) if is_text else node


def _load_document(stream: str | IO[bytes], key: str) -> Any:
    loader = _Loader(stream)
    try:
        node = loader.get_single_node()
        return None if node is None else loader.construct_document(_tag_text_values(node, key))
    except ValueError as error:  # such as an integer of thousands of digits
        raise yaml.YAMLError(str(error)) from error
    finally:
        loader.dispose()


def parse_yaml(text: str) -> Any:
    """Parse one YAML document. Raises `yaml.YAMLError` if it is invalid or exceeds a limit."""
    return _load_document(text, "")


def parse_value(key: str, text: str) -> Any:
    """Parse the command-line value of the dotted `key`. A single string, such as `*.png`, need not be valid YAML."""
    is_collection = key in _STRING_COLLECTION_KEYS and (key == _COUNT_KEY or text.startswith(("[", "{")))
    if is_text_key(key) and not is_collection and text != "null":
        return text
    return _load_document(text, key)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the mapping in the config file `path`."""
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 1 MiB, so it is not a config.")
    try:
        with path.open("rb") as file:  # given bytes, the parser reads byte-order marks itself
            contents = _load_document(file, "")
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from error
    require(isinstance(contents, dict), f"{path} must hold `key: value` lines; got {type(contents).__name__}.")
    return contents


def format_yaml(contents: Any) -> str:
    return yaml.dump(contents, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

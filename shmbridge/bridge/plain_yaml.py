"""Read and write a subset of YAML that is safe to take from anyone: it runs no code, and cannot expand or nest far."""

from collections.abc import Mapping
from typing import Any

import yaml

from shmbridge.errors import InputError

MAX_DEPTH = 8  # the protocol's limit on nesting; metadata needs five levels
MAX_SCALAR_LENGTH = 4096  # characters; enough for the longest path
_UNLIMITED_WIDTH = 2**30  # keeps PyYAML from breaking a line


def load_mapping(text: bytes, as_text: bool = False) -> dict[str, Any]:
    """Parse `text`, which must be empty or a mapping whose keys are strings.

    With `as_text`, every scalar stays the string that was typed, so that ``010`` is not 8 and ``no`` is not False.
    """
    try:
        _check_plain(text)
        content = yaml.load(text, yaml.CBaseLoader if as_text else yaml.CSafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(" ".join(str(error).replace('in "<byte string>", ', "at ").split())) from None
    if content is None:
        return {}
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise InputError("expected lines of the form `name: value`")
    return content


def _check_plain(text: bytes) -> None:
    """Refuse aliases, tags, deep nesting and long scalars, before anything is built from `text`."""
    depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise InputError(f"it nests more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
            raise InputError("YAML aliases and tags are not allowed")
        if isinstance(event, yaml.ScalarEvent) and len(event.value) > MAX_SCALAR_LENGTH:
            raise InputError(f"it holds a value longer than {MAX_SCALAR_LENGTH:,} characters")


def dump(content: Any) -> str:
    """Return `content` as one line of YAML."""
    text = yaml.dump(content, Dumper=yaml.CSafeDumper, default_flow_style=True, sort_keys=False, width=_UNLIMITED_WIDTH)
    return text.strip()


def dump_item(item: str) -> str:
    """Return `item` with whatever quotes it needs inside a list or a mapping that stands on one line."""
    return dump([item])[1:-1]  # without the brackets


def dump_lines(mapping: Mapping[str, Any]) -> str:
    """Return `mapping` as lines of the form ``name: value``."""
    lines = [dump({name: value})[1:-1] for name, value in mapping.items()]  # without the braces
    return "".join(f"{line}\n" for line in lines)

"""YAML that can only be data, and cannot grow or nest without bound."""

from typing import Any

import yaml

from shmbridge.errors import InputError

MAX_DEPTH = 8


def load_mapping(text: bytes, as_text: bool = False) -> dict[str, Any]:
    """With `as_text`, scalars stay as they were typed: 010 and no are words."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.CSafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"it nests more than {MAX_DEPTH} deep")
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
                raise InputError("YAML aliases and tags are not allowed")
            if isinstance(event, yaml.ScalarEvent) and len(event.value) > 4096:
                raise InputError("it holds a value longer than 4,096 characters")
        content = yaml.load(text, yaml.CBaseLoader if as_text else yaml.CSafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(" ".join(str(error).replace('in "<byte string>", ', "at ").split())) from None
    if content is None:
        return {}
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise InputError("expected lines of the form `name: value`")
    return content


def dump(content: Any) -> str:
    """On one line."""
    return yaml.dump(content, Dumper=yaml.CSafeDumper, default_flow_style=True, sort_keys=False, width=2**30).strip()

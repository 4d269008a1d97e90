"""Describe the settings to users, from what the methods' records declare."""

import textwrap
from collections import defaultdict
from typing import Any

from shmbridge.solvers.request.requests import all_settings
from shmbridge.solvers.request.table import METHODS

DOCSTRING_WIDTH = 96  # so that an indented line has at most 100 characters

MethodsByDefault = dict[Any, list[str]]  # for each default value of a setting, the names of the methods that have it


def help_for(name: str) -> str:
    """Return what the setting `name` means to each method that takes it, with its defaults."""
    by_meaning: dict[str, MethodsByDefault] = defaultdict(lambda: defaultdict(list))
    for method in METHODS.values():
        setting = method.settings.get(name)
        if setting:
            default = getattr(method.options, name)
            by_meaning[setting.help][default].append(method.name)
    if not by_meaning:  # No method declares the setting as its own.
        return all_settings()[name].help
    return " ".join(_meaning_in_words(meaning, defaults) for meaning, defaults in by_meaning.items())


def settings_in_words() -> str:
    """Return the help of every setting, laid out for the docstring of `decompose`."""
    entries = []
    for name, setting in all_settings().items():
        description = textwrap.fill(help_for(name), DOCSTRING_WIDTH)
        entries.append(f"{name}: {setting.metavar or 'bool'}\n{textwrap.indent(description, '    ')}")
    return "\n".join(entries)


def _meaning_in_words(meaning: str, defaults: MethodsByDefault) -> str:
    """Return one meaning of a setting, such as "als, gcp: Iterations, or epochs. Default: 10000 (als), 2000 (gcp)."."""
    methods = [name for names in defaults.values() for name in names]
    text = meaning
    if len(methods) < len(METHODS):
        text = f"{', '.join(methods)}: {text}"
    if all(value is None or value is False for value in defaults):
        return text
    if len(defaults) == 1:
        return f"{text} Default: {next(iter(defaults))}."
    shown = [f"{value} ({', '.join(names)})" for value, names in defaults.items()]
    return f"{text} Default: {', '.join(shown)}."

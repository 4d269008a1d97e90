"""Run the benchmark that the first argument names, or list them all."""

import ast
import runpy
import sys
from pathlib import Path

NAMES = (
    "fits",
    "ranks",
    "missing",
    "cores",
    "startup",
    "waits",
    "traffic",
    "prior",
    "intervals",
    "weights",
    "streams",
    "coupling",
    "handoff",
    "soak",
    "gpu",
    "techniques",
    "against",
)


def summary_of(name: str) -> str:
    """Return the first line of a benchmark's docstring, without importing the peers that it needs."""
    path = Path(__file__).with_name(name)
    source = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.get_docstring(ast.parse(source.read_text())).splitlines()[0]


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
        lines = [f"  {name:12}{summary_of(name)}" for name in NAMES]
        sys.exit("\n".join(["usage: python -m benchmarks NAME [--help]", *lines]))
    runpy.run_module(f"benchmarks.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)


main()

"""This module has the commands that look after this machine: `ls`, `clean` and `include-dir`."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from rich.filesize import decimal

from shmbridge.bridge.sweep import list_runs, sweep
from shmbridge.cli import options
from shmbridge.cli.display import say


def ls(as_json: options.Json = False) -> None:
    """List your runs on this node. Each has a size, an age and a state, and is alive or not."""
    runs = list_runs()
    if as_json:
        say(json.dumps({"runs": [asdict(run) for run in runs]}))
    elif not runs:
        say("no runs on this node")
    else:
        say(f"{'RUN':<32}  {'SIZE':>10}  {'AGE':>9}  {'STATE':<8} {'ROUND':>5}  ALIVE")
        for run in runs:
            age = str(timedelta(seconds=int(run.age_seconds)))
            if run.alive:
                alive = "yes"
            elif run.in_use:
                alive = "no, but a consumer holds it"
            else:
                alive = "no"
            say(f"{run.run}  {decimal(run.bytes):>10}  {age:>9}  {run.state:<8} {run.round:>5}  {alive}")


def clean(as_json: options.Json = False) -> None:
    """Remove what your dead runs left on this node. Whatever any process still holds stays."""
    bytes_by_run = sweep()
    size = sum(bytes_by_run.values())
    if as_json:
        say(json.dumps({"runs": list(bytes_by_run), "bytes": size}))
    else:
        say(f"removed {len(bytes_by_run)} run(s), {decimal(size)}")


def include_dir() -> None:
    """Print the folder that holds the C headers, the Fortran module, and the files for CMake and pkg-config."""
    say(str(Path(__file__).resolve().parents[1] / "include"))

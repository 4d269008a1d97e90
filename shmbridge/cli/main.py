"""The ``shmbridge`` command: its subcommands, and how errors become one line and an exit status."""

import importlib.metadata
import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from shmbridge.cli import files, fitting, housekeeping, producing, scoring
from shmbridge.cli.display import progress_display, say, with_options
from shmbridge.errors import InputError, LaunchError, ShmBridgeError, Terminated, describe
from shmbridge.jobs.processes.child import collect_seldom
from shmbridge.jobs.processes.signals import die_on_signals, raise_on_signals
from shmbridge.parallel.launchers import launch
from shmbridge.parallel.world import CONSUMERS, PUBLISHERS, launched_proc, world_comm

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    fitting.run,
    producing.publish,
    fitting.consume,
    producing.launch,
    files.info,
    files.convert,
    files.show,
    scoring.score,
    housekeeping.ls,
    housekeeping.clean,
    housekeeping.include_dir,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _top_level(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Hand a tensor to MPI procs through shared memory, decompose it, and get the model back."""
    if version:
        print(importlib.metadata.version("shmbridge"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(2)


def main() -> NoReturn:
    (die_on_signals if launch().may_have_peers else raise_on_signals)()
    collect_seldom()
    try:
        with progress_display():
            status = app(prog_name="shmbridge", standalone_mode=False)
            sys.stdout.flush()
        if status == 130:  # how typer passes on Ctrl-C
            _fail("interrupted", 1)
    except typer.TyperException as error:
        _fail(getattr(error, "format_message", error.__str__)(), 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        status = 1
    except LaunchError as error:
        _fail(str(error), 2, speaks=launch().procs is None)  # proc 0 may not know that there are others
    except (ShmBridgeError, Terminated, KeyboardInterrupt, MemoryError, OSError) as error:
        _fail(describe(error), 2 if isinstance(error, InputError) else 1)
    sys.exit(status or 0)


def _fail(message: str, status: int, speaks: bool = False) -> NoReturn:
    """Procs fail together, so one speaks for all. If that is not known yet, the other side of a launch waits for it."""
    if has_spoken := speaks or launched_proc() == 0:
        say(f"shmbridge: {with_options(message)}", error=True)
    if colour := {"consume": CONSUMERS, "publish": PUBLISHERS}.get("".join(sys.argv[1:2])):
        with suppress(ShmBridgeError):
            world_comm(colour)
    if launched_proc() == 0 and not has_spoken:
        say(f"shmbridge: {with_options(message)}", error=True)
    sys.exit(status)

"""Run the ``shmbridge`` command, and turn any error into one line and an exit status.

The docstring of each command's function is the text that ``--help`` prints.
"""

import importlib.metadata
import os
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from shmbridge.cli import converting, fitting, housekeeping, info, producing, scoring, showing
from shmbridge.cli.display import say, with_options
from shmbridge.cli.progress import progress_display
from shmbridge.errors import InputError, LaunchError, ShmBridgeError, Terminated, describe
from shmbridge.jobs.processes.own_programs import collect_seldom
from shmbridge.jobs.processes.signals import die_on_signals, raise_on_signals
from shmbridge.parallel.launchers import launch
from shmbridge.parallel.world import CONSUMERS, PUBLISHERS, launched_proc, world_comm

_FAILURE = 1  # The exit status for anything that went wrong but a user's mistake.
_USAGE_ERROR = 2  # The exit status for a mistake in the command, its input or its launch.
_TYPER_INTERRUPTED = 130  # What typer returns in place of raising KeyboardInterrupt.

# The side of a launch that a command is on, for those that can share one `mpiexec` with another program.
_SIDE_BY_COMMAND = {"consume": CONSUMERS, "publish": PUBLISHERS}

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
# The help lists the commands in this order.
for command in (
    fitting.run,
    producing.publish,
    fitting.consume,
    producing.launch,
    info.info,
    converting.convert,
    showing.show,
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
        raise typer.Exit(_USAGE_ERROR)


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and exit."""
    # No handler can run while MPI waits for the other procs to start, so until then a signal must kill this one.
    if launch().may_have_peers:
        die_on_signals()
    else:
        raise_on_signals()
    collect_seldom()
    try:
        with progress_display():
            status = app(prog_name="shmbridge", standalone_mode=False)
            sys.stdout.flush()
        if status == _TYPER_INTERRUPTED:
            _fail("interrupted", _FAILURE)
    except typer.TyperException as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        _fail(message, _USAGE_ERROR)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        status = _FAILURE
    except LaunchError as error:
        # If the launcher does not say how many procs there are, proc 0 may think itself alone and find no fault.
        _fail(str(error), _USAGE_ERROR, on_every_proc=launch().procs is None)
    except (ShmBridgeError, Terminated, KeyboardInterrupt, MemoryError, OSError) as error:
        _fail(describe(error), _USAGE_ERROR if isinstance(error, InputError) else _FAILURE)
    sys.exit(status or 0)


def _fail(message: str, status: int, on_every_proc: bool = False) -> NoReturn:
    """Print an error and exit with `status`. Procs fail together, so by default only the first one prints."""
    line = f"shmbridge: {with_options(message)}"
    prints_at_once = on_every_proc or launched_proc() == 0
    if prints_at_once:
        say(line, error=True)
    _split_launch()
    if not prints_at_once and launched_proc() == 0:  # this proc has turned out to be the first of its side
        say(line, error=True)
    sys.exit(status)


def _split_launch() -> None:
    """Take part in splitting the launch into producers and consumers, if the command failed before it did so.

    The split is collective, so the other side is waiting for it. It also numbers this side's procs from 0.
    """
    side = _SIDE_BY_COMMAND.get(sys.argv[1]) if len(sys.argv) > 1 else None
    if side is not None:
        with suppress(ShmBridgeError):
            world_comm(side)

"""This module defines the errors that are meant for the user. Each message names its cause in one line."""


class ShmBridgeError(Exception):
    """Every error that shmbridge raises on purpose is a ShmBridgeError."""

    proc: int | None = None  # the proc on which the error arose; set when procs pass it to each other


class InputError(ShmBridgeError, ValueError):
    """A file, tensor, setting or segment is not acceptable."""


class NoRoomError(InputError):
    """A fit needs more memory than there is."""


class LaunchError(InputError):
    """The procs were started in a way that cannot work."""


class PeerError(ShmBridgeError):
    """The other side of the hand-off failed, died or left."""


class WaitTimeoutError(ShmBridgeError, TimeoutError):
    """The other side of the hand-off did not appear in time."""


class Terminated(SystemExit):
    """SIGTERM or SIGHUP arrived. If nothing catches this, Python prints the message and exits with status 1."""


def describe(error: BaseException) -> str:
    """Return a line that reports `error` to a peer or a terminal. An error that is not ours shows its type too."""
    if isinstance(error, ShmBridgeError | Terminated):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def as_keyword(name: str, value: object = None) -> str:
    """Return a keyword argument, with its value if one is given, in the backticks that mark it in a message.

    The commands rewrite such text as an option, so that `missing='nan'` is shown as ``--missing nan``.
    """
    return f"`{name}`" if value is None else f"`{name}={value!r}`"

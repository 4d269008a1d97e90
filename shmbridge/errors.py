"""Errors that are meant for the user: each message names its cause in one line."""


class ShmBridgeError(Exception):
    """The base of every error that shmbridge raises on purpose."""

    proc: int | None = None  # the proc where it arose, once procs have shared it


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
    """SIGTERM or SIGHUP arrived. Uncaught, it prints its message and ends the program with status 1."""


def describe(error: BaseException) -> str:
    """One line for a peer or a terminal; foreign errors keep their type's name."""
    if isinstance(error, ShmBridgeError | Terminated):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def spelled(name: str, value: object = None) -> str:
    """A keyword in a message, which may also be written out. The command line shows it as its option."""
    return f"`{name}`" if value is None else f"`{name}={value!r}`"

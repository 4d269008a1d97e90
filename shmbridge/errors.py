"""Errors that are meant for the user: each message names its cause in one line."""


class ShmBridgeError(Exception):
    """The base of every error that shmbridge raises on purpose."""


class InputError(ShmBridgeError, ValueError):
    """A file, tensor, setting or segment is not acceptable."""


class PeerError(ShmBridgeError):
    """The other side of the hand-off failed, died or left."""


class WaitTimeoutError(ShmBridgeError, TimeoutError):
    """The other side of the hand-off did not appear in time."""


def describe(error: BaseException) -> str:
    """One line for a peer or a terminal; foreign errors keep their type's name."""
    if isinstance(error, ShmBridgeError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")

"""This module lets a team of consumer procs find a live producer, and claim one of its rounds.

The state of writer 0 decides for all writers. Every function here is collective.
"""

import logging
import os

from shmbridge.bridge.layout import State
from shmbridge.bridge.metadata import Metadata
from shmbridge.bridge.metafile import MetadataReader
from shmbridge.bridge.reader import Claim, Reader
from shmbridge.errors import InputError, PeerError, WaitTimeoutError
from shmbridge.parallel.team import Team
from shmbridge.polling import Poller

log = logging.getLogger(__name__)

# Why a round could not be claimed, by the state that was found. None means that the state could not be read.
_WHY_NOT_READY = {
    State.WRITING: "the producer is still writing",
    State.DONE: "the producer has its model, and has not asked for another",
    State.FAILED: "the last round failed, and the producer has not asked for another",
    None: "a stopped process holds the state's lock",
}


def find_producer(file: MetadataReader, team: Team, poller: Poller) -> tuple[Metadata, Reader]:
    """Wait until the metadata names a producer that is alive. Return the metadata, and a reader of its segments."""
    announced = False

    def look() -> object:
        """Return what this proc watches for a change. Only proc 0 reads the file and the clock."""
        return (file.read(), poller.timed_out) if team.proc == 0 else None

    while True:
        with team.together():
            seen = look()
        metadata = team.on_first(file.read)
        reader = _reader_if_alive(metadata, file, team) if metadata else None
        if metadata and reader:
            return metadata, reader
        why = "it was left by a run that has ended" if metadata else "it does not exist yet"
        if team.broadcast(poller.timed_out):
            raise WaitTimeoutError(f"no producer published {file.path} within {poller.seconds:g} s: {why}")
        if not announced:
            log.info("waiting for a producer to publish %s: %s", file.path, why, extra={"transient": True})
            announced = True
        team.await_change(look, seen)


def _reader_if_alive(metadata: Metadata, file: MetadataReader, team: Team) -> Reader | None:
    """Return a reader of the run that `metadata` describes, or None if that run has ended."""
    with team.together():
        reader = Reader(metadata.run)
    if any(team.gather_all(reader.sees_live_decider)):
        return reader
    is_out_of_sight = not any(team.gather_all(0 in reader.controls))
    reader.close()
    if is_out_of_sight and team.on_first(lambda: file.is_held_by(metadata.run)):
        raise unreachable(metadata.hosts[0], team)
    return None


def unreachable(host: str, team: Team) -> InputError:
    """Return the error for a live writer on `host` whose segments no proc can see."""
    here = sorted(set(team.gather_all(os.uname().nodename)))
    if host in here:
        return InputError(
            f"the producer on {host} is alive, but its segments are not in this /dev/shm: they were removed "
            "(systemd does so at logout), belong to another user, or are in another container"
        )
    return InputError(f"parts of the tensor are on {host}, where no consumer proc runs; the procs are on {here}")


def win_round(reader: Reader, team: Team, after_round: int, poller: Poller) -> Claim:
    """Wait for a round later than `after_round`, and claim it. Of several teams, one wins."""
    claimer = team.gather_all(0 in reader.controls).index(True)  # the first proc that can see writer 0
    why = "it had not raised READY"
    announced = after_round > 0  # A server waits between rounds without a word.

    def look() -> object:
        """Check that the producer lives, and return what this proc watches for a change."""
        reader.check_producer()
        offer = reader.offer() if team.proc == claimer else None
        is_out_of_time = team.proc == 0 and poller.timed_out
        return offer, is_out_of_time

    while True:
        try:
            with team.together():
                seen = look()
        except PeerError as error:
            raise type(error)(f"{error} while this consumer waited for READY: {why}") from None
        outcome = team.on_first(lambda: reader.try_claim(after_round), claimer)
        if isinstance(outcome, Claim):
            return outcome
        why = _WHY_NOT_READY.get(outcome, "another consumer has the round")
        if team.broadcast(poller.timed_out):
            raise WaitTimeoutError(f"READY was not raised within {poller.seconds:g} s: {why}")
        if not announced:
            log.info("waiting for READY: %s", why, extra={"transient": True})
            announced = True
        team.await_change(look, seen)

"""Bring a saved state up to the present version. docs/files.md lists the versions."""

from shmbridge.errors import InputError
from shmbridge.solvers.methods.stream.state.records import Record

VERSION = 2  # of the states that are saved now

_BINARY_LOSSES = "bernoulli-odds", "bernoulli-logit"  # as version 1 named them


def migrated(records: list[Record]) -> list[Record]:
    """Return saved `records` in the present version. The first record says which version they have."""
    version = records[0].get("version", 1) if records else VERSION
    if version > VERSION:
        raise InputError(f"the state of the stream has version {version}, and this shmbridge reads up to {VERSION}")
    if version == 1:
        is_binary = records[0]["settings"]["loss"] in _BINARY_LOSSES
        return [_from_version_1(record, is_binary) for record in records]
    return records


def _from_version_1(record: Record, is_binary: bool) -> Record:
    """Return a record of version 1 as one of version 2.

    Version 1 had no fingerprints, and its scores were shares of a deviance, which do not compare with today's.
    Its binary steps waited with a sample of their zeros, which are now drawn when the steps are fitted.
    """
    unknown = [None] * len(record.get("labels", ()))
    record = record | {"fingerprints": unknown, "are_single": unknown, "scores": unknown}
    if is_binary and "coords" in record:
        is_one = record["values"] != 0
        record |= {"coords": record["coords"][is_one], "values": record["values"][is_one]}
        del record["weights"]
    return record

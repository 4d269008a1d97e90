"""The versions of a stream's saved state, and the way from each to the next. docs/files.md lists them."""

from shmbridge.errors import InputError
from shmbridge.solvers.methods.stream.records import Record

VERSION = 2

_BINARY_LOSSES = "bernoulli-odds", "bernoulli-logit"


def migrated(records: list[Record]) -> list[Record]:
    """Return saved `records` in the present version. The first of them says which they have."""
    version = records[0].get("version", 1) if records else VERSION
    if version > VERSION:
        raise InputError(f"the state of the stream has version {version}, and this shmbridge reads up to {VERSION}")
    if version == 1:
        is_binary = records[0]["settings"]["loss"] in _BINARY_LOSSES
        return [_from_version_1(record, is_binary) for record in records]
    return records


def _from_version_1(record: Record, is_binary: bool) -> Record:
    """Version 1 had no fingerprints, and its scores were shares of a deviance, which do not compare with today's.

    Its binary steps waited with a sample of their zeros, which are now drawn when they are fitted.
    """
    unknown = [None] * len(record.get("labels", ()))
    record = record | {"fingerprints": unknown, "are_single": unknown, "scores": unknown}
    if is_binary and "coords" in record:
        is_one = record["values"] != 0
        record |= {"coords": record["coords"][is_one], "values": record["values"][is_one]}
        del record["weights"]
    return record

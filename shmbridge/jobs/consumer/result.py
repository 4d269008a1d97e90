"""Put a model into the shared memory of every node that has a writer, so that the whole producer can read it."""

from collections.abc import Callable

import numpy as np

from shmbridge.bridge import tables
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.reader import Claim, Reader
from shmbridge.jobs.consumer.holding import Node
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.tensor import Fitted


def write_result(model: Fitted, node: Node, reader: Reader, claim: Claim) -> None:
    """Write `model`, which is in stripes or else on proc 0, as the result of the claimed round. Collective."""
    if isinstance(model, Striped):
        model.report = node.team.broadcast(model.report)
        shapes = model.whole_shapes()
        _create_segment(node, reader, claim, lambda name: tables.begin_model(name, model, shapes))
        name = WriterId(reader.run, node.writers[0]).result(claim.ticket) if node.writers else None
        _fill_in_stripes(model, node, name)
    else:
        copy = node.for_leaders(model)
        _create_segment(node, reader, claim, lambda name: tables.write_model(name, copy))


def _create_segment(node: Node, reader: Reader, claim: Claim, write: Callable[[str], None]) -> None:
    """Let the leader of each node call `write` with the name of that node's result segment."""
    with node.team.together():
        if node.leads:
            with reader.making_result(claim, node.leads[0]) as name:
                write(name)


def _fill_in_stripes(model: Striped, node: Node, name: str | None) -> None:
    """Send each proc's stripes to one proc of every node that has a result segment, which receives them in place.

    `name` is that of this node's segment, or None if this node has no writer.
    """
    team = node.team
    with team.together():
        arrays = tables.writable_arrays(name, model) if name else None
    receiving_nodes = [procs for procs in team.gather_all(node.procs if node.leads else None) if procs]

    def receiver(procs: list[int], sender: int) -> int:
        """Return which of a node's `procs` receives from `sender`. Senders on other nodes are spread evenly."""
        return sender if sender in procs else procs[sender * len(procs) // team.size]

    senders = [sender for sender in range(team.size) if receiver(node.procs, sender) == team.proc]
    sent = []
    received = []
    for key, (length, stripe) in model.by_name().items():
        for procs in receiving_nodes:
            sent.append((receiver(procs, team.proc), np.ascontiguousarray(stripe)))
        if arrays is not None:
            for sender in senders:
                start, stop = stripe_of(length, team, sender)
                received.append((sender, arrays[key][start:stop]))
    team.trade(sent, received)
    team.barrier()

"""Putting a model into the shared memory of every node that has a writer."""

from collections.abc import Callable

import numpy as np

from shmbridge.bridge import tables
from shmbridge.bridge.names import Home
from shmbridge.bridge.reader import Claim, Reader
from shmbridge.jobs.consumer.holding import Node
from shmbridge.parallel.stripes import Striped, stripe_of
from shmbridge.tensor import Fitted


def write_result(model: Fitted, node: Node, reader: Reader, claim: Claim) -> None:
    """Collective. The model is in stripes, or else on proc 0."""
    if isinstance(model, Striped):
        model.report = node.team.broadcast(model.report)
        shapes = {key: (length, model.rank) for key, (length, _) in model.by_name().items()}
        _create(node, reader, claim, lambda name: tables.begin_model(name, model, shapes))
        _fill(model, node, [Home(reader.run, writer).result(claim.ticket) for writer in node.writers[:1]])
    else:
        copy = node.for_leaders(model)
        _create(node, reader, claim, lambda name: tables.write_model(name, copy))


def _create(node: Node, reader: Reader, claim: Claim, write: Callable[[str], None]) -> None:
    with node.team.together():
        if node.leads:
            with reader.making_result(claim, node.leads[0]) as name:
                write(name)


def _fill(model: Striped, node: Node, names: list[str]) -> None:
    """Each stripe goes to one proc of every such node, which receives it in place. `names` has this node's, if any."""
    team, sent, received = node.team, [], []
    with team.together():
        arrays = [tables.to_fill(name, model) for name in names]
    groups = list(filter(None, team.gather_all(node.procs if node.leads else None)))

    def receiver(procs: list[int], sender: int) -> int:
        return sender if sender in procs else procs[sender * len(procs) // team.size]

    for key, (length, stripe) in model.by_name().items():
        sent += [(receiver(procs, team.proc), np.ascontiguousarray(stripe)) for procs in groups]
        received += [
            (sender, each[key][slice(*stripe_of(length, team, sender))])
            for each in arrays
            for sender in range(team.size)
            if receiver(node.procs, sender) == team.proc
        ]
    team.trade(sent, received)
    team.barrier()

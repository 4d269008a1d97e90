"""Use the model's rank as one more axis of the grid of procs (Choi, Liu, Smith and Simon 2017).

Neighbouring nodes copy each other's nonzeros, and each multiplies all of them by its own run of the factors' columns.
A node then reaches more rows, but trades only a piece of each.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, RankGroups, Share
from shmbridge.parallel.team import Team
from shmbridge.tensor.part import read_only


def in_rank_groups(tensor: DistributedTensor, count: int) -> DistributedTensor:
    """Return the tensor with its nodes in `count` rank groups, and with the copies of nonzeros that those need.

    Node n is in group n mod `count`, and each run of `count` nodes holds the same nonzeros. This is collective.
    """
    if count == 1:
        return tensor
    if tensor.is_dense or tensor.is_uneven:
        raise InputError("`rank_groups` needs a sparse tensor without missing cells or weights")
    team = tensor.team
    node_of_proc = _node_numbers(team)
    nodes = [np.flatnonzero(node_of_proc == node).tolist() for node in np.unique(node_of_proc)]  # the procs of each
    node_sizes = sorted(set(map(len, nodes)))
    if len(nodes) % count or len(node_sizes) > 1:
        raise InputError(
            f"`rank_groups` {count} needs a multiple of {count} nodes with equally many procs, "
            f"found {len(nodes)} with {' or '.join(map(str, node_sizes))}"
        )

    # A proc's partners are the procs that have its own place on the other nodes of its run.
    first_node = node_of_proc[team.proc] // count * count
    partners = [procs[team.node.proc] for procs in nodes[first_node : first_node + count] if team.proc not in procs]
    sizes = team.gather_all(sum(share.nbytes for share in tensor.shares))
    require_memory(team, sizes[team.proc] + sum(sizes[proc] for proc in partners), "the rank groups' nonzeros")
    own_shares = [_packed(share) for share in tensor.shares if share.nnz]
    received = team.swap(dict.fromkeys(partners, own_shares))
    copies = [_packed(share) for shares in received.values() for share in shares]
    groups = RankGroups(count, (node_of_proc % count).tolist())
    return replace(tensor, groups=groups, copies=copies)


def _node_numbers(team: Team) -> NDArray[np.intp]:
    """Return the number of each proc's node. The nodes are numbered in the order of their first procs."""
    first_procs = team.gather_all(team.node.broadcast(team.proc))
    _, numbers = np.unique(first_procs, return_inverse=True)
    return numbers


def _packed(share: Share) -> Share:
    """Return the share with a part that holds just its own entries, in contiguous and read-only arrays."""
    part = share.part.entries(*share.entries)
    coords = read_only(np.ascontiguousarray(part.coords))
    values = read_only(np.ascontiguousarray(part.values))
    return Share(replace(part, coords=coords, values=values), (0, part.nnz), share.cells)

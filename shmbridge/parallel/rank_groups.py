"""The model's rank as one more axis of the grid of procs (Choi, Liu, Smith and Simon 2017).

Neighbouring nodes copy each other's nonzeros, and each multiplies all of them by its own run of the factors' columns.
A node then reaches more rows, but trades only a piece of each.
"""

from dataclasses import replace

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor, RankGroups, Share
from shmbridge.tensor.part import read_only


def in_rank_groups(tensor: DistributedTensor, count: int) -> DistributedTensor:
    """Collective."""
    if count == 1:
        return tensor
    if tensor.is_dense or tensor.mask:
        raise InputError("`rank_groups` needs a sparse tensor without missing cells")
    team = tensor.team
    firsts = np.array(team.gather_all(team.node.broadcast(team.proc)))
    nodes = [np.flatnonzero(firsts == first).tolist() for first in np.unique(firsts)]
    if len(nodes) % count or len(set(map(len, nodes))) > 1:
        raise InputError(
            f"`rank_groups` {count} needs a multiple of {count} nodes with equally many procs, "
            f"found {len(nodes)} with {' or '.join(map(str, sorted(set(map(len, nodes)))))}"
        )
    places = np.unique(firsts, return_inverse=True)[1]
    first = places[team.proc] // count * count
    partners = [node[team.node.proc] for node in nodes[first : first + count] if team.proc not in node]
    sizes = team.gather_all(sum(share.nbytes for share in tensor.shares))
    require_memory(team, sizes[team.proc] + sum(sizes[proc] for proc in partners), "the rank groups' nonzeros")
    own = [_packed(share) for share in tensor.shares if share.nnz]
    received = team.swap(dict.fromkeys(partners, own))
    copies = [_packed(share) for some in received.values() for share in some]
    return replace(tensor, groups=RankGroups(count, (places % count).tolist()), copies=copies)


def _packed(share: Share) -> Share:
    part = share.part.entries(*share.entries)
    coords, values = (read_only(np.ascontiguousarray(array)) for array in (part.coords, part.values))
    return Share(replace(part, coords=coords, values=values), (0, part.nnz), share.cells)

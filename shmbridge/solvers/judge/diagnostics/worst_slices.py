"""The slices of a dense tensor that a model has the largest relative error in."""

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.survey import scale_for
from shmbridge.solvers.core.task.method import Figures
from shmbridge.tensor import DensePart, Fitted, Matrix
from shmbridge.tensor.dense import in_pieces

FAR = 5  # times the tolerance


def worst_slices(tensor: DistributedTensor, model: Fitted, tol: float, threads: Threads) -> Figures:
    """For each mode, and the shortest mode where that is far above `tol`. Collective, with the `model` on proc 0."""
    team = tensor.team
    size = team.on_first(lambda: sum(array.nbytes for array in model.arrays().values()))
    require_memory(team, size * (team.proc > 0), "a copy of the model")
    model, ends = team.broadcast(model), np.cumsum(tensor.shape)
    peaks = (max(block.values.max(), -block.values.min()) for block in tensor.blocks)
    unit = scale_for(max(team.gather_all(float(max(peaks, default=0)))))

    def sums(piece: DensePart) -> Matrix:
        values, result = np.multiply(piece.values, unit, dtype=float, order="C"), np.zeros((2, ends[-1]))
        residuals = model[piece.box.slices()] * unit
        residuals -= values
        for row, squares in zip(result, (residuals, values), strict=True):
            squares *= squares
            for mode, (start, stop) in enumerate(piece.box):  # each sum over the first axis leaves the later ones
                row[ends[mode] - tensor.shape[mode] :][start:stop] = squares.reshape(stop - start, -1).sum(axis=1)
                squares = squares.sum(axis=0)
        return result

    def over(pieces: list[DensePart]) -> Matrix:
        return np.asarray(sum(map(sums, pieces), np.zeros((2, ends[-1]))))

    pieces = list(in_pieces(tensor.blocks))
    own = threads.map(over, [pieces[slice(*span)] for span in threads.spans(0, len(pieces), 2**22)])
    lost, held = team.broadcast(team.sum(np.sum(own, axis=0)))
    errors = np.split(np.sqrt(np.divide(lost, held, out=np.zeros_like(lost), where=held > 0)), ends[:-1])
    far = [mode for mode, some in enumerate(errors) if some.max() > FAR * tol]
    return {
        "worst_slices": [{"index": int(some.argmax()), "error": float(some.max())} for some in errors],
        "far_off_mode": min(far, key=tensor.shape.__getitem__, default=None),
    }

"""Find the slices of a dense tensor in which a model has the largest relative error."""

from functools import partial

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import on_every_proc
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import hidden_in
from shmbridge.solvers.core.survey import scale_for
from shmbridge.solvers.core.task.solver import Figures
from shmbridge.tensor import DensePart, Fitted, Mask, Matrix
from shmbridge.tensor.dense import WORK_PER_PIECE, in_pieces

FAR = 5  # A slice is far off if its error is so many times the tolerance.


def worst_slices(tensor: DistributedTensor, model: Fitted, tol: float, threads: Threads) -> Figures:
    """Return each mode's worst slice, and the shortest mode in which that is far above `tol`.

    Collective, with the `model` on proc 0.
    """
    team = tensor.team
    model = on_every_proc(model, team)
    own_largest = max((max(block.values.max(), -block.values.min()) for block in tensor.blocks), default=0)
    scale = scale_for(max(team.gather_all(float(own_largest))))

    pieces = list(in_pieces(tensor.blocks))
    shares = [pieces[start:stop] for start, stop in threads.spans(0, len(pieces), WORK_PER_PIECE)]
    by_thread = threads.map(partial(_squares_by_slice, model, scale, tensor.mask), shares)
    of_residual, of_data = team.broadcast(team.sum(np.sum(by_thread, axis=0)))
    errors = np.sqrt(np.divide(of_residual, of_data, out=np.zeros_like(of_data), where=of_data > 0))
    by_mode = np.split(errors, np.cumsum(tensor.shape[:-1]))
    far_modes = [mode for mode, some in enumerate(by_mode) if some.max() > FAR * tol]
    return {
        "worst_slices": [{"index": int(some.argmax()), "error": float(some.max())} for some in by_mode],
        "far_off_mode": min(far_modes, key=lambda mode: tensor.shape[mode], default=None),
    }


def _squares_by_slice(model: Fitted, scale: float, mask: Mask | None, pieces: list[DensePart]) -> Matrix:
    """Return two rows: each slice's sum of squares of the residual, and of the data. The modes stand end to end."""
    sums = np.zeros((2, sum(model.shape)))
    for piece in pieces:
        _add_squares(sums, model, scale, mask, piece)
    return sums


def _add_squares(sums: Matrix, model: Fitted, scale: float, mask: Mask | None, piece: DensePart) -> None:
    """Add one piece's squares. Its temporaries are freed on return, so the next piece gets the same warm memory."""
    firsts = np.cumsum([0, *model.shape])
    values = np.multiply(piece.values, scale, dtype=float, order="C")
    residuals = model[piece.box.slices()] * scale
    residuals -= values
    if mask:  # whose cells hold zeros
        residuals[hidden_in(piece.packed(), mask)] = 0
    for row, squares in zip(sums, (residuals, values), strict=True):
        squares *= squares
        for first, (start, stop) in zip(firsts, piece.box, strict=False):
            row[first + start : first + stop] += squares.reshape(stop - start, -1).sum(axis=1)
            squares = squares.sum(axis=0)  # which leaves the later modes

"""Each way of accounting for the zeros, against sums over whole arrays."""

import numpy as np
import pytest

import shmbridge as sb
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.all_cells import Polynomial
from shmbridge.solvers.core.cells.cells import Cells, Quantity, Zeros
from shmbridge.solvers.core.cells.slices import Slices
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.regions import regions_of
from shmbridge.tensor import Missing
from shmbridge.tensor.losses import loss_named

SHAPE = 6, 7, 8
RANK = 3
MODE = 1
EMPTY_SLICE = 2  # of MODE, which the box hides wholly
COUNTS = np.random.default_rng(0).poisson(0.5, SHAPE).astype(float)
SINGLE_CELLS = np.random.default_rng(1).random(SHAPE) < 0.2
BOXES = [[(0, 6), (EMPTY_SLICE, EMPTY_SLICE + 1), (0, 8)], [(1, 3), (4, 7), (2, 5)]]

MASKS = ["none", "cells", "boxes", "only listed"]
LOSSES = ["gaussian", "poisson", "negative-binomial:2"]


@pytest.fixture(autouse=True)
def many_batches(monkeypatch):
    monkeypatch.setattr("shmbridge.solvers.core.cells.batching.TILE_CELLS", 50)


def masked(array, mask):
    """Return the setting `missing`, and the cells that it leaves."""
    seen = np.ones(SHAPE, bool)
    if mask == "cells":
        return Missing(cells=np.argwhere(SINGLE_CELLS).T), ~SINGLE_CELLS
    if mask == "boxes":
        for box in BOXES:
            seen[tuple(slice(*span) for span in box)] = False
        return Missing(boxes=BOXES), seen
    return (Missing(unlisted=True), array != 0) if mask == "only listed" else (None, seen)


class Problem:
    """A tensor and a model, both as `Cells` and as whole arrays."""

    def __init__(self, array, storage, mask, loss, scale=1.0, **settings):
        missing, self.seen = masked(array, mask)
        x = sb.as_tensor(array) if storage == "dense" else sb.as_tensor(array).to_sparse()
        tensor, _ = as_observed(DistributedTensor.alone(x), missing, loss_named(loss))
        self.factors = Factors(tensor, regions_of(tensor)[1], RANK)
        for mode in range(len(SHAPE)):
            self.redraw(mode, seed=mode)
        self.array = array * scale
        self.loss = ArrayLoss(loss_named(loss), scale=scale)
        self.cells = Cells(tensor, self.factors, self.loss, Threads(1), **settings)

    def redraw(self, mode, seed):
        self.factors.of(mode)[:, :RANK] = 0.2 + np.random.default_rng(seed).random((SHAPE[mode], RANK))

    def matrices(self):
        return [self.factors.of(mode)[:, :RANK] for mode in range(len(SHAPE))]

    def model(self):
        return np.einsum("ir,jr,kr->ijk", *self.matrices())

    def check(self, slices, tolerance=1e-9):
        first, _, last = self.matrices()
        products = np.einsum("ir,kr->ikr", first, last)
        slopes, curvatures = self.loss.slope_and_curvature(self.array, self.model())
        gradients, hessians = slices.derivatives()
        hessians = np.broadcast_to(hessians, (SHAPE[MODE], RANK, RANK))
        for found, expected in [
            (slices.losses(), np.einsum("ijk,ijk->j", self.seen, self.loss.value(self.array, self.model()))),
            (slices.least_losses, np.einsum("ijk,ijk->j", self.seen, self.loss.least(self.array))),
            (gradients, np.einsum("ijk,ikr->jr", self.seen * slopes, products)),
            (hessians, np.einsum("ijk,ikr,iks->jrs", self.seen * curvatures, products, products)),
        ]:
            assert found == pytest.approx(expected, abs=tolerance * np.abs(expected).max() + 1e-12)
        assert np.array_equal(slices.counts, self.seen.sum(axis=(0, 2)))


def way_for(storage, mask, loss, most_listed):
    if storage == "dense" or mask == "only listed":
        return Zeros.NONE
    if loss in ("gaussian", "poisson") and not (most_listed and mask != "none"):
        return Zeros.CLOSED_FORM
    return Zeros.LISTED if most_listed else Zeros.SAMPLED


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("storage", "mask", "most_listed"),
    [
        *(("dense", mask, 0) for mask in MASKS[:-1]),
        *(("sparse", mask, most_listed) for mask in MASKS for most_listed in (0, 1000)),
    ],
)
def test_the_sums_of_each_slice_follow_its_row(storage, mask, loss, most_listed):
    problem = Problem(COUNTS, storage, mask, loss, most_listed=most_listed, samples=100_000)
    way = way_for(storage, mask, loss, most_listed)
    assert problem.cells.zeros is way
    assert problem.cells.is_exact == (way is not Zeros.SAMPLED)
    tolerance = 1e-9 if problem.cells.is_exact else 0.05
    if not problem.loss.degree:
        tolerance = max(tolerance, 1e-7)  # the curvature is a difference quotient
    slices = Slices(problem.cells, MODE)
    problem.check(slices, tolerance)
    problem.redraw(MODE, seed=9)
    problem.check(slices, tolerance)
    total = (problem.seen * problem.loss.value(problem.array, problem.model())).sum()
    assert problem.cells.total_loss() == pytest.approx(total, rel=tolerance)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("loss", LOSSES[:2])
def test_the_values_are_scaled(storage, loss):
    problem = Problem(COUNTS, storage, "cells", loss, scale=0.25)
    problem.check(Slices(problem.cells, MODE))


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("most_listed", [0, 1000])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_data_may_be_all_zeros(storage, most_listed, loss):
    problem = Problem(np.zeros(SHAPE), storage, "none", loss, most_listed=most_listed, samples=100_000)
    problem.check(Slices(problem.cells, MODE), 1e-7 if problem.cells.is_exact else 0.05)


def test_a_sample_stays_fixed_while_the_rows_change():
    problem = Problem(COUNTS, "sparse", "none", "negative-binomial:2", samples=500)
    slices = Slices(problem.cells, MODE)
    before = slices.losses()
    problem.factors.of(MODE)[0] *= 100  # which would draw most samples to that slice
    problem.cells.total_loss()  # which draws a sample of its own
    assert np.array_equal(slices.losses()[1:], before[1:])


def test_a_sample_for_a_model_of_zeros_has_only_cells_of_the_tensor():
    problem = Problem(COUNTS, "sparse", "none", "negative-binomial:2", samples=500)
    problem.factors.of(MODE)[:] = 0
    for _ in range(2):
        (sample,) = problem.cells.sampled_lists()
        assert ((sample.coords >= 0) & (sample.coords < SHAPE)).all()


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_without_a_mask_least_squares_has_one_hessian(storage):
    slices = Slices(Problem(COUNTS, storage, "none", "gaussian").cells, MODE)
    assert slices.derivatives()[1].shape == (1, RANK, RANK)
    assert slices.derivatives()[1] is slices.derivatives()[1]


@pytest.mark.parametrize("loss", LOSSES[:2])
def test_a_slice_that_is_wholly_missing_has_no_derivatives_at_all(loss):
    gradients, hessians = Slices(Problem(COUNTS, "sparse", "boxes", loss).cells, MODE).derivatives()
    assert not gradients[EMPTY_SLICE].any()
    assert not hessians[EMPTY_SLICE].any()


@pytest.mark.parametrize(("storage", "most_listed"), [("dense", 0), ("sparse", 0), ("sparse", 1000)])
@pytest.mark.parametrize("mask", MASKS[:-1])
def test_any_quantity_is_summed_by_slice_and_by_component(storage, most_listed, mask):
    problem = Problem(COUNTS, storage, mask, "gaussian", most_listed=most_listed)
    quantities = {"t": Quantity(Polynomial(2, -3), by_slice=True, by_component=True)}
    found = problem.cells.sums(quantities, lambda x, m: {"t": (x + 1) * (2 - 3 * m)})["t"]
    terms = problem.seen * (COUNTS + 1) * (2 - 3 * problem.model())
    assert found.total == pytest.approx(terms.sum())
    assert found.by_row[problem.factors.span(MODE)] == pytest.approx(terms.sum(axis=(0, 2)), abs=1e-9)
    assert found.by_component == pytest.approx(np.einsum("ijk,ir,jr,kr->r", terms, *problem.matrices()))

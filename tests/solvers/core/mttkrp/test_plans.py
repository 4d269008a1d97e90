"""Small tensors under lowered thresholds, so that the planner picks each kernel, checked against the naive solvers."""

from itertools import islice

import naive
import numpy as np
import pytest
from helpers import options_of, random_model, random_tensor, solver_of

import shmbridge as sb
from shmbridge.jobs.producer.publish import load_for_own_consumers
from shmbridge.kernels.runtime import threads
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.core.mttkrp import plan, sparse, walks
from shmbridge.solvers.core.mttkrp.plan import Walk
from shmbridge.solvers.core.mttkrp.profile import Profile
from shmbridge.tensor.boxes.box import Box
from shmbridge.tensor.part import Part, read_only


@pytest.fixture
def low_thresholds(monkeypatch):
    monkeypatch.setattr(threads, "MIN_TASK_WORK", 100)
    monkeypatch.setattr(plan, "FEW_NONZEROS", 0)
    monkeypatch.setattr(plan, "CACHED_BYTES", 10_000)


@pytest.fixture
def cheap_numbers(low_thresholds, monkeypatch):
    monkeypatch.setattr(plan, "NUMPY_OVERHEAD", 0)


def long_fibers():
    return random_tensor((5, 4, 150), 4000)


def hub_in_the_first_mode():
    x = random_tensor((1500, 800, 900), 2000)
    return sb.SparseTensor(x.coords * [np.arange(x.nnz) % 3 == 0, *[np.ones(x.nnz)] * 2], x.values, x.shape)


def in_two_parts(x, keys):
    """Cut in mode 1, counted from 1, and sorted by `np.lexsort` of the modes `keys` without saying so."""
    boxes, shares = [Box.whole(x.shape).with_range(1, *rows) for rows in [(0, 70), (70, x.shape[1])]], []
    for box in boxes:
        inside = np.flatnonzero((box[1][0] <= x.coords[1]) & (x.coords[1] < box[1][1]))
        inside = inside[np.lexsort(x.coords[keys][:, inside])]
        part = Part(read_only(x.coords.take(inside, axis=1) + 1), read_only(x.values[inside]), box.shifted(1), 1)
        shares.append(Share(part, (0, part.nnz), box))
    return DistributedTensor(DistributedTensor.alone(x).team, x.shape, x.nnz, boxes, shares)


def assert_like_the_naive_solver(x, method, tensor=None, **settings):
    """Returns the plan."""
    guess, iterations = random_model(x.shape, 3), 1 if method == "apr" else 2  # APR's first has no momentum
    with solver_of(tensor or x, guess, method=method, tol=0, threads=3, **settings) as solver:
        *_, figures = islice(solver.iterations(), iterations)
        model = solver.model().gathered()
    if method == "als":
        expected = sb.Model(np.ones(3), naive.als(x, guess.factors, iterations))
    else:
        used = (np.isin(np.arange(length), indices)[:, None] for length, indices in zip(x.shape, x.coords, strict=True))
        expected = sb.Model(guess.weights, map(np.multiply, guess.factors, used))
        for mode in range(len(x.shape)):
            expected, _ = naive.multiplicative_update(x, expected, mode)
    found, wanted = (naive.predict([m.factors[0] * m.weights, *m.factors[1:]], x.coords) for m in (model, expected))
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-9 * wanted.max())
    if method == "apr":
        assert figures["loss"] == pytest.approx(x.values.sum() - x.values @ np.log(found + 1e-10), rel=1e-8)
    return solver.work.mttkrp.plan


@pytest.mark.usefixtures("low_thresholds")
@pytest.mark.parametrize("method", ["als", "apr"])
@pytest.mark.parametrize(
    ("make", "memory", "heads", "passes"),
    [  # for some modes: the walk, the private outputs, the ranges, and whether they are stretches
        (long_fibers, None, (0, 1), {0: (Walk.SUMS, 1, 3, True), 2: (Walk.FIBERS, 3, 1, False)}),
        (hub_in_the_first_mode, 0, (), {0: (Walk.NONZEROS, 1, 3, True), 2: (Walk.NONZEROS, 1, 3, False)}),
    ],
)
def test_each_choice_gives_the_naive_result(method, make, memory, heads, passes):
    chosen = assert_like_the_naive_solver(make(), method, memory=memory)
    assert chosen.head_modes == heads
    assert {mode: chosen.passes[mode][:4] for mode in passes} == passes


@pytest.mark.usefixtures("low_thresholds")
def test_the_tensor_is_copied_only_within_a_budget_that_was_set():
    x = hub_in_the_first_mode()
    budgets = None, x.nnz * 20 - 1, x.nnz * 30, "1G"
    plans = (assert_like_the_naive_solver(x, "als", memory=size) for size in budgets)
    assert [sum(each.walk == Walk.COPY for each in chosen.passes) for chosen in plans] == [0, 0, 1, 2]


@pytest.mark.usefixtures("low_thresholds")
def test_fibers_are_found_in_parts_of_another_base_and_order_that_do_not_say_so():
    x = long_fibers()
    x = sb.SparseTensor(x.coords[[1, 2, 0]], x.values)
    assert assert_like_the_naive_solver(x, "als", in_two_parts(x, [1, 0, 2])).head_modes == (0, 2)


@pytest.mark.usefixtures("cheap_numbers")
@pytest.mark.parametrize("method", ["als", "apr"])
@pytest.mark.parametrize(
    ("shape", "heads", "memory", "passes"),
    [
        ((900, 6, 5), (1, 2), None, {0: (Walk.NUMBERED, 1, 3, True), 1: (Walk.NUMBERED_SUMS, 3, 1, False)}),
        ((900, 3, 800, 4), (1, 3), None, {2: (Walk.NUMBERED, 3, 1, False)}),
        ((3000, 3, 2800, 4), (1, 3), 70_000, {2: (Walk.NUMBERED, 1, 3, False)}),
    ],
)
def test_numbered_fibers_give_the_naive_result(method, shape, heads, memory, passes, monkeypatch):
    monkeypatch.setattr(sparse, "CACHED_BYTES", 500)  # so that the larger products are prefetched
    chosen = assert_like_the_naive_solver(random_tensor(shape, 24_000), method, memory=memory)
    assert chosen.is_numbered
    assert chosen.head_modes == heads
    assert {mode: chosen.passes[mode][:4] for mode in passes} == passes


@pytest.mark.usefixtures("cheap_numbers")
@pytest.mark.parametrize("method", ["als", "apr"])
def test_numbered_fibers_span_parts_and_may_have_the_first_mode(method):
    x = random_tensor((5, 300, 4), 6000)
    chosen = assert_like_the_naive_solver(x, method, in_two_parts(x, [0, 2, 1]))
    assert chosen.is_numbered
    assert chosen.head_modes == (0, 2)


@pytest.mark.usefixtures("cheap_numbers")
def test_with_room_for_a_copy_the_longest_mode_may_lead_numbered_fibers():
    chosen = assert_like_the_naive_solver(random_tensor((6, 5, 900), 24_000), "als", memory="1G")
    assert chosen.is_numbered
    assert chosen.profile.copy_order == (2,)


@pytest.mark.usefixtures("cheap_numbers")
@pytest.mark.parametrize("method", ["als", "apr"])
def test_numbered_fibers_in_float32(method):
    x = random_tensor((900, 6, 5), 24_000)
    single, double = (sb.decompose(x, 3, max_iters=3, dtype=each, method=method) for each in ("float32", "float64"))
    assert "numbers" in str(single.report["plan"])
    assert naive.match_score(single, double) > 0.999


@pytest.mark.parametrize("index_type", [np.int32, np.uint64])
@pytest.mark.parametrize("lengths", [(256, 256), (1, 65_536)])
def test_a_number_leads_back_to_its_head(index_type, lengths):
    window = Box([(70_000, 70_000 + lengths[0]), (0, 9), (2**30, 2**30 + lengths[1])])
    coords = np.array([np.random.default_rng(0).integers(*rows, 500) for rows in window])
    source = walks.EntryList((coords + 1).astype(index_type), np.ones(500), 1, (3, 498), coords)
    numbers = walks.numbered(source, (0, 2), window).numbers[3:498]
    heads = walks.numbered_sums((0, 2), window, np.zeros((1, 4))).coords
    assert np.array_equal(heads[::2, numbers], coords[::2, 3:498])


@pytest.mark.usefixtures("low_thresholds")
def test_with_room_for_a_copy_a_long_first_mode_does_not_hide_the_fibers():
    x = random_tensor((300, 4, 3), 2000)
    in_place, regrouped = (assert_like_the_naive_solver(x, "als", memory=size) for size in (None, "1G"))
    assert not in_place.head_modes
    assert regrouped.profile.copy_order == (2, 1)
    assert regrouped.head_modes == (1, 2)


def plan_for(x, count, memory=1 << 27):
    tensor, used = DistributedTensor.alone(x), [np.unique(indices).size for indices in x.coords]
    return plan.Planner(
        Profile.of(tensor.shares, tensor.occupied, used), 128, Threads(count), memory, count % 2, True
    ).best()


def test_plans_keep_to_their_threads_and_budget():
    random = np.random.default_rng(0)
    for seed in range(30):
        x = random_tensor(tuple(np.ceil(10 ** random.uniform(0, 5, random.integers(1, 6))).astype(int)), 50_000, seed)
        count, memory = int(random.integers(1, 65)), int(10 ** random.uniform(3, 9))
        chosen = plan_for(x, count, memory)
        assert chosen.nbytes <= memory
        assert all(1 <= p.copies * p.ranges <= count for p in chosen.passes)


def test_a_hub_is_cut_by_private_outputs():
    x = random_tensor((50_000,) * 3, 100_000)
    hubbed = sb.SparseTensor(x.coords * [np.ones(x.nnz), np.arange(x.nnz) % 2, np.ones(x.nnz)], x.values, x.shape)
    assert plan_for(hubbed, 12).passes[1].copies > plan_for(x, 12).passes[1].copies


@pytest.mark.parametrize("method", [{"method": "als"}, {"method": "apr"}, {"loss": "poisson", "epoch_iters": 20}])
def test_float32_is_close_to_float64(method):
    x = random_tensor((300, 20, 30), 5000)
    single, double = (sb.decompose(x, 3, max_iters=5, dtype=dtype, **method) for dtype in ("float32", "float64"))
    assert 0 < abs((single.fit or single.loss) / (double.fit or double.loss) - 1) < 1e-4
    assert single.factors[0].dtype == np.float64
    assert naive.match_score(single, double) > 0.999


def test_float32_is_refused_where_the_model_would_underflow():
    with pytest.raises(sb.InputError, match="use float64"):
        sb.decompose(random_tensor((10_000,) * 7, 5), 1, dtype="float32")


def test_our_own_producer_sorts_so_that_the_fibers_are_long():
    x = random_tensor((30_000, 4, 3), 30_000)
    with sb.Publication() as shared:
        load_for_own_consumers(shared, x, 1, "balanced", options_of(rank=3))
        assert shared.parts[0].sorted_by == (2, 1, 0)
    alone, bridged = (sb.decompose(x, 3, procs=procs, max_iters=2) for procs in (None, 1))
    assert bridged.report["plan"] != alone.report["plan"]
    assert bridged.fit == pytest.approx(alone.fit, abs=1e-12)


@pytest.mark.parametrize("base", [0, 1])
def test_threads_sort_a_copy_as_one_stable_sort_does(base):
    x = hub_in_the_first_mode()
    coords = read_only(x.coords + base)
    source = walks.EntryList(coords, read_only(x.values), base, (7, x.nnz - 5), heads=coords)
    with threads.Threads(3) as pool:
        copy = walks.sorted_copy(source, 1, [(0, 0), (0, 300), (300, 301), (301, 800)], pool)
    order = 7 + np.argsort(coords[1, 7:-5], kind="stable")
    np.testing.assert_array_equal(copy.coords, coords[:, order])
    np.testing.assert_array_equal(copy.values, x.values[order])


def test_many_threads_copy_long_modes_and_give_the_same_model(low_thresholds):
    x = random_tensor((3000, 2500, 2000), 6000)
    few, many = (sb.decompose(x, 3, method="als", tol=0, max_iters=3, threads=count) for count in (2, 16))
    assert not any("copy" in line for line in few.report["plan"])
    assert any("copy" in line for line in many.report["plan"])
    np.testing.assert_allclose(many.weights, few.weights, rtol=1e-9)

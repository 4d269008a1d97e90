import naive
import numpy as np
import pytest
from helpers import from_dense, listed, relative_error, served, shared_file
from hypothesis import given
from hypothesis import strategies as st

import shmbridge as sb
from shmbridge.kernels.cpu.updates.unimodal import one_peak

RANDOM = np.random.default_rng(0)
PEAKS = np.exp(-(((np.arange(40)[:, None] - [10, 18, 28]) / 5) ** 2))
TRUTH = sb.Model(
    np.ones(3), [RANDOM.normal(size=(12, 3)), PEAKS, RANDOM.random((9, 3)) * (RANDOM.random((9, 3)) < 0.6)]
)
CLEAN = TRUTH[...]
NOISY = CLEAN + RANDOM.normal(size=CLEAN.shape) / 10
SEEN = RANDOM.random(CLEAN.shape) < 0.7
NAMES = {"sample": None, "time": None, "dye": None}
FORMS = pytest.mark.parametrize(
    ("x", "fit"),
    [
        (NOISY, {}),
        (np.where(SEEN, NOISY, np.nan), {"missing": "nan"}),
        (listed(NOISY, SEEN), {"missing": "unlisted", "prior": "none"}),
    ],
    ids=["whole", "nan", "listed"],
)


def has_one_peak(column):
    steps, top = np.diff(column), column.argmax()
    return column.min() >= 0 and (steps[:top] >= -1e-12).all() and (steps[top:] <= 1e-12).all()


@given(st.lists(st.tuples(st.integers(-5, 9), st.sampled_from([1e-3, 1, 2, 50])), min_size=1, max_size=9))
def test_the_unimodal_kernel_finds_the_best_peak(pairs):
    target, weights = np.array(pairs, float).T.copy()
    one_peak(out := np.empty(target.size), target, weights)
    best = weights @ (naive.one_peak(target, weights) - target) ** 2
    assert has_one_peak(out) and weights @ (out - target) ** 2 == pytest.approx(best, abs=1e-9)


@FORMS
def test_each_mode_meets_its_constraints_and_the_truth_is_found(x, fit):
    model = sb.decompose(x, 3, constraints={1: "unimodal", 2: "nonneg"}, **fit)
    assert all(map(has_one_peak, model.factors[1].T)) and model.factors[2].min() == 0 > model.factors[0].min()
    assert sb.match_score(model, TRUTH) > 0.95 and model.stop_reason == "converged"
    seen = SEEN if fit else np.ones_like(SEEN)
    assert model.fit == pytest.approx(1 - relative_error(NOISY[seen], model[...][seen]), abs=1e-7)


@FORMS
def test_smooth_removes_noise_and_l1_finds_the_zeros(x, fit):
    plain, smooth, sparse = (sb.decompose(x, 3, constraints=each, **fit) for each in (None, "1=smooth", "2=l1"))
    assert relative_error(CLEAN, smooth[...]) < relative_error(CLEAN, plain[...])
    assert np.count_nonzero(sparse.factors[2] == 0) >= 0.8 * np.count_nonzero(TRUTH.factors[2] == 0)


def test_the_penalty_is_as_documented_and_plain_sweeps_never_raise_the_objective():
    model = sb.decompose(
        1e6 * NOISY, 3, method="als", constraints={1: ["smooth:2", "nonneg"], 2: "l1:0.1"}, tol=0, max_iters=60
    )
    weights, norm = model.weights, 1e6 * np.linalg.norm(NOISY)
    smooth = 2 * weights**2 @ np.square(np.diff(model.factors[1], 2, axis=0)).sum(axis=0)
    sparse = 2 * 0.1 * norm / 3 * weights @ np.abs(model.factors[2]).sum(axis=0)
    assert model.report["penalty"] == pytest.approx((smooth + sparse) / norm**2)
    assert np.diff([(1 - entry["fit"]) ** 2 + entry["penalty"] for entry in model.history]).max() < 1e-12


def test_smoothing_bridges_slices_that_are_missing_or_empty():
    gap = sb.Box([(0, 12), (16, 20), (0, 9)])
    assert (
        relative_error(CLEAN[:, 16:20], sb.decompose(CLEAN, 3, missing=gap, constraints="1=smooth:0.01")[:, 16:20])
        < 0.1
    )
    emptied, fit = (
        CLEAN * (np.arange(40) != 18)[:, None],
        {"constraints": "1=smooth", "method": "als", "max_iters": 5, "tol": 0},
    )
    assert sb.decompose(from_dense(emptied), 3, **fit)[...] == pytest.approx(sb.decompose(emptied, 3, **fit)[...])


@FORMS
@pytest.mark.parametrize("others", [np.ones, np.zeros])
def test_a_fixed_mode_stays_whatever_the_rest_of_the_guess(x, fit, others):
    guess = sb.Model(np.ones(3), [others((12, 3)), PEAKS, others((9, 3))])
    model = sb.decompose(x, init=guess, constraints={1: "fixed"}, **fit)
    cosines = np.abs(model.factors[1].T @ PEAKS / np.linalg.norm(PEAKS, axis=0))
    assert cosines.max(axis=0) == pytest.approx(1, abs=1e-12) and sb.match_score(model, TRUTH) > 0.95


@pytest.mark.parametrize("method", ["als", "auto"])
def test_a_bounded_mode_leaves_the_sign_to_a_free_one(method):
    data = -np.abs(TRUTH.factors[0][:, :1, None]) * PEAKS[:, :1] * np.arange(1, 10)
    model = sb.decompose(sb.DenseTensor(data, NAMES), 1, method=method, constraints="sample=nonneg,time=nonneg")
    assert model.fit > 0.99999 and [factor.min() >= 0 for factor in model.normalized().factors] == [True, True, False]


@pytest.mark.parametrize("sign", [1, -1])
def test_bounds_on_some_modes_do_not_trap_the_start(sign):
    spectra = sign * np.load(shared_file("data/aminoacid.npy"))
    assert min(sb.decompose(spectra, 3, constraints="0=nonneg,1=nonneg", seed=seed).fit for seed in range(3)) > 0.974


def test_nonneg_joins_the_constraints_and_new_rows_keep_it():
    data = np.abs(NOISY)
    model = sb.decompose(data, 2, nonneg=True, constraints={1: "smooth"})
    assert min(factor.min() for factor in model.factors) >= 0 and model.transform(NOISY, 0).factors[0].min() == 0
    assert (
        sb.decompose(data, 2, constraints=dict.fromkeys(range(3), "nonneg")).fit
        == sb.decompose(data, 2, nonneg=True).fit
    )


@pytest.mark.parametrize("loss", ["gaussian", "huber:1"])
def test_new_rows_are_found_where_the_models_rows_average_zero(loss):
    model = sb.Model(np.ones(3), [TRUTH.factors[0] - TRUTH.factors[0].mean(axis=0), *TRUTH.factors[1:]])
    assert model.transform(model[...], 0, loss=loss)[...] == pytest.approx(model[...], abs=1e-5)


OFFSETS = 50 * RANDOM.random((1, 40, 9))


@FORMS
def test_centring_finds_the_offsets_and_predicts_in_the_datas_units(x, fit):
    data = CLEAN + OFFSETS
    x = np.where(SEEN, data, np.nan) if fit.get("missing") == "nan" else listed(data, SEEN) if fit else data
    sb.decompose(x, 3, center=0, output="m.npz", **fit)
    model = sb.load_model("m.npz")
    assert np.abs(model[...] - data).max() < 0.01 and model.offsets == pytest.approx(data.mean(axis=0)[None], abs=0.01)
    assert model.predict((3, 4, 5)) == pytest.approx(model[3, 4, 5]) and model.total() == pytest.approx(
        model[...].sum()
    )
    assert model.transform(data[:2], 0, missing="none")[...] == pytest.approx(data[:2], abs=0.02)
    assert (
        sb.diagnose(model, data, missing="none").explained
        > 0.9999
        > sb.worst_cells(model, data, missing="none")[0].excess
    )
    with pytest.raises(sb.InputError, match="none for new ones"):
        model.transform(data, 1, missing="none")


def test_offsets_are_not_refined_far_below_the_noise():
    random = np.random.default_rng(1)
    seen = random.random(NOISY.shape) < random.random((40, 9))  # some fibers have a single cell
    model = sb.decompose(np.where(seen, NOISY + OFFSETS, np.nan), 2, center=0, missing="nan", max_iters=2000)
    assert model.stop_reason == "converged"


def test_a_centred_model_resumes_and_exports_as_one():
    x = sb.DenseTensor(CLEAN + OFFSETS, NAMES)
    model = sb.decompose(x, 3, center="sample", nonneg=True)
    assert model.fit > 0.999 and [factor.min() >= 0 for factor in model.factors] == [False, True, True]
    turned = sb.DenseTensor(x.array.T, dict(reversed(NAMES.items())))
    assert sb.decompose(turned, init=model).offsets == pytest.approx(model.offsets.T)
    sb.save_factors(model, "tables")
    table = np.loadtxt("tables/offsets.csv", delimiter=",", skiprows=1, usecols=0, encoding="utf-8-sig")
    assert table == pytest.approx(model.offsets.ravel())


def test_the_offsets_of_a_missing_slice_follow_a_smooth_mode():
    data = CLEAN + np.arange(40)[:, None]
    model = sb.decompose(data, 3, center=0, missing=sb.Box([(0, 12), (8, 9), (0, 9)]), constraints="1=smooth:0.01")
    assert model[:, 8] == pytest.approx(data[:, 8], abs=0.05)


def test_procs_agree_with_one(processes):
    boxes = [[a, b, (0, 9)] for a in [(0, 5), (5, 12)] for b in [(0, 22), (22, 40)]]
    few = {"rank": 3, "tol": 0, "max_iters": 6, "constraints": {"time": "smooth+unimodal", "dye": "l1+nonneg"}}
    holed = sb.DenseTensor(np.where(SEEN, NOISY, np.nan), NAMES, nan_is_missing=True)
    with served(processes, 3) as fit:
        for x, more in (sb.DenseTensor(NOISY, NAMES), {}), (holed, {}), (holed, {"center": "sample", "scale": "dye"}):
            model, alone = fit(x, {"boxes": boxes}, **few, **more), sb.decompose(x, **few, **more)
            assert relative_error(alone[...], model[...]) < 1e-8 and model.fit == pytest.approx(alone.fit, abs=1e-8)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        ({"constraints": "time=wavy"}, "one of fixed, smooth"),
        ({"constraints": "time"}, "time=nonneg.smooth"),
        ({"constraints": "tide=nonneg"}, "no mode is called 'tide'"),
        ({"constraints": "time=smooth:-1"}, "above 0"),
        ({"constraints": "time=nonneg:3"}, "one of fixed"),
        ({"constraints": "time=fixed,1=nonneg"}, "no other constraint"),
        ({"constraints": "time=fixed"}, "give one as `init`"),
        ({"constraints": "time=fixed", "init": TRUTH, "starts": 2}, "one start"),
        ({"constraints": "0=fixed,1=fixed,2=fixed", "init": TRUTH}, "nothing to fit"),
        ({"constraints": "time=nonneg", "method": "apr"}, "needs the method als or newton"),
        ({"center": 0, "constraints": "sample=unimodal"}, "needs negative entries"),
        ({"center": 3}, "from 0 to 2"),
    ],
)
def test_what_is_refused(fit, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(sb.DenseTensor(NOISY, NAMES), **fit)

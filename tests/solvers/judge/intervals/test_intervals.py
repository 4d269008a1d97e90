"""Intervals hold their share in every slice and in gaps, and what they need goes wherever the model goes."""

import naive
import numpy as np
import pandas as pd
import pytest
from helpers import from_dense, listed, planted, served, shared_file

import shmbridge as sb
from shmbridge.solvers.judge.intervals import calibration
from shmbridge.tensor.models.pairing import with_rows

SHAPE = 24, 40, 30
MEANS = 50 + 20 * naive.full(planted(SHAPE, 2, draw="sparse"))
VARIANCES = np.repeat([9.0, 1.0], 12)  # of the noise, in the slices of the first mode
Z = 1.6448536269514722  # the normal quantile of 0.95

# In a panel, each place drifts in its last ten years in a way that the earlier ones do not foretell.
PANEL = 60, 30, 6
GAP = [[5, 9], [20, 30], [0, 6]]
IN_GAP = tuple(np.mgrid[5:9, 20:30, 0:6])
FEW = {"max_iters": 20, "tol": 0}


def uneven(loss):
    random = np.random.default_rng(0)
    variances = VARIANCES[:, None, None]
    if loss == "poisson":
        return variances * random.poisson(MEANS / variances)
    if loss == "gamma":
        return MEANS * random.gamma(400 / variances, variances / 400, SHAPE)
    return MEANS + np.sqrt(variances) * random.normal(size=SHAPE)


def panel():
    random = np.random.default_rng(0)
    drift = np.zeros(PANEL)
    drift[:, 20:] = 6 * random.choice([-1, 1], (PANEL[0], 1, 1))
    return 100 + 10 * naive.full(planted(PANEL, 1, draw="sparse")) + drift + random.normal(size=PANEL)


def share_held(model, x, cells):
    _, lower, upper = model.predict(cells, interval=0.9)
    return ((lower <= x[cells]) & (x[cells] <= upper)).mean()


def intervals_of(model):
    return np.array(model.predict(np.indices(model.shape), interval=0.9))


@pytest.mark.parametrize("store", [np.asarray, from_dense])
@pytest.mark.parametrize(
    "loss",
    ["gaussian", "poisson", *(pytest.param(loss, marks=pytest.mark.quality) for loss in ("huber:10", "gamma"))],
)
def test_a_complete_fit_finds_the_noise_of_each_slice(loss, store):
    x = uneven(loss)
    model = sb.decompose(store(x), 3, loss=loss, max_iters=60)
    assert model.slice_noise[0] == pytest.approx(VARIANCES / VARIANCES.mean(), rel=0.3)
    assert model.slice_noise[1] == pytest.approx(1, rel=0.35)
    assert model.gaps is None
    assert share_held(model, x, tuple(np.indices(SHAPE)[:, :12])) == pytest.approx(0.9, abs=0.02)
    assert share_held(model, x, tuple(np.indices(SHAPE)[:, 12:])) == pytest.approx(0.9, abs=0.03)


def test_scattered_holes_hold_their_share_in_all_slices_without_a_trial():
    x = uneven("gaussian")
    hidden = np.random.default_rng(1).random(SHAPE) < 0.3
    model = sb.decompose(x, 3, missing=hidden, max_iters=60)
    is_noisy = (VARIANCES > 1)[:, None, None]
    assert "gap_widening" not in model.report
    assert share_held(model, x, np.nonzero(hidden & is_noisy)) == pytest.approx(0.9, abs=0.02)
    assert share_held(model, x, np.nonzero(hidden & ~is_noisy)) == pytest.approx(0.9, abs=0.02)


def test_the_bounds_follow_the_formula():
    arrays = {"weights": [1], "factor_0": [[1], [2]], "factor_1": [[3], [5]], "gaps": [[[1, 2], [1, 2]]]}
    report = {"shmbridge": 1, "settings": {}, "noise": 2.0, "gap_widening": 10.0}
    model = sb.Model.from_arrays(arrays | {"noise_0": [0.25, 4], "noise_1": [9, 0.25]}, report)
    value, _, upper = intervals_of(model)
    assert (upper - value) / Z == pytest.approx(np.array([[2 * 1.5, 2 * 0.25], [2 * 6, 2 * 1 * 10]]))
    assert model.predict((1, 1), interval=0.9) == pytest.approx((10, 10 - 20 * Z, 10 + 20 * Z))


def test_an_entry_is_as_uncertain_as_its_cells_are_noisy():
    arrays = {"weights": [1], "factor_0": [[1], [2]], "factor_1": [[1], [3]], "noise_0": [2, 1], "noise_1": [5, 15]}
    variances = {"variance_0": [[0.5], [0.25]], "variance_1": [[0], [0]]}
    model = sb.Model.from_arrays(arrays | variances, {"shmbridge": 1, "settings": {}, "noise": 0.0})
    value, _, upper = model.predict(([0, 1], [0, 0]), interval=0.9)
    # The other column's noise is (5 + 15 * 9) / 10 = 14. The second row has no cells, and keeps its variance.
    assert ((upper - value) / Z) ** 2 == pytest.approx([0.5 * 2 * 14, 0.25])


def test_a_slice_without_cells_and_a_new_label_have_the_noise_of_the_whole():
    x = sb.DenseTensor(uneven("gaussian"), labels={"place": list("abcdefghijklmnopqrstuvwx"), "u": None, "v": None})
    model = sb.decompose(x, 3, missing=x.labels.box(place="c"), **FEW)
    assert model.slice_noise[0][2] == 1
    cells = np.array([[2, 24], [0, 0], [0, 0]])
    assert model._relative_noise_at(cells) == pytest.approx(np.sqrt(model.slice_noise[1][0] * model.slice_noise[2][0]))


@pytest.mark.parametrize("fit", [{}, {"loss": "poisson"}, {"center": 0}, {"scale": 2}])
@pytest.mark.quality
def test_intervals_are_widened_in_a_gap_and_nowhere_else(fit):
    x = panel()
    model = sb.decompose(x, 3, missing=sb.Missing(boxes=[GAP]), max_iters=400, **fit)
    assert model.gaps.tolist() == [GAP]
    assert share_held(model, x, IN_GAP) > 0.9
    assert share_held(model, x, tuple(np.indices(PANEL)[:, 10:])) == pytest.approx(0.9, abs=0.04)
    model.gaps = None
    assert share_held(model, x, IN_GAP) < 0.85


def test_a_gap_that_is_as_easy_as_the_rest_is_hardly_widened():
    model = sb.decompose(uneven("gaussian"), 3, missing=sb.Missing(boxes=[GAP]), max_iters=100)
    assert 1 <= model.report["gap_widening"] < 1.15


def test_the_trial_leaves_the_model_alone_and_goes_with_the_diagnostics():
    tried = sb.decompose(panel(), 3, missing=sb.Missing(boxes=[GAP]), **FEW)
    plain = sb.decompose(panel(), 3, missing=sb.Missing(boxes=[GAP]), diagnostics=False, **FEW)
    assert plain.gaps is None
    assert np.array_equal(tried[...], plain[...])
    assert len(tried.history) == FEW["max_iters"]


def test_the_widening_does_not_depend_on_the_storage():
    x = panel()
    hidden = np.zeros(PANEL, bool)
    hidden[IN_GAP] = True
    boxed = sb.decompose(x, 3, missing=sb.Missing(boxes=[GAP]), **FEW)
    for tensor, missing in (np.where(hidden, np.nan, x), "nan"), (listed(x, ~hidden), "unlisted"):
        model = sb.decompose(tensor, 3, missing=missing, **FEW)
        assert model.report["gap_widening"] == pytest.approx(boxed.report["gap_widening"], rel=1e-4)


def test_too_many_gaps_are_kept_as_one_box_around_them(monkeypatch):
    monkeypatch.setattr(calibration, "MOST_GAPS", 1)
    model = sb.decompose(panel(), 3, missing=sb.Missing(boxes=[GAP, [[20, 21], [15, 25], [0, 6]]]), **FEW)
    assert model.gaps.tolist() == [[[5, 21], [15, 30], [0, 6]]]


def test_a_fit_ends_well_if_the_placebos_would_leave_nothing():
    x = np.random.default_rng(0).normal(size=(2, 200))
    model = sb.decompose(x, 1, missing=sb.Missing(boxes=[[[0, 1], [0, 200]]]), **FEW)
    assert model.gaps is None


def test_noise_and_gaps_last_in_a_file_and_follow_the_rows():
    model = sb.decompose(panel(), 3, missing=sb.Missing(boxes=[GAP]), **FEW)
    sb.save_model(model, "m.npz")
    assert np.load("m.npz")["format_version"] == 4
    assert intervals_of(sb.load_model("m.npz").normalized()) == pytest.approx(intervals_of(model))
    assert np.array_equal(model.to_xarray()[f"noise_{model.labels.names[1]}"], model.slice_noise[1])

    reversed_rows = with_rows(model, [np.arange(length)[::-1] for length in PANEL])
    assert np.array_equal(reversed_rows.slice_noise[0], model.slice_noise[0][::-1])
    assert reversed_rows.gaps is None
    assert not model.transform(panel()[:3], 0, missing="none").slice_noise


def test_procs_hand_back_the_intervals_of_one(processes):
    x = panel()
    hidden = np.random.default_rng(1).random(PANEL) < 0.05
    hidden[IN_GAP] = True
    hidden[10:50, 3, 2] = True  # which crosses from one proc's part to the next
    cases = [
        (np.where(hidden, np.nan, x), {"missing": "nan", "loss": "gaussian"}),
        (listed(x, ~hidden), {"missing": "unlisted", "loss": "gaussian"}),
        (from_dense(x.round()), {"missing": sb.Missing(np.nonzero(hidden)), "loss": "poisson"}),
    ]
    with served(processes, 3) as fit:
        for tensor, settings in cases:
            model = fit(tensor, {"parts": 3}, rank=3, **settings, **FEW)
            alone = sb.decompose(tensor, 3, **settings, **FEW)
            assert np.array_equal(model.gaps, alone.gaps)
            assert model.report["gap_widening"] == pytest.approx(alone.report["gap_widening"], rel=1e-4)
            np.testing.assert_allclose(intervals_of(model), intervals_of(alone), rtol=1e-4)


@pytest.mark.system
def test_procs_write_the_noise_and_the_gaps_of_a_large_model_in_stripes():
    shape = 40_000, 6, 4
    x = 10 + naive.full(planted(shape, 2)) + np.random.default_rng(0).normal(size=shape)
    settings = {"missing": sb.Missing(boxes=[[[100, 200], [3, 6], [0, 4]]]), "max_iters": 5, "threads": 1}
    model = sb.decompose(x, 4, procs=2, output="m.npz", **settings)
    stored = sb.load_model("m.npz").arrays()
    assert {"gaps", "noise_0", "noise_2"} < set(stored)
    for name, array in model.arrays().items():
        assert np.array_equal(stored[name], array), name
    assert np.load("m.npz")["format_version"] == 4


@pytest.mark.quality
def test_intervals_hold_the_last_twelve_years_of_each_state():
    table = pd.read_csv(shared_file("data/smoking.csv"))
    x = table.pivot(index="State", columns="Year", values="PacksPerCapita").to_numpy()
    shares = []
    for state in range(len(x)):
        model = sb.decompose(x, 3, missing=sb.Missing(boxes=[[[state, state + 1], [19, 31]]]), threads=1)
        shares.append(share_held(model, x, (np.full(12, state), np.arange(19, 31))))
    assert 0.8 < np.mean(shares) < 0.97


def test_slices_that_differ_only_by_chance_get_about_one_level():
    random = np.random.default_rng(0)
    x = 3 * random.normal(size=(300, 2)) @ random.normal(size=(2, 12)) + random.normal(size=(300, 12))
    assert sb.decompose(x, 2).slice_noise[0].std() < 0.1  # The rows' own mean squares vary by 0.45.


def test_a_slice_with_a_component_to_itself_is_not_taken_for_quiet():
    random = np.random.default_rng(0)
    x = 100 + random.normal(size=(30, 6, 6)) * np.repeat([3, 1], 15)[:, None, None]
    levels = []
    for seed in range(10):
        x[0] = 100 + 3 * random.normal(size=(6, 6)) + 50 * np.outer(random.normal(size=6), random.normal(size=6))
        noise = sb.decompose(x, 2, seed=seed, max_iters=50).slice_noise[0]
        levels.append(noise[0] / noise[1:15].mean())
    assert np.mean(levels) == pytest.approx(1, abs=0.15)  # Its residuals are smaller by 11 parameters in 36 cells.


def test_the_trial_shows_none_of_its_iterations(caplog):
    with caplog.at_level("INFO", "shmbridge"):
        sb.decompose(panel(), 3, missing=sb.Missing(boxes=[GAP]), **FEW)
    assert "calibrating intervals" in caplog.messages
    assert [record.done for record in caplog.records if hasattr(record, "done")] == list(range(1, 21))


@pytest.mark.parametrize("loss", ["poisson", "beta:0.5"])
def test_intervals_hold_the_zeros_of_data_that_are_not_whole_numbers(loss):
    x = 0.37 * np.random.default_rng(0).poisson(MEANS / MEANS.mean())
    model = sb.decompose(x, 1, loss=loss, **FEW)
    assert share_held(model, x, np.nonzero(x == 0)) > 0.99
    assert share_held(model, x, tuple(np.indices(SHAPE))) > 0.9


@pytest.mark.parametrize(
    ("loss", "mean", "holds_zero"), [("poisson", 2.9, True), ("poisson", 3.1, False), ("gamma", 1, False)]
)
def test_an_interval_holds_zero_if_that_is_likelier_than_its_tail(loss, mean, holds_zero):
    model = sb.Model([mean], [[[1]], [[1]]], report={"shmbridge": 1, "settings": {"loss": loss}, "noise": 1})
    assert (model.predict((0, 0), interval=0.9).lower == 0) == holds_zero  # exp(-3) is about 0.05

"""A tensor's slices as steps, in one process."""

import naive
import numpy as np
import pytest
from helpers import from_dense, planted, random_model, random_tensor

import shmbridge as sb
from shmbridge.solvers.methods.stream.state.records import encoded
from shmbridge.solvers.methods.stream.state.step_rows import StepRows

SHAPE = (40, 12, 10)
SIGNED = naive.full(planted(SHAPE, 3))
RATES = 8 * naive.full(planted(SHAPE, 3, draw="sparse"))
COUNTS = np.random.default_rng(0).poisson(RATES).astype(float)


@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, from_dense])
@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.quality
def test_one_pass_finds_planted_components(kind, mode):
    model = sb.decompose(kind(np.moveaxis(SIGNED, 0, mode)), 3, stream=mode)
    error = np.linalg.norm(np.moveaxis(model[...], mode, 0) - SIGNED) / np.linalg.norm(SIGNED)
    assert error < 0.01
    assert model.fit == pytest.approx(1 - error, abs=0.01)
    assert (model.stop_reason, model.scores.size, model.report["scored_mode"]) == ("ended", 40, mode)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_the_units_do_not_matter(size):
    np.testing.assert_allclose(sb.decompose(size * SIGNED, 3, stream=0)[...] / size, SIGNED, atol=0.05)


def test_non_negative_factors_fit_as_well_as_a_batch():
    model = sb.decompose(COUNTS, 3, stream=0, nonneg=True)
    assert min(map(np.min, model.factors)) >= 0
    assert naive.fit(from_dense(COUNTS), model) > sb.decompose(COUNTS, 3, nonneg=True).fit - 0.02


@pytest.mark.parametrize("kind", [np.asarray, from_dense])
@pytest.mark.parametrize("loss", ["poisson", "negative-binomial:2", "huber:1"])
@pytest.mark.quality
def test_other_losses_explain_about_what_the_truth_does(kind, loss):
    model = sb.decompose(kind(COUNTS), 3, stream=0, loss=loss)
    errors = [np.linalg.norm(each - RATES) for each in (model.to_mean()(model[...]), COUNTS)]
    assert errors[0] < errors[1]  # nearer to the truth than the data are


def test_steps_that_are_small_beside_the_modes_wait_to_be_fitted_together():
    random = np.random.default_rng(0)
    truth = planted((60, 300, 200), 2, draw="sparse")
    counts = random.poisson(0.004 * naive.full(truth) ** 2)
    x = from_dense(counts.astype(float))
    streamed, batch = (sb.decompose(x, 3, loss="poisson", stream=mode) for mode in (0, None))
    assert sb.diagnose(streamed, x).explained > batch.diagnostics.explained - 0.05


def test_forgetting_follows_a_change():
    array = np.concatenate([10 * naive.full(planted(SHAPE, 2, seed=1)), naive.full(planted(SHAPE, 2, seed=2))])
    errors = [np.linalg.norm((sb.decompose(array, 2, stream=0, forget=f)[...] - array)[-5:]) for f in (1, 0.7)]
    assert errors[1] < 0.05 * errors[0]


@pytest.mark.parametrize("baseline", [300, 1e5])
@pytest.mark.parametrize("shape", [SHAPE, (40, 8, 7, 6), (40, 9)])
def test_a_baseline_costs_one_component_and_hides_no_other(baseline, shape):
    signal = naive.full(planted(shape, 2))
    array = baseline + signal / signal.std() + 0.01 * np.random.default_rng(0).normal(size=shape)
    assert (sb.decompose(array, 3, stream=0)[...] - array).std() < 0.012


@pytest.mark.parametrize("size", [1e3, 1e5])
@pytest.mark.parametrize("cells", [[(5, 3, 3)], [(0, 3, 3)], [(5, 3, 3), (5, 8, 1), (9, 0, 0)]])
@pytest.mark.parametrize("nonneg", [False, True])
@pytest.mark.quality
def test_each_wild_cell_costs_one_component_and_spoils_no_step(size, cells, nonneg):
    array = RATES / RATES.std()
    array[*zip(*cells, strict=True)] = size
    model = sb.decompose(array, 3 + len(cells), stream=0, nonneg=nonneg)
    assert (model[...] - array).std() < 0.05


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [(30, 9), (30, 9, 1)])
def test_spare_components_do_no_harm_on_exact_data(seed, shape):
    array = naive.full(planted(shape, 2, seed))
    np.testing.assert_allclose(sb.decompose(array, 2, stream=0)[...], array, atol=1e-5)


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_saved_model_goes_on_as_if_it_had_never_stopped(loss, caplog):
    def days(start, stop):
        return sb.DenseTensor(COUNTS[start:stop], {"day": range(start, stop), "shop": None, "item": None})

    whole = sb.decompose(days(0, 40), 3, stream="day", loss=loss)
    sb.decompose(days(0, 25), 3, stream="day", loss=loss, output="m.npz")
    resumed = sb.decompose(days(20, 40), stream="day", loss=loss, init="m.npz")
    assert resumed.labels == whole.labels
    assert "passed over 5" in caplog.text
    np.testing.assert_allclose(resumed[...], whole[...], atol=1e-6)
    np.testing.assert_allclose(resumed.scores, whole.scores, atol=1e-4)


def test_steps_that_overlap_count_once_and_others_under_their_labels_are_refused():
    def days(array, first, time=""):
        dates = [f"2020-01-{day + 1:02}{time}" for day in range(first, first + len(array))]
        return sb.DenseTensor(array, {"day": dates, "shop": None, "item": None})

    later = sb.decompose(days(COUNTS[10:20], 10), 3, stream="day")
    assert sb.decompose(days(COUNTS[:25], 0, " 00:00:00"), stream="day", init=later).shape[0] == 25
    with pytest.raises(sb.InputError, match=r"2020-01-11: the model has a step of this label already, with other data"):
        sb.decompose(days(COUNTS[20:], 10), stream="day", init=later)
    with pytest.raises(sb.InputError, match="with other data"):
        sb.decompose(days(COUNTS[10:20, ::-1], 10), stream="day", init=later)


def test_a_repeated_step_is_known_in_any_storage_and_order_of_labels():
    labels = {"day": range(10), "shop": list("abcdefghijkl"), "item": None}
    model = sb.decompose(sb.DenseTensor(COUNTS[:10], labels), 3, stream="day")
    again = sb.DenseTensor(COUNTS[:10, ::-1], labels | {"shop": labels["shop"][::-1]})
    for x in again, again.to_sparse():
        assert sb.decompose(x, stream="day", init=model).shape[0] == 10


def test_a_checkpoint_resumes_only_its_own_file():
    checkpoint = sb.decompose(SIGNED[:15], 3, stream=0)
    checkpoint.stream_state += encoded([{"run": f"mode 0 of {list(SHAPE)}"}])
    assert [sb.decompose(x, stream=0, init=checkpoint).shape[0] for x in (SIGNED, SIGNED[::-1])] == [40, 55]
    with pytest.raises(sb.InputError, match="took the slices of mode 0"):
        sb.decompose(SIGNED, stream=1, init=checkpoint)


@pytest.mark.parametrize("fit", [{"forget": 0.8, "nonneg": True}, {"loss": "poisson"}])
def test_a_stream_goes_on_with_its_settings(fit):
    resumed = sb.decompose(COUNTS[20:], stream=0, init=sb.decompose(COUNTS[:20], 3, stream=0, **fit))
    np.testing.assert_allclose(resumed[...], sb.decompose(COUNTS, 3, stream=0, **fit)[...], atol=1e-6)


@pytest.mark.parametrize("kind", [np.asarray, from_dense])
@pytest.mark.parametrize("steepness", [0.1, 1.5])
def test_a_pulse_may_rise_from_almost_nothing(kind, steepness):
    pulse = np.exp(-steepness * (np.arange(40) - 21.0) ** 2)[:, None, None] * SIGNED
    assert np.linalg.norm(sb.decompose(kind(pulse), 3, stream=0)[...] - pulse) < 0.1 * np.linalg.norm(pulse)


def test_steps_of_zeros_and_unused_indices_are_zeros():
    x = random_tensor((12, 6, 5), 60)
    x = sb.SparseTensor(x.coords + np.array([[3], [0], [10**6]]), x.values, (20, 6, 10**6 + 5))
    for loss in "gaussian", "poisson":
        factors = sb.decompose(x, 2, stream=0, loss=loss).factors
        assert all(abs(rows).max() < 1e-9 for rows in (factors[0][:3], factors[0][15:], factors[2][: 10**6]))


def test_old_rows_get_every_change_of_basis():
    random = np.random.default_rng(0)
    rows = StepRows()
    plain = np.zeros((0, 0))
    for _ in range(30):
        change = np.linalg.qr(random.normal(size=(3, 3)))[0][: plain.shape[1]]
        new = random.normal(size=(50, 3))
        rows.add(change, new)
        plain = np.vstack([plain @ change, new])
        np.testing.assert_allclose(rows.latest(100), plain[-100:], atol=1e-12)
    np.testing.assert_allclose(rows.whole(), plain, atol=1e-12)


@pytest.mark.parametrize(
    ("x", "fit", "message"),
    [
        (SIGNED, {"rank": [2, 3]}, "one rank"),
        (SIGNED, {"stream": "day"}, "no mode is called 'day'"),
        (SIGNED, {"stream": None, "forget": 0.5}, "needs the method stream"),
        (SIGNED, {"forget": 0}, "above 0 and at most 1"),
        (SIGNED, {"missing": "nan"}, "does not apply to the method stream"),
        (SIGNED, {"dtype": "float32"}, "solves in float64"),
        (SIGNED, {"device": "gpu"}, "does not do stream"),
        (SIGNED, {"max_iters": 3}, "does not apply to the method stream"),
        (SIGNED, {"loss": "poisson"}, "in step 0 of mode 0: .*at least 0"),
        (SIGNED, {"init": random_model(SHAPE, 2)}, "only from a stream's model"),
        (SIGNED[0, 0], {}, "at least two modes"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(x, fit, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(x, **{"stream": 0} | fit)


@pytest.mark.parametrize(
    ("loss", "ending"), [("gaussian", ", or take them as zeros with `missing='none'`"), ("gamma", "")]
)
def test_a_stream_with_missing_cells_gets_advice_that_suits_its_loss(loss, ending):
    x = sb.SparseTensor([[0, 1], [0, 1], [0, 1]], [1.0, 2.0], unlisted="unknown")
    with pytest.raises(sb.InputError, match=f"this tensor has some; leave out `stream`{ending}$"):
        sb.decompose(x, 2, loss=loss, stream=0)


def test_a_damaged_state_is_refused():
    model = sb.decompose(SIGNED[:5], 2, stream=0)
    model.stream_state = model.stream_state[:-9]
    with pytest.raises(sb.InputError, match="state of the stream is not valid"):
        sb.decompose(SIGNED, stream=0, init=model)


def test_the_state_of_a_later_release_is_refused():
    model = sb.decompose(SIGNED[:5], 2, stream=0)
    model.stream_state = encoded([{"version": 3}])
    with pytest.raises(sb.InputError, match="has version 3, and this shmbridge reads up to 2"):
        sb.decompose(SIGNED, stream=0, init=model)


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "negative-binomial:2"])
def test_steps_that_share_no_index_with_the_past_are_fitted(loss):
    array = np.einsum("ts,ij->tsij", np.eye(4), np.full((3, 12), 5.0)).reshape(4, 12, 12)
    model = sb.decompose(from_dense(array), 4, stream=0, loss=loss)
    np.testing.assert_allclose(model.to_mean()(model[...]), array, atol=1.5)


@pytest.mark.parametrize(("baseline", "dtype"), [(1e8, np.float64), (1e6, np.float32)])
def test_other_data_on_a_baseline_are_not_taken_for_a_repeat(baseline, dtype):
    steps = (baseline + np.random.default_rng(0).random((4, 12, 10))).astype(dtype)
    labels = [range(4), None, None]
    model = sb.decompose(sb.DenseTensor(steps, labels), 2, stream=0)
    assert sb.decompose(sb.DenseTensor(np.asfortranarray(steps), labels), stream=0, init=model).shape == steps.shape
    steps[2, 3, 4] += 0.125
    with pytest.raises(sb.InputError, match="with other data"):
        sb.decompose(sb.DenseTensor(steps, labels), stream=0, init=model)


def test_a_small_stream_of_large_counts_ends_without_sampling_noise():
    random = np.random.default_rng(0)
    counts = 1.0 * random.poisson(1000 * np.einsum("t,i,j->tij", *(random.gamma(4, 1 / 4, n) for n in (15, 28, 12))))
    best = np.einsum("t,i,j->tij", counts.sum((1, 2)), counts.sum((0, 2)), counts.sum((0, 1))) / counts.sum() ** 2
    np.testing.assert_allclose(sb.decompose(counts, 1, stream=0, loss="poisson")[...], best, rtol=0.002)

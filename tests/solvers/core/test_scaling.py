import naive
import numpy as np
import pytest
from helpers import from_dense, listed, planted, relative_error

import shmbridge as sb

SHAPE, SIZES = (12, 5, 10), np.array([1e-9, 1, 3e4, 0, 1e12])[:, None]
EVEN = naive.full(planted(SHAPE, 2)) + np.random.default_rng(0).normal(size=SHAPE) / 20
DATA = EVEN * SIZES
KEPT = np.random.default_rng(1).random(SHAPE) < np.linspace(0.5, 1, 5)[:, None]
BOX = sb.Missing(boxes=[[(0, 6), (1, 3), (0, 10)]])
IN_BOX = (np.indices(SHAPE)[0] < 6) & np.isin(np.indices(SHAPE)[1], [1, 2])


def sizes_over(is_seen):
    sizes = np.sqrt((DATA**2 * is_seen).sum(axis=(0, 2)) / is_seen.sum(axis=(0, 2)))
    return np.where(sizes > 0, sizes, sizes[sizes > 0].min())[:, None]


@pytest.mark.parametrize(
    ("form", "is_seen", "fit"),
    [
        (np.asarray, None, {}),
        (from_dense, None, {"method": "als"}),
        (from_dense, None, {"method": "tucker"}),
        (np.asfortranarray, None, {"method": "tucker"}),
        (np.asarray, None, {"method": "ht"}),
        (lambda array: np.where(KEPT, array, np.nan), KEPT, {"missing": "nan"}),
        (lambda array: listed(array, KEPT), KEPT, {"missing": "unlisted"}),
        (np.asarray, ~IN_BOX, {"missing": BOX}),
    ],
)
def test_it_is_the_fit_of_the_divided_data_multiplied_back(form, is_seen, fit):
    sizes = sizes_over(np.ones(SHAPE) if is_seen is None else is_seen)
    model, plain = sb.decompose(form(DATA), 2, scale=1, **fit), sb.decompose(form(DATA / sizes), 2, **fit)
    assert model.scale.mode == 1 and model.scale.sizes == pytest.approx(sizes[:, 0], rel=1e-12, abs=0)
    assert relative_error(plain[...], model[...] / sizes) < 1e-6 and model.fit == pytest.approx(plain.fit)
    if isinstance(model, sb.Model):
        for cell in (3, 0, 2), (3, 4, 2):
            expected = np.multiply(plain.predict(cell, interval=0.9), sizes[cell[1], 0])
            assert model.predict(cell, interval=0.9) == pytest.approx(expected, rel=1e-4, abs=0)
        order = np.abs(model.factors[0].T @ plain.factors[0]).argmax(axis=1)
        assert model.report["component_explained"] == pytest.approx(
            np.array(plain.report["component_explained"])[order]
        )


@pytest.mark.parametrize("method", ["als", "tucker"])
def test_guesses_and_new_data_are_weighed_alike(method):
    sizes = sizes_over(np.ones(SHAPE))
    model, plain = (sb.decompose(x, 2, method=method, **more) for x, more in ((DATA, {"scale": 1}), (DATA / sizes, {})))
    again = sb.decompose(DATA, method=method, scale=1, init=model, tol=0, max_iters=1)
    assert again.fit == pytest.approx(model.fit, abs=1e-6)
    for kind in np.asarray, from_dense:
        new, expected = model.transform(kind(DATA[:4]), 0), plain.transform(kind(DATA[:4] / sizes), 0)
        assert relative_error(expected[...], new[...] / sizes) < 1e-6 and new.scores == pytest.approx(expected.scores)
    new = model.transform(DATA[:, :2] * 7, 1)
    assert relative_error(plain[:, :2], new[...] / sizes[:2] / 7) < 1e-3


def test_other_losses_refuse_it():
    with pytest.raises(sb.InputError, match="`scale` applies only to least squares"):
        sb.decompose(np.abs(DATA), loss="poisson", scale=1)

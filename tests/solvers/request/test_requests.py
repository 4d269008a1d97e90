import re

import numpy as np
import pytest
from helpers import options_of, random_model, two_box_tensor

import shmbridge as sb
from shmbridge.solvers.request.overrides import overridden, warn_of_dropped
from shmbridge.solvers.request.requests import all_settings, as_request, checked_settings, options_for
from shmbridge.solvers.request.table import METHODS


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "als"),
        ({"loss": "gaussian"}, "als"),
        ({"loss": "gaussian", "nonneg": True}, "als"),
        ({"loss": "huber:1"}, "newton"),
        ({"loss": "poisson", "ridge": 1}, "newton"),
        ({"loss": "poisson", "ridge": 0, "constraints": "none"}, "apr"),
        ({"loss": "huber:1", "device": "gpu"}, "gcp"),
        ({"loss": "poisson", "nonneg": True, "memory": "1G"}, "apr"),
        ({"loss": "poisson", "samples": 10}, "gcp"),
        ({"loss": "poisson", "max_iters": 0}, "gcp"),
        ({"method": "gcp", "tol": "1e-8"}, "gcp"),
    ],
)
def test_the_method_follows_the_loss(settings, method):
    assert options_of(**settings).method.name == method


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "`rank` must be a whole number"),
        ({"rank": 2.5}, "whole number"),
        ({"rank": "2,,4"}, "a list of up to 100"),
        ({"rank": range(1, 10**12)}, "a list of up to 100"),
        ({"method": "apr", "ridge": 1}, "`ridge`.* needs the method als or newton"),
        ({"init": random_model((8, 6, 7), 2), "rank": [1, 3]}, "guess has rank 2"),
        ({"rnak": 2}, "unknown setting 'rnak'"),
        ({"tol": float("nan")}, "0 or more"),
        ({"method": "svd"}, "als or apr or newton or gcp"),
        (
            {"method": "apr", "loss": "gamma"},
            "only the poisson or zero-truncated-poisson loss; gamma needs the method newton or gcp",
        ),
        ({"method": "apr", "rate": 1}, "`rate` does not apply to the method apr"),
        ({"loss": "poisson", "rank": 2000}, "ranks up to 1,024"),
        ({"dtype": "float16"}, "float32 or float64"),
        ({"memory": "-1"}, "a size such as"),
        ({"memory": "1,5G"}, "a size such as"),
        ({"samples": 10}, "`samples` does not apply to the method als"),
        ({"method": "als", "loss": "poisson"}, "needs the method apr or newton or gcp"),
        ({"max_iters": 0}, "at least one iteration"),
        ({"init": random_model((8, 6, 7), 2), "rank": 3}, "guess has rank 2"),
        ({"init": random_model((8, 6, 6), 2)}, "shape 8 x 6 x 6, but the tensor has 8 x 6 x 7"),
        ({"checkpoint_every": 5}, "an `output` file"),
        ({"output": "absent/model.npz"}, "cannot write"),
        ({"output": "m{round:4}.npz"}, "as in {round:04}"),
        ({"procs": 0}, "procs"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(two_box_tensor(), **settings)


POISSON = {"rank": 4, "loss": "poisson", "samples": 50, "max_iters": 7, "nonneg": True, "tol": 0.1}


@pytest.mark.parametrize(
    ("earlier", "later", "method", "dropped"),
    [
        (POISSON, {"rank": 5, "seed": None}, "gcp", ""),
        (POISSON, {"method": "gcp"}, "gcp", ""),
        (POISSON, {"loss": "huber:1"}, "gcp", ""),
        (POISSON, {"loss": "poisson"}, "gcp", ""),
        (POISSON, {"method": "apr"}, "apr", "samples"),
        (POISSON, {"method": "als"}, "als", "loss samples"),
        (POISSON, {"loss": "gaussian"}, "als", "samples"),
        (POISSON, {"method": "ht"}, "ht", "loss samples max_iters nonneg tol"),
        ({"method": "als", "max_iters": 7, "ridge": 1}, {"loss": "poisson"}, "newton", "method"),
        ({"method": "als", "max_iters": 7, "scale": 1}, {"loss": "poisson"}, "apr", "method scale"),
        ({"ridge": 1}, {"loss": "gamma", "samples": 100}, "gcp", "ridge"),
        ({"ridge": 1}, {"loss": "gamma", "device": "gpu"}, "gcp", "ridge"),
        ({"method": "gcp", "max_iters": 0}, {"loss": "poisson"}, "gcp", ""),
        ({"method": "gcp", "max_iters": 0, "loss": "gamma"}, {"method": "apr"}, "apr", "max_iters loss"),
        ({"method": "apr"}, {"loss": "poisson", "rate": 1}, "gcp", "method"),
        ({"rank": 4, "starts": 2, "memory": "1G", "seed": 3}, {"method": "ht"}, "ht", "starts memory"),
        ({"rank": [1, 2]}, {"method": "ht"}, "ht", "rank"),
        ({"rank": [1, 2]}, {"method": "gcp"}, "gcp", ""),
        ({"rank": [2, 2], "method": "ht"}, {"method": "als"}, "als", "rank"),
        ({"tol": 0.1, "method": "ht"}, {"method": "als"}, "als", "tol"),
        ({"tol": 0.1, "method": "ht"}, {"rank": 3}, "ht", "tol"),
    ],
)
def test_an_override_keeps_what_still_applies_and_names_the_rest(earlier, later, method, dropped, caplog):
    values = overridden(earlier, checked_settings(later))
    warn_of_dropped(earlier, values)
    expected = {name: value for name, value in (earlier | later).items() if name not in dropped.split()}
    assert as_request(values) == as_request(checked_settings(expected))
    assert options_for(values).method.name == method
    assert re.findall(r"`(\w+)=", caplog.text) == dropped.split()


def test_an_override_keeps_the_loss_that_a_method_implied_and_never_drops_missing_cells():
    assert options_for(overridden({"method": "apr"}, {"method": "gcp"})).loss.name == "poisson"
    assert options_for(overridden({"method": "apr"}, {"method": "als"})).method.name == "als"
    with pytest.raises(sb.InputError, match="`missing` does not apply to the method stream"):
        options_for(overridden({"missing": "nan"}, {"stream": 0}))


def test_a_mask_is_refused_by_a_method_without_missing_cells_only_if_it_marks_some():
    array = np.arange(24.0).reshape(2, 3, 4)
    assert sb.decompose(array, 2, stream=0, missing=array < 0).rank == 2
    with pytest.raises(sb.InputError, match="`missing` does not apply to the method stream"):
        sb.decompose(array, 2, stream=0, missing=array < 1)


def test_sizes_and_types_as_people_write_them():
    sizes = [options_of(memory=size).memory for size in (0, 2048, 2e9, "2k", "1.5 GiB", "500MB")]
    assert sizes == [0, 2048, 2 * 10**9, 2048, 3 << 29, 500 << 20]
    assert options_of(dtype=np.float32).dtype == "float32"


def test_methods_that_share_a_setting_share_its_check():
    known = all_settings()
    for method in METHODS.values():
        assert all(setting.check == known[name].check for name, setting in method.settings.items())


@pytest.mark.parametrize("procs", [None, 1])
def test_a_guess_is_aligned_once_whatever_the_modes_are_called(procs):
    """Modes without names are "mode 0" and so on, which are these names but for one place."""
    truth, texts = random_model((4, 4, 4), 2), list("abcd")
    names = "Mode 1", "Mode 2", "Mode 3"
    guess = sb.Model(truth.weights, [f[::-1] for f in truth.factors], labels=dict.fromkeys(names, texts[::-1]))
    x = sb.DenseTensor(truth[...], dict.fromkeys(names, texts))
    assert sb.decompose(x, init=guess, procs=procs, max_iters=1).fit > 1 - 1e-6

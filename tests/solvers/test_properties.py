"""What holds for every combination of settings. SHMBRIDGE_SEEDS=FIRST:END runs other cases than the quick ones."""

import functools
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import served
from properties import brute_force
from properties.cases import OWN_METHODS, QUICK_SEEDS, accepted_case, check_refusal, choose, values_of

import shmbridge as sb
from shmbridge.solvers.request.requests import all_settings

SEEDS = range(*map(int, os.environ.get("SHMBRIDGE_SEEDS", f"0:{QUICK_SEEDS}").split(":")))
FOR_SPEED = "threads", "memory", "rank_groups", "device"  # which must leave the model as it is
STREAM_ESTIMATE = 0.03  # how far off a stream's fit may be, since it cannot look at its steps again
DROPPED = 1e-6  # of the data: what the pseudo-inverse of a singular system may leave out
SHAPE_CONSTRAINTS = "smooth", "unimodal"

each_seed = pytest.mark.parametrize("seed", SEEDS, scope="module")
case_and_model = functools.lru_cache(maxsize=QUICK_SEEDS)(accepted_case)


def rounding_of(case):
    """Return the relative error that a figure from sums of squares may have."""
    return 2e-3 if case.settings.get("dtype") == "float32" else 2e-7


def is_sampled(case):
    """Return whether the fit draws cells at random, which it does by their places in memory."""
    if case.method.name == "newton":  # whose prior is learned from a sample of a sparse tensor's zeros
        return has_prior(case) and "sparse" in case.storages and not case.array[~case.holes].all()
    return "samples" in case.method.settings or case.loss.name not in ("gaussian", "poisson", "zero-truncated-poisson")


def is_cp_fit(case):
    return case.method.family == "CP" and not case.method.reads_steps


def has_prior(case):
    is_fixed = "fixed" in case.settings.get("constraints", {}).values()
    return is_cp_fit(case) and case.holes.any() and case.settings.get("prior") != "none" and not is_fixed


def shortened(case, iterations=4):
    """Return the case with one rank and one start, and a fixed number of iterations."""
    if "max_iters" not in case.method.settings or "rank" not in case.settings:
        return case
    return case.with_settings(max_iters=iterations, tol=0, starts=None, rank=int(np.max(case.settings["rank"])))


def from_a_guess(case):
    """Return a short case whose start depends neither on the order of the labels nor on the storage."""
    case = shortened(case)
    if is_cp_fit(case):
        return case.with_settings(init=case.guess())
    return case.with_settings(init=case.fit()) if case.method.takes_guess and not case.method.reads_steps else case


def distance(case, a, b):
    """Return how far two arrays of a model's values are apart in the observed cells, over the data's norm."""
    seen = ~case.holes
    return np.linalg.norm((a - b)[seen]) / max(np.linalg.norm(case.array[seen]), np.linalg.norm(a[seen]))


def rounded_otherwise(case, random, share):
    """Return the case with its data moved by this `share`. Zeros and ones cannot move, so then its guess does."""
    if not case.loss.noise.is_binary:
        return replace(case, array=case.array * (1 + share * random.random(case.array.shape)))
    guess = case.settings.get("init") or case.guess()
    factors = [factor * (1 + share * random.random(factor.shape)) for factor in guess.factors]
    return case.with_settings(init=sb.Model(guess.weights, factors, labels=guess.labels))


def assert_same_model(case, expected, found, because):
    """Two fits that differ only in their rounding may be as far apart as fits of data that differ in theirs."""
    epsilon = np.finfo(case.settings.get("dtype", "float64")).eps
    apart = distance(case, expected, found)
    if apart < 1000 * epsilon:
        return
    random = case.random()
    nearby = (rounded_otherwise(case, random, 10 * epsilon) for _ in range(3))
    sensitivity = max(distance(case, expected, other.fit()[...]) for other in nearby)
    assert apart < 100 * sensitivity + np.sqrt(epsilon) + DROPPED, (because, case)


def assert_same_share(case, model, found, expected):
    """Of the variance. A scaled copy has the factors' type, whose rounding counts beside the data's spread."""
    x, _ = brute_force.as_fitted(case, model)
    epsilon = float(np.finfo(case.settings.get("dtype", "float64")).eps)
    allowed = 1e-4 + epsilon * np.abs(x).max() / x.std() if x.std() else np.inf
    assert abs(found - expected) <= allowed * max(1, abs(expected)), case


def assert_figures_are_the_models(case, model):
    rounding = rounding_of(case)
    if model.fit is not None:
        error = brute_force.relative_error(case, model)
        allowed = STREAM_ESTIMATE if model.report["method"] == "stream" else rounding
        assert 1 - model.fit == pytest.approx(error, abs=allowed, rel=rounding), case
        assert model.report.get("error", error) == pytest.approx(error, abs=rounding), case
    if model.report.get("loss_is_exact"):
        losses = brute_force.losses(case, model)
        allowed = rounding * (np.abs(losses).sum() + np.sum(case.array**2) * rounding * (case.loss.name == "gaussian"))
        assert model.loss == pytest.approx(losses.sum(), abs=allowed), case
    if "explained" in model.report and case.loss.name in ("gaussian", "poisson"):
        explained = brute_force.explained(case, model)
        if explained is not None:
            assert_same_share(case, model, model.report["explained"], explained)
    if model.history and not case.method.reads_steps:
        figure = "fit" if "fit" in model.report else "loss"
        assert model.history[-1][figure] == model.report[figure], case


@each_seed
def test_the_reported_figures_are_the_models(seed):
    case, model = case_and_model(seed)
    assert_figures_are_the_models(case, model)
    if "explained" in model.report and model.report.get("loss_is_exact", True):
        found = sb.diagnose(model, case.tensor(), missing=case.missing)
        assert_same_share(case, model, found.explained, model.report["explained"])


@each_seed
def test_a_fit_ends_no_worse_than_it_began(seed):
    case, model = case_and_model(seed)
    if model.stop_reason == "diverged":  # as a published method may, which then gives its best iteration
        assert "method" in case.settings, case
        assert model.fit == pytest.approx(max(entry["fit"] for entry in model.history), abs=rounding_of(case)), case
    if case.loss.name == "gaussian" and not is_sampled(case):
        assert brute_force.relative_error(case, model) <= 1 + rounding_of(case), case
    is_plain = not has_prior(case) and case.settings.keys().isdisjoint({"center", "scale", "ridge", "constraints"})
    if "init" in case.settings and is_plain and "sweep" not in model.report and model.report.get("loss_is_exact", True):
        at_first = brute_force.losses(case, case.settings["init"])
        assert brute_force.losses(case, model).sum() <= at_first.sum() + 1e-6 * np.abs(at_first).sum(), case


@each_seed
def test_the_constraints_hold(seed):
    case, model = case_and_model(seed)
    settings, rounding = case.settings, 100 * float(np.finfo(case.settings.get("dtype", "float64")).eps)
    if isinstance(settings.get("rank"), int) and isinstance(model, sb.Model):
        assert model.rank == settings["rank"], case
    if settings.get("tol") and not isinstance(model, sb.Model):
        assert brute_force.relative_error(case, model) <= settings["tol"], case
    if "max_iters" in settings:
        assert len(model.history) <= settings["max_iters"], case
    for mode, factor in enumerate(model.factors):
        text = settings.get("constraints", {}).get(mode, "")
        is_bounded = settings.get("nonneg") and mode != settings.get("center") and text != "fixed"
        if is_bounded or case.loss.bounds[0] == 0 or "nonneg" in text or "unimodal" in text:
            assert factor.min() >= 0, (mode, case)
        if "unimodal" in text:
            assert max(brute_force.peaks_in(column, rounding) for column in factor.T) <= 1, (mode, case)
        if text == "fixed":
            given = settings["init"].normalized().factors[mode]
            cosines = np.abs(given.T @ factor).max(axis=0)
            assert cosines[model.weights > 0] == pytest.approx(1, abs=rounding), (mode, case)


def is_idle(name, case, model):
    """Return whether the manual gives the setting nothing to do in this case."""
    settings = case.settings
    if name == "prior":
        return not has_prior(case.with_settings(prior=None))
    if name == "seed":
        return case.method.family != "CP" or ("init" in settings and not is_sampled(case))
    if name == "sampler":
        return case.storage != "sparse" or case.array[~case.holes].all()
    if name == "diagnostics":
        return case.method.family != "CP" and not settings.get("tol")
    if name in ("nonneg", "constraints"):  # a bound that is never met; the test of constraints has these
        return name == "nonneg" or not any("smooth" in text or "l1" in text for text in settings[name].values())
    return name in ("tol", "max_iters") and model.stop_reason == "converged"


def outcome_of(model):
    """Return the model's values, and what its report has beside the settings and the times."""
    report = {name: value for name, value in model.report.items() if name not in ("settings", "seconds", "seed")}
    report["history"] = len(model.history)
    report["communication"] = None
    return model[...].tobytes(), repr(report)


@each_seed
def test_a_setting_has_an_effect_or_is_refused(seed):
    case = shortened(case_and_model(seed)[0])
    random = case.random()
    names = sorted(all_settings().keys() - {"method", "loss", "missing", "tol"})
    others = [name for name in names if name not in (*case.method.settings, *case.method.implied)]
    stranger = choose(random, others)
    with pytest.raises(sb.InputError, match=f"`{stranger}` does not apply"):
        value = values_of(stranger, case.array.ndim)[0]
        case.with_settings(method=case.method.name, **{stranger: value}).fit()

    name = choose(random, [name for name in names if name in case.method.settings])
    before = case.fit()
    values = [value for value in values_of(name, case.array.ndim) if value != before.report["settings"][name]]
    if not values or name in FOR_SPEED:
        return
    changed = case.with_settings(**{name: choose(random, values)})
    try:
        after = changed.fit()
    except sb.InputError as error:
        check_refusal(error)
        return
    assert_figures_are_the_models(changed, after)
    if not is_idle(name, changed, after):
        assert outcome_of(after) != outcome_of(before), (name, changed)


@each_seed
def test_the_storage_and_the_settings_for_speed_change_nothing(seed):
    case, model = case_and_model(seed)
    if is_sampled(case):
        if not is_cp_fit(case) or not model.report["loss_is_exact"]:
            return
        if case.method.least_iters:
            return
        case = case.with_settings(init=model, rank=None, starts=None, max_iters=0)  # which only evaluates the loss
    else:
        case = from_a_guess(case)
    expected = case.fit()
    variants = [replace(case, storage=storage) for storage in case.storages if storage != case.storage]
    if case.method.family != "CP":  # whose sparse method is another one, with the same goal
        variants = [variant for variant in variants if {variant.storage, case.storage} == {"c", "fortran"}]
    if case.method.reads_steps and not case.array.all():  # a stream draws rows at random, for those that it has seen
        variants = [variant for variant in variants if {variant.storage, case.storage} == {"c", "fortran"}]
    for name in case.method.settings.keys() & FOR_SPEED:
        variants.append(case.with_settings(**{name: values_of(name, case.array.ndim)[-1]}))
    for variant in variants:
        try:
            found = variant.fit()
        except sb.InputError as error:
            check_refusal(error)
            continue
        assert_figures_are_the_models(variant, found)
        assert_same_model(case, expected[...], found[...], variant)


@each_seed
def test_the_units_of_the_data_change_nothing(seed):
    case = shortened(case_and_model(seed)[0])
    if case.loss.name != "gaussian" or is_sampled(case) or case.settings.get("ridge"):  # which have units of their own
        return
    other = replace(case, array=3000 * case.array)
    if "init" in case.settings:
        other = other.with_settings(init=other.guess())
    expected, found = case.fit(), other.fit()[...] / 3000
    assert_same_model(case, expected[...], found, "units")


def shuffled(case):
    """Return the case with its labels in another order, where no constraint is on their order, and the way back."""
    constraints = case.settings.get("constraints", {})
    kept = [mode for mode, text in constraints.items() if any(name in text for name in SHAPE_CONSTRAINTS)]
    random = case.random()
    indices = [np.arange(n) if mode in kept else random.permutation(n) for mode, n in enumerate(case.array.shape)]
    return case.taken(indices), np.ix_(*map(np.argsort, indices))


@each_seed
def test_the_order_of_labels_changes_no_fit(seed):
    case, _ = case_and_model(seed)
    if is_sampled(case) or case.method.reads_steps:  # their random numbers go by index
        return
    case = from_a_guess(case)
    other, back = shuffled(case)
    expected = case.fit()
    if not draws_at_random(case):
        assert_same_model(case, expected[...], other.fit()[...][back], "shuffled")


def draws_at_random(case):
    """Return whether a fit from a guess still draws random numbers, as for a component that has fallen to zero."""
    return not np.array_equal(case.fit()[...], case.with_settings(seed=99).fit()[...])


@each_seed
def test_the_order_of_labels_changes_no_use_of_a_model(seed):
    case, model = case_and_model(seed)
    if isinstance(model, sb.HtModel) or (case.loss.needs_listed_cells and case.method.reads_steps):
        return
    other, back = shuffled(case)
    free = case.settings.get("center", int(case.random().integers(case.array.ndim)))
    expected, found = (
        model.transform(each.tensor(), free, missing=each.missing or own_cells(each)) for each in (case, other)
    )
    rows = [back[mode].ravel() if mode == free else np.arange(n) for mode, n in enumerate(model.shape)]
    if case.loss.name == "gaussian":
        assert distance(case, expected[...], found[...][np.ix_(*rows)]) < 1e-6, case
    else:  # whose best rows may be infinite, and are then found only roughly
        assert found.loss == pytest.approx(expected.loss, abs=1e-3 * np.abs(brute_force.losses(case, model)).sum()), (
            case
        )
    assert_figures_are_the_models(case, expected)
    if isinstance(model, sb.Model) and case.storage != "sparse":
        shares = [sb.diagnose(model, each.tensor(), missing=each.missing).explained for each in (case, other)]
        assert max(shares[0], -1) == pytest.approx(max(shares[1], -1), abs=1e-4), case


def own_cells(case):
    return sb.Missing() if case.holes.any() else None


@each_seed
def test_saving_and_resuming_change_nothing(seed):
    case, model = case_and_model(seed)
    sb.save_model(model, "model.npz")
    loaded = sb.load_model("model.npz")
    assert np.array_equal(loaded[...], model[...]), case
    assert loaded.labels == model.labels, case
    if not case.method.takes_guess:
        return
    if case.method.reads_steps:
        assert_stream_goes_on(case, model)
        return
    first = shortened(case, 2).fit()
    sb.save_model(first, "checkpoint.npz")
    resumed = shortened(case, 3).with_settings(init="checkpoint.npz", center=None, scale=None)
    if case.settings.get("nonneg") and "center" in case.settings:
        resumed = resumed.with_settings(center=case.settings["center"])
    found = resumed.fit()
    for name in {"center", "scale"} & case.settings.keys():
        assert found.report["settings"][name] == case.settings[name], case
    assert_figures_are_the_models(case, found)
    refits_offsets = "center" in case.settings and case.holes.any()
    if case.settings.get("method") == "als" and not has_prior(case) and not refits_offsets:
        whole = shortened(case, 5)
        if not draws_at_random(resumed):
            assert_same_model(whole, whole.fit()[...], found[...], "resumed")


def assert_stream_goes_on(case, model):
    mode = case.settings["stream"]
    halves = []
    for half in np.array_split(np.arange(model.shape[mode]), 2):
        halves.append(case.taken([half if k == mode else np.arange(n) for k, n in enumerate(model.shape)]))
    try:
        sb.save_model(halves[0].fit(), "checkpoint.npz")
    except sb.InputError as error:
        check_refusal(error)
        return
    found = halves[1].with_settings(init="checkpoint.npz").fit()
    assert distance(case, model[...], found[...]) < 1e-9, case


@pytest.mark.parametrize("first", SEEDS[::QUICK_SEEDS])
def test_the_procs_change_nothing(processes, first):
    with served(processes, 2 + first // QUICK_SEEDS % 2, "fit_cases") as fit:
        for seed in range(first, min(first + QUICK_SEEDS, SEEDS.stop)):
            case = shortened(case_and_model(seed)[0])
            Path("settings.pickle").write_bytes(pickle.dumps(case.settings | {"missing": case.missing}))
            found = fit(case.tensor(), {"parts": 1 + seed % 4})
            assert_figures_are_the_models(case, found)
            if not is_sampled(case):
                assert_same_model(case, case.fit()[...], found[...], "procs")


def test_every_setting_of_every_method_has_values_to_try():
    for method in OWN_METHODS:
        for name in method.settings:
            assert values_of(name, 3), name

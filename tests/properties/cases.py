"""A case is an array and a combination of settings, both drawn from one seed.

The methods and their settings come from the table of methods, so a new one is drawn without a change here.
"""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

import shmbridge as sb
from properties import data
from shmbridge.solvers.core.penalties.constraints import CONSTRAINTS
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import MODE
from shmbridge.solvers.request.requests import all_settings, checked_settings, method_for
from shmbridge.solvers.request.table import METHODS
from shmbridge.tensor.losses import LOSSES, loss_named, takes_parameter

# The seeds below this keep to one shape and few losses, since each other one has kernels of its own to compile.
QUICK_SEEDS = 48
QUICK_LOSSES = "gaussian", "poisson", "negative-binomial:2"

# Without a value here, a setting takes those of the `GUESSES` that its own check accepts.
VALUES = {
    "rank": [2, 3],
    "max_iters": [3, 40],
    "tol": [1e-3, 0.05],
    "threads": [1, 2],
    "device": ["cpu"],
    "memory": ["1M", "1G"],
    "starts": [2],
    "samples": [50, 200],
    "epoch_iters": [20, 50],
    "rate": [1e-3, 1e-2],
}
GUESSES = [True, False, 2, 0.5]
ALWAYS = "rank", "threads", "epoch_iters"  # whose defaults are too large for a quick test
OWN_METHODS = [method for method in METHODS.values() if method.options.__module__.startswith("shmbridge.")]


@dataclass(frozen=True)
class Case:
    seed: int
    method: Method = field(repr=False)
    settings: dict
    flaws: list
    storage: str
    array: np.ndarray = field(repr=False)
    holes: np.ndarray = field(repr=False)
    orders: tuple = field(repr=False)  # for each mode, the index that each of the array's had at first
    weights: np.ndarray | None = field(default=None, repr=False)  # of the cells

    @property
    def loss(self):
        return loss_named(self.settings["loss"])

    @property
    def labels(self):
        return {f"m{mode}": [f"label {index}" for index in order] for mode, order in enumerate(self.orders)}

    @property
    def storages(self):
        """Those that can hold these data."""
        if self.loss.needs_listed_cells:
            return ["listed"]
        dense = ["c", "fortran"] if "dense" in self.method.tensors else []
        sparse = ["sparse", "listed"] if self.holes.any() else ["sparse"]
        return dense + sparse if "sparse" in self.method.tensors else dense

    def tensor(self):
        if self.storage == "listed":
            seen = ~self.holes
            entries = sb.SparseTensor(np.nonzero(seen), self.array[seen], self.array.shape, self.labels)
            return entries.with_cell_weights(None if self.weights is None else self.weights[seen])
        array = np.asarray(np.where(self.holes, np.nan, self.array), order="F" if self.storage == "fortran" else "C")
        dense = sb.DenseTensor(array, self.labels, nan_is_missing=self.storage == "sparse", cell_weights=self.weights)
        return dense.to_sparse() if self.storage == "sparse" else dense

    @property
    def missing(self):
        """The setting that goes with `tensor`. The storage "sparse" has its missing cells with it."""
        if self.storage == "sparse" or not self.holes.any():
            return None
        return "unlisted" if self.storage == "listed" else "nan"

    def fit(self, x=None):
        return sb.decompose(self.tensor() if x is None else x, missing=self.missing, **self.settings)

    def with_settings(self, **settings):
        """None takes a setting away."""
        merged = self.settings | settings
        return replace(self, settings={name: value for name, value in merged.items() if value is not None})

    def taken(self, indices):
        """Return the case with these indices of each mode, which keep their labels."""
        cells = np.ix_(*indices)
        orders = tuple(order[some] for order, some in zip(self.orders, indices, strict=True))
        weights = None if self.weights is None else self.weights[cells]
        return replace(self, array=self.array[cells], holes=self.holes[cells], orders=orders, weights=weights)

    def random(self):
        return np.random.default_rng([self.seed, 0])

    def guess(self):
        """Return a random CP model of the data's size, which meets every constraint."""
        random, rank = self.random(), np.max(self.settings["rank"])
        peaks = [random.uniform(0, length, rank) for length in self.array.shape]
        factors = [
            1 / (1 + (np.arange(length)[:, None] - peak) ** 2 / length)
            for length, peak in zip(self.array.shape, peaks, strict=True)
        ]
        if "constraints" not in self.settings:  # without them, a sparse fit never reads an empty slice's row
            for mode, factor in enumerate(factors):
                factor *= (
                    np.moveaxis(self.array + self.holes != 0, mode, 0).reshape(len(factor), -1).any(axis=1)[:, None]
                )
        level = abs(self.loss.link(np.abs(self.array).mean()))
        return sb.Model(level * random.uniform(0.5, 1.5, rank), factors, labels=self.labels)


def choose(random, values):
    return values[random.integers(len(values))]


def values_of(name, order):
    """Return the values to try for a setting, on a tensor of this `order`."""
    setting = all_settings()[name]
    if name in VALUES:
        return VALUES[name]
    if setting.check is MODE:
        return list(range(order))
    if name == "constraints":
        texts = [*CONSTRAINTS, *map("+".join, itertools.combinations(CONSTRAINTS.keys() - {"fixed"}, 2))]
        texts = sorted("+".join(sorted(text.split("+"))) for text in texts)
        singles = [{mode: text} for mode in range(order) for text in [*texts, *CONSTRAINTS]]
        return singles + [a | b for a, b in zip(singles, np.roll(singles, len(singles) // 2 + 3), strict=True)]
    accepted = []
    for value in *GUESSES, *setting.check.expected.split(" or "):
        with suppress(sb.InputError):
            accepted.append(setting.check(name, value))
    assert accepted, f"give {name} some values to try in VALUES"
    return accepted


def _losses_of(method, seed):
    every = [f"{name}:2" if takes_parameter(name) else name for name in LOSSES]
    losses = method.losses or ["gaussian", "gaussian", "poisson", "poisson", *every]
    return [loss for loss in losses if seed >= QUICK_SEEDS or loss in QUICK_LOSSES]


def _settings_for(random, method, seed, order):
    settings = {"method": method.name, "loss": choose(random, _losses_of(method, seed))}
    for name in method.settings:
        if name in (*ALWAYS, method.chosen_by) or random.random() < 0.35:
            settings[name] = choose(random, values_of(name, order))
    if "starts" in method.settings and random.random() < 0.1:
        settings["rank"] = [2, 3]
    if method.rivals and settings.keys() >= set(method.rivals):
        del settings[choose(random, method.rivals)]
    unnamed = {name: value for name, value in settings.items() if name != "method"}
    is_default = method.best and method_for(checked_settings(unnamed)) is method
    return unnamed if is_default and random.random() < 0.5 else settings


def _drawn(random, seed):
    # A method is drawn as often as it has settings to combine.
    methods = [method for method in OWN_METHODS for _ in method.settings]
    methods += [method for method in methods if "constraints" in method.settings] * 2
    method = OWN_METHODS[seed] if seed < len(OWN_METHODS) else choose(random, methods)
    shape = data.SHAPES[0] if seed < QUICK_SEEDS or random.random() < 0.6 else choose(random, data.SHAPES)
    settings = _settings_for(random, method, seed, len(shape))
    loss = loss_named(settings["loss"])
    array, flaws = data.awkward_array(random, shape, loss.domain)
    has_holes = loss.needs_listed_cells or (method.takes_missing and random.random() < 0.5)
    holes = data.holes_in(random, shape) if has_holes else np.zeros(shape, bool)
    case = Case(seed, method, settings, flaws, "c", array, holes, tuple(map(np.arange, shape)))
    case = replace(case, storage=choose(random, case.storages))
    is_fixed = "fixed" in settings.get("constraints", {}).values()
    if method.takes_guess and method.family == "CP" and not method.reads_steps and (is_fixed or random.random() < 0.2):
        case = case.with_settings(init=case.guess())
    if method.takes_weights and random.random() < 0.35:
        case = replace(case, weights=np.where(random.random(shape) < 0.3, 1, random.lognormal(1, size=shape)))
    return case


def check_refusal(error):
    """A refusal names what to change. Any other error, such as one about the model's own numbers, is a fault."""
    assert any(word in str(error) for word in ("`", "method", "loss", "mode", "tensor", "rank")), error
    assert "a model's" not in str(error), error


def accepted_case(seed):
    """Return the first case of this seed that is not refused, and its model."""
    for attempt in range(1, 100):
        case = _drawn(np.random.default_rng([seed, attempt]), seed)
        try:
            return case, case.fit()
        except sb.InputError as error:
            check_refusal(error)
    raise AssertionError(f"every case of seed {seed} was refused")

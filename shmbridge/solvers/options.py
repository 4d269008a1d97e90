"""Each method's settings, from keywords, a command line or a producer's request."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from shmbridge.errors import InputError
from shmbridge.kernels.losses import Loss, loss_named
from shmbridge.solvers.settings import Settings, checked_settings, spelled
from shmbridge.tensor.boxes.box import Shape
from shmbridge.tensor.missing import Missing
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.hierarchical import Node, tree

DEFAULT_RANK = 16
SWEEP_STARTS = 3  # one poor start at the right rank would make a larger one look better
LEAST_HT_TOL = {"float64": 1e-13, "float32": 1e-5}
MAX_APR_RANK = 1024  # its kernels hold a whole row at once
GAUSSIAN, POISSON = loss_named("gaussian"), loss_named("poisson")
_HT_SETTINGS = {"rank", "tol", "seed", "threads", "device", "dtype"}


@dataclass(frozen=True)
class Options:
    method: ClassVar[str]
    rank: int = DEFAULT_RANK
    seed: int = 0
    max_iters: int = 100
    tol: float = 1e-5
    threads: int | None = None
    device: str = "cpu"
    dtype: str = "float64"
    memory: int | None = None
    starts: int | None = None
    ranks: tuple[int, ...] = ()  # ascending, if `rank` is to be chosen among them
    missing: Any = None  # by the time that a fit begins, a `Missing` or "none"

    @property
    def start_count(self) -> int:
        return self.starts or (SWEEP_STARTS if self.ranks else 1)

    @property
    def needs_listed_cells(self) -> bool:
        return getattr(self, "loss", GAUSSIAN).needs_listed_cells

    def settings(self) -> dict[str, Any]:
        """As plain data, with a loss and the missing cells by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "ranks"}
        return {"method": self.method} | {k: v.name if isinstance(v, Loss | Missing) else v for k, v in values.items()}


@dataclass(frozen=True)
class AlsOptions(Options):
    method = "als"
    nonneg: bool = False
    ridge: float = 0.0


@dataclass(frozen=True)
class AprOptions(Options):
    method = "apr"
    tol: float = 1e-4
    loss: Loss = POISSON


@dataclass(frozen=True)
class GcpOptions(Options):
    method = "gcp"
    tol: float = 1e-4
    loss: Loss = GAUSSIAN
    nonneg: bool = False
    sampler: str = "weighted"
    samples: int | None = None
    epoch_iters: int = 1000
    rate: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        lower, upper = self.loss.bounds
        return (max(lower, 0.0) if self.nonneg else lower), upper


@dataclass(frozen=True)
class HtOptions(Options):
    method = "ht"
    tol: float = 0.0  # if not 0, it decides the ranks
    node_ranks: Any = None  # a list in the order of the tree, or a mapping from each node's modes

    def ranks_for(self, nodes: list[Node]) -> dict[Node, int]:
        """Of every node but the root, which is last; or of none, if they follow from `tol`."""
        given, below = self.node_ranks, nodes[:-1]
        if given is None:
            return {} if self.tol else dict.fromkeys(below, self.rank)
        if set(given) != set(below) if isinstance(given, dict) else len(given) != len(below):
            raise InputError(
                f"ht takes one rank, or one for each of the nodes {', '.join(map(str, below))}; found {given}"
            )
        return given if isinstance(given, dict) else dict(zip(below, given, strict=True))

    def settings(self) -> dict[str, Any]:
        rank = None if self.tol else _as_plain(self.node_ranks or self.rank)
        return {"method": "ht", "rank": rank, "tol": self.tol, "device": self.device, "dtype": self.dtype}


METHODS: dict[str, type[Options]] = {"als": AlsOptions, "apr": AprOptions, "gcp": GcpOptions, "ht": HtOptions}


def parse_options(settings: Settings) -> Options:
    values = checked_settings(settings)
    method = method_for(values)
    values.pop("method", None)
    if method == "ht":
        return _ht_options(values)
    if isinstance(ranks := values.get("rank"), dict):
        raise InputError("a rank for each node needs the method ht")
    if isinstance(ranks, list):
        ranks = sorted(set(ranks))
        values |= {"rank": ranks[-1], "ranks": tuple(ranks) if len(ranks) > 1 else ()}
    if method == "als" and _is(values.get("loss", GAUSSIAN), GAUSSIAN):
        values.pop("loss", None)
    if method == "apr":
        values.pop("nonneg", None)  # it always is
        if not _suits_apr(values.get("loss", POISSON)):
            raise InputError(f"the method apr fits only the poisson losses; {values['loss'].name} needs the method gcp")
        if values.get("rank", 0) > MAX_APR_RANK:
            raise InputError(f"the method apr takes ranks up to {MAX_APR_RANK:,}; a higher one needs the method gcp")
    if unusable := sorted(values.keys() - _settings_of(method)):
        better = "als" if unusable[0] == "ridge" else "apr or gcp" if method_for(values) == "apr" else "gcp"
        raise InputError(f"{spelled(unusable[0])} does not apply to the method {method}; it needs the method {better}")
    if method != "gcp" and values.get("max_iters") == 0:
        raise InputError(f"the method {method} needs at least one iteration")
    return METHODS[method](**values)


def _ht_options(values: dict[str, Any]) -> HtOptions:
    if _is(values.get("loss", GAUSSIAN), GAUSSIAN):
        values.pop("loss", None)
    if getattr(values.get("missing"), "name", values.get("missing")) == "none":
        del values["missing"]
    if unusable := sorted(values.keys() - _HT_SETTINGS):
        raise InputError(f"{spelled(unusable[0])} does not apply to the method ht")
    least = LEAST_HT_TOL[values.get("dtype", "float64")]
    if values.get("tol") and "rank" in values:
        raise InputError("the method ht takes either rank (--rank) or tol (--tol), since ranks decide the error")
    if "tol" in values and "rank" not in values and not least <= values["tol"] < 1:
        raise InputError(f"for the method ht, tol (--tol) is a relative error from {least:g} to under 1, in this dtype")
    if isinstance(values.get("rank"), list | dict):
        values["node_ranks"] = values.pop("rank")
    return HtOptions(**values)


def rank_of_guess(guess: Model, shape: Shape | None, asked: object) -> int:
    """A guess sets the rank, if it suits the tensor and what was asked for."""
    if shape is not None:
        guess.check_shape(shape, "the initial guess")
    if checked_settings({"rank": asked}).get("rank") not in (None, guess.rank):
        raise InputError(f"the initial guess has rank {guess.rank}, but rank {asked} was asked for")
    return guess.rank


def as_request(settings: Settings) -> dict[str, Any]:
    """Checked, and as the plain data that a producer can send."""
    parse_options(settings)
    values = checked_settings(settings)
    if "rank" in values:
        values["rank"] = _as_plain(values["rank"])
    if "loss" in values:
        if not values["loss"].built_in:
            raise InputError("a request is data and cannot carry your own loss; give it to decompose in the consumer")
        values["loss"] = values["loss"].name
    if isinstance(values.get("missing"), Missing):
        values["missing"] = values["missing"].name
    return values


def _as_plain(rank: Any) -> Any:
    """Ranks by node become a list in the order of the tree."""
    if not isinstance(rank, dict):
        return rank
    nodes = tree(len(rank) // 2 + 1)
    return list(map(HtOptions(node_ranks=rank).ranks_for(nodes).get, nodes[:-1]))


def method_for(values: Settings) -> str:
    """The one asked for, or else the best for the loss."""
    if "method" in values:
        return str(values["method"])
    if "loss" not in values or _is(values["loss"], GAUSSIAN):
        return "als"
    needs_gcp = values.keys() - _settings_of("apr") - {"nonneg", "ridge"} or values.get("max_iters") == 0
    return "apr" if _suits_apr(values["loss"]) and not needs_gcp else "gcp"


def understands(method: str, name: str, value: Any) -> bool:
    """Of a checked setting. Missing cells belong to the data, so a method that cannot do them must refuse them."""
    if name == "loss":
        return method == "gcp" or (_suits_apr(value) if method == "apr" else _is(value, GAUSSIAN))
    if (name, value) == ("max_iters", 0):
        return method == "gcp"
    return name in _settings_of(method) or name == "missing" or (method, name) == ("apr", "nonneg")


def _settings_of(method: str) -> set[str]:
    if method == "ht":
        return _HT_SETTINGS
    return {field.name for field in fields(METHODS[method])}


def _is(loss: Loss, built_in: Loss) -> bool:
    return loss.built_in and loss.name == built_in.name


def _suits_apr(loss: Loss) -> bool:
    return loss.built_in and loss.name in ("poisson", "zero-truncated-poisson")

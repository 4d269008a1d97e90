"""These cases fit each kind of model with its defaults, through each interface."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import shmbridge as sb
from benchmarks.waits import peers
from benchmarks.waits.case import START_NUMBA, Case, Step, shmbridge
from benchmarks.waits.inputs import Input, Inputs


@dataclass(frozen=True)
class Kind:
    """A Kind is one way to fit. Without a peer that can do it, its floor is our own least-squares fit."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    peers: Mapping[str, Step] = field(default_factory=dict)  # for an array
    has_holes: bool = False
    has_weights: bool = False

    def fit(self, given: Input, **more: Any) -> object:
        x = given.with_holes if self.has_holes else given.x
        weights = given.weights if self.has_weights else None
        return sb.decompose(x, **{"rank": given.rank, **self.settings}, cell_weights=weights, **more)

    @cached_property
    def in_python(self) -> Step:
        """Return the same object for each case, so that it is timed once."""
        return lambda given: self.fit(given)

    def over_bridge(self, given: Input) -> object:
        return self.fit(given, procs=1)

    def by_command(self, given: Input) -> None:
        words = ["run", given.file("holes.npy" if self.has_holes else "npz"), "-o", given.output("npz")]
        if self.has_weights:
            words += ["--cell-weights", given.file("weights.npy")]
        for name, value in {"rank": given.rank, **self.settings}.items():
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            words += [f"--{name}"] if value is True else [f"--{name}", text]
        shmbridge(*words)


SQUARES = Kind("least squares", peers={"TensorLy": peers.tensorly_cp, "pyttb": peers.pyttb_cp})
POISSON = Kind("Poisson", {"loss": "poisson"}, {"pyttb": peers.pyttb_poisson})
GAMMA = Kind("gamma loss", {"loss": "gamma"}, {"pyttb": peers.pyttb_gamma})
NONNEG = Kind("nonneg", {"nonneg": True}, {"TensorLy": peers.tensorly_nonneg})
SMOOTH = Kind("constraints", {"constraints": "0=nonneg,1=smooth"}, {"TensorLy": peers.tensorly_smooth})
MISSING = Kind("missing cells", {"missing": "nan"}, {"TensorLy": peers.tensorly_masked}, has_holes=True)
WEIGHTS = Kind("cell weights", peers={"pyttb": peers.pyttb_weighted}, has_weights=True)
PREPARED = Kind("centring and scaling", {"center": 0, "scale": 1}, {"TensorLy": peers.tensorly_prepared})
TUCKER = Kind("Tucker", {"method": "tucker"}, {"TensorLy": peers.tensorly_tucker, "pyttb": peers.pyttb_tucker})
HIERARCHICAL = Kind("hierarchical Tucker", {"method": "ht"}, {"TensorLy's tensor train": peers.tensorly_train})
STREAM = Kind("stream", {"stream": 0})
SWEEP = Kind("list of ranks", {"rank": list(range(1, peers.RANKS + 1))}, {"TensorLy, 3 starts": peers.tensorly_sweep})
UNLISTED = Kind("unlisted cells missing", {"missing": "unlisted"})

OF_ARRAYS = SQUARES, POISSON, GAMMA, NONNEG, SMOOTH, MISSING, WEIGHTS, PREPARED, TUCKER, HIERARCHICAL, STREAM, SWEEP
OWN_FLOOR = {"our least squares": SQUARES.in_python}


def cases(inputs: Inputs) -> Iterator[Case]:
    for kind in OF_ARRAYS:
        is_also_cold = kind in (SQUARES, GAMMA, MISSING, TUCKER)
        yield _in_python(kind, inputs.small_array, kind.peers or OWN_FLOOR, is_also_cold)
        yield from _launched(kind, inputs.small_array)
    for kind in SQUARES, NONNEG, PREPARED, TUCKER, HIERARCHICAL:
        yield _in_python(kind, inputs.large_array, kind.peers)
    for kind in MISSING, WEIGHTS, STREAM:  # The peers would take minutes.
        yield _in_python(kind, inputs.large_array, OWN_FLOOR)
    yield from _launched(SQUARES, inputs.large_array)

    for given in inputs.small_table, inputs.births, inputs.large_table:
        is_small = given is inputs.small_table
        yield _in_python(SQUARES, given, {"pyttb": peers.pyttb_cp}, is_also_cold=is_small)
        yield _in_python(POISSON, given, POISSON.peers if is_small else OWN_FLOOR, is_also_cold=is_small)
        yield _in_python(TUCKER, given, {"pyttb": peers.pyttb_tucker} if is_small else OWN_FLOOR)
        yield _in_python(NONNEG, given, OWN_FLOOR)
        yield _in_python(STREAM, given, OWN_FLOOR)
    yield _in_python(UNLISTED, inputs.small_table, OWN_FLOOR)
    for given in inputs.small_table, inputs.large_table:
        yield from _launched(SQUARES, given, is_also_cold=given is inputs.small_table)


def _in_python(kind: Kind, given: Input, beside: Mapping[str, Any], is_also_cold: bool = False) -> Case:
    return Case(f"fit: {kind.name}", "Python", given, kind.in_python, beside, is_also_cold)


def _launched(kind: Kind, given: Input, is_also_cold: bool = False) -> Iterator[Case]:
    floor = {"start + Python": (START_NUMBA, kind.in_python)}
    yield Case(f"fit: {kind.name}", "command", given, kind.by_command, floor, is_also_cold)
    yield Case(f"fit: {kind.name}", "bridge", given, kind.over_bridge, floor)

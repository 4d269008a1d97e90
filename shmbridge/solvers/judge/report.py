"""This module declares the keys of a fit's report. docs/commands.md describes them for users."""

from typing import Any, Literal, NotRequired, TypedDict

REPORT_VERSION = 1  # of the report's format, which it gives under the key `shmbridge`


class RankScore(TypedDict):
    """A RankScore has the figures by which one rank of a sweep is judged. None means that one was not measured."""

    rank: int
    held_out: float  # the fit or the loss in the held-out cells
    held_out_explained: float  # the share of those cells' deviance that the model explains
    margin: float | None  # how far that share may lie under the highest one by chance
    training: float  # the fit or the loss in the other cells
    agreement: float | None  # between the starts
    halves: float | None  # the least match of any component, between the models of two halves of the cells
    core_consistency: float | None  # this and the next are signs of a spare component; see docs/diagnostics.md
    weakest: float | None


class Sweep(TypedDict):
    """A Sweep is the outcome of trying several ranks. All but `ranks` is None until every rank has been tried."""

    ranks: list[RankScore]
    best: int | None  # the smallest rank that predicts as well as any
    reliable: int | None  # the highest rank up to that whose components are reliable, if there is one
    saved: Literal["best", "reliable"] | None  # which of the two the model has
    still_improving: bool | None  # whether the best is the highest that was tried


class Agreement(TypedDict, total=False):
    """An Agreement says how closely the other starts found the best start's model. With one start it is empty."""

    starts: list[dict[str, Any]]  # each start's figures, and its match with the best
    agreement: float  # the mean match of the others
    component_agreement: list[float]  # the same for each component


class Report(TypedDict):
    """A Report has the keys that all methods share. A method's own figures and an `Agreement` are added to them."""

    shmbridge: int  # REPORT_VERSION
    kind: str  # "sparse" or "dense"
    shape: list[int]
    nnz: int
    unlisted: NotRequired[str]  # what the tensor said its unlisted cells are, unless they are zeros
    mean_cell_weight: NotRequired[float]  # of the cells that are not missing, if they have weights
    procs: int
    balance: NotRequired[float]  # the mean proc's entries over the busiest one's
    device: str
    method: str
    rank: int | list[int] | None
    seed: int
    iterations: int
    stop_reason: str
    plan: list[str]  # how proc 0 computed its products, in words
    history: list[dict[str, Any]]  # the figures after each iteration
    seconds: dict[str, float]  # by phase
    communication: float  # the seconds of solving that proc 0 spent exchanging data, or waiting to
    settings: dict[str, Any]
    start: NotRequired[str]  # where the first factors came from
    momentum: NotRequired[bool]
    cancelling: NotRequired[list[int]]  # the components that cancel each other, counted from 0
    component_determined: NotRequired[list[bool]]  # only if some still drifted when the loss stood still
    sweep: NotRequired[Sweep]
    scored_mode: NotRequired[int]
    scores: NotRequired[list[float | None]]  # of that mode's slices; None for steps that came before there was a model
    skipped: NotRequired[list[int]]  # a stream's steps that were left out, counting all steps from 0

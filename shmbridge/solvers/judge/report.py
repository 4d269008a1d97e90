"""A fit's report, as docs/commands.md describes it."""

from typing import Any, Literal, NotRequired, TypedDict

REPORT_VERSION = 1


class RankScore(TypedDict):
    rank: int
    held_out: float
    held_out_explained: float
    margin: float | None  # how far that may lie under the highest by chance
    training: float
    agreement: float | None
    halves: float | None
    core_consistency: float | None
    weakest: float | None


class Sweep(TypedDict):
    ranks: list[RankScore]
    best: int | None  # None until every rank has been tried
    reliable: int | None
    saved: Literal["best", "reliable"] | None
    still_improving: bool | None


class Agreement(TypedDict, total=False):
    starts: list[dict[str, Any]]
    agreement: float
    component_agreement: list[float]


class Report(TypedDict):
    """What every method has. Its own figures join these, and with several starts so does their `Agreement`."""

    shmbridge: int
    kind: str
    shape: list[int]
    nnz: int
    unlisted: NotRequired[str]  # as the tensor had them, unless they were zeros
    procs: int
    balance: NotRequired[float]
    device: str
    method: str
    rank: int | list[int] | None
    seed: int
    iterations: int
    stop_reason: str
    plan: list[str]
    history: list[dict[str, Any]]
    seconds: dict[str, float]
    communication: float
    settings: dict[str, Any]
    start: NotRequired[str]
    momentum: NotRequired[bool]
    cancelling: NotRequired[list[int]]
    sweep: NotRequired[Sweep]
    scored_mode: NotRequired[int]
    scores: NotRequired[list[float | None]]  # of its slices; None for steps that came before there was a model
    skipped: NotRequired[list[int]]  # steps, counting all from 0

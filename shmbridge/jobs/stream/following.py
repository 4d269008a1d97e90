"""Following a feed: each step goes into the stream once, with a pause after it at which the model may be saved."""

import logging
import pkgutil
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, cast

from shmbridge.errors import InputError, spelled
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.work import Work
from shmbridge.jobs.job import Job
from shmbridge.jobs.stream.feed import Feed, Presence
from shmbridge.jobs.stream.pushed import Pushed
from shmbridge.jobs.stream.sliced import Sliced
from shmbridge.kernels.runtime.compiler import Kernel
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.judge.report import REPORT_VERSION
from shmbridge.solvers.judge.search.fit import Pause
from shmbridge.solvers.methods.stream.options import StreamOptions
from shmbridge.solvers.methods.stream.result import model_of
from shmbridge.solvers.methods.stream.state.state import StreamState
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Model
from shmbridge.tensor.labels.labels import MIDNIGHT, composed, printable

log = logging.getLogger(__name__)

NEWS_EVERY = 0.5  # seconds


@contextmanager
def open_work(tensor: DistributedTensor, job: Job, peer: Attachment | None, threads: Threads) -> Iterator[Work]:
    """Yield a fit of the steps that the `peer` pushes, or else of the slices of `tensor`. Collective."""
    team = tensor.team
    options = cast(StreamOptions, job.options)
    mode = options.stream or 0
    guess = cast(Model | None, job.guess) if team.proc == 0 else None
    if peer and peer.is_pushed:
        with closing(Pushed(peer, mode)) as pushed:
            yield Work(Following(pushed, team, options, threads, guess, job.seconds), pushed, labels=None)
    else:
        sliced = Sliced(tensor, job.labels, mode, job.stored)
        yield Work(Following(sliced, team, options, threads, guess, job.seconds), peer, labels=None)


class Following:
    """Every call is collective."""

    def __init__(
        self,
        feed: Feed,
        team: Team,
        options: StreamOptions,
        threads: Threads,
        guess: Model | None,
        seconds: Mapping[str, float],
    ) -> None:
        """The `guess` is on proc 0. `seconds` are those spent before, by phase."""
        self._feed, self._team, self._threads = feed, team, threads
        self._seconds, self._news_at = {**seconds, "prepare": 0.0, "solve": 0.0}, 0.0
        recovered = feed.recovered()
        with team.together():
            if guess and not guess.stream_state:
                raise InputError(f"a stream goes on only from a stream's model, and {spelled('init')} is another kind")
            state = StreamState.of(recovered or (guess.stream_state if guess else b""))
            make_solver = pkgutil.resolve_name(options.method.solver)
            self._stream: Stream = make_solver(replace(options, stream=feed.mode), team, threads, state)
            if guess and not recovered:
                feed.check_follows(guess)
            self._stream.note(step_name=feed.mode_name or state.step_name)
        if not self._is_same_source():
            self._stream.note(run=feed.run, pushes=0, is_repeating=True)
        self._earlier: dict[str, list[int]] = {}  # the numbers of the steps that the model came with, by label
        for number, label in enumerate(state.labels):
            if label is not None:
                self._earlier.setdefault(_key(label), []).append(number)
        self._passed_over = 0

    def _is_same_source(self) -> bool:
        """As that of the state. A file is known by its shape, and by the last step with data that was taken from it."""
        feed, state = self._feed, self._stream.state
        is_same, checksums = self._team.broadcast(
            (state.run == feed.run, state.checksums[::-1][: state.pushes] if feed.count else [])
        )
        back = next((back for back, checksum in enumerate(checksums) if checksum), None)
        if not is_same or back is None:
            return is_same
        return self._stream.repeats_any(feed.step(len(checksums) - 1 - back), [-1 - back])

    def pauses(self) -> Iterator[Pause]:
        feed, stream = self._feed, self._stream
        number = self._team.broadcast(stream.state.pushes)
        feed.settle(number, stream)
        while (presence := feed.find(number)) != Presence.NEVER:
            if presence == Presence.NOT_YET:
                seconds = 0.0
            else:
                seconds = self._deal_with(number, presence)
                stream.note(pushes=(number := number + 1))
                feed.settle(number, stream)
            feed.show(number, self._latest)
            yield Pause(seconds, presence == Presence.HERE)
            if presence == Presence.NOT_YET:
                feed.await_news()
        if feed.count:  # the same tensor again would be new steps
            stream.note(run="")
        if self._passed_over:
            log.warning("passed over %d step(s), which the model has already", self._passed_over)
        yield Pause(0.0, False)

    def _deal_with(self, number: int, presence: Presence) -> float:
        """Returns the seconds of solving."""
        began, compiling = time.perf_counter(), Kernel.seconds_compiling
        if presence == Presence.SKIPPED or not self._take(number):
            self._stream.note(skipped=[self._stream.state.step_count])
        compiled = Kernel.seconds_compiling - compiling
        self._seconds["prepare"] += compiled
        self._seconds["solve"] += (seconds := max(time.perf_counter() - began - compiled, 0))
        if began >= self._news_at and (scores := self._stream.state.scores) and scores[-1] is not None:
            extra, self._news_at = (
                {"transient": True, "done": number + 1, "total": self._feed.count},
                began + NEWS_EVERY,
            )
            log.info("step %d: score %.3g (%.2f s)", number + 1, scores[-1], self._seconds["solve"], extra=extra)
        return seconds

    def _take(self, number: int) -> bool:
        stream = self._stream
        try:
            step = self._feed.step(number)
            if self._is_repeated(step):
                self._passed_over += self._team.proc == 0
                return True
            stream.take(step, self._feed.check_unchanged)
        except InputError as error:
            self._feed.refuse(number, error)
            return False
        if stream.state.is_repeating:
            stream.note(is_repeating=False)
        return True

    def _is_repeated(self, step: Step) -> bool:
        """Say whether the model has this step already, under the same label and with the same data.

        A producer that starts again from its own checkpoint repeats its first steps. Files may overlap anywhere.
        """
        stream, is_file = self._stream, bool(self._feed.count)
        may_repeat = step.label is not None and (is_file or stream.state.is_repeating)
        numbers = self._team.broadcast(self._earlier.get(_key(step.label or "")) if may_repeat else None)
        if not numbers:
            return False
        if stream.repeats_any(step, numbers):
            return True
        if is_file:
            raise InputError("the model has a step of this label already, with other data; give new steps new labels")
        if self._team.proc == 0:  # a file can be labelled anew and read again, but a pushed step would be gone
            log.warning(
                "the model has a step %s already, with other data; this step and all after it are taken as new",
                printable(step.label or ""),
            )
        return False

    def _latest(self) -> Model | None:
        return self.model("running") if self._team.broadcast(bool(self._stream.state.labels)) else None

    def model(self, stop_reason: str | None = None) -> Model:
        """With its arrays on proc 0."""
        stream, options, model = self._stream, self._stream.options, None
        report: dict[str, Any] = {
            "shmbridge": REPORT_VERSION,
            "procs": self._team.size,
            "device": "cpu",
            "method": options.method.name,
            "rank": options.rank,
            "seed": options.seed,
            "stop_reason": stop_reason or "ended",
            "plan": [],
            "history": [],
            "seconds": dict(self._seconds),
            "communication": self._team.seconds_talking,
            "settings": options.plain() | {"threads": self._threads.count},
        }
        with self._team.together():
            if self._team.proc == 0:
                if not stream.state.labels:
                    raise InputError("no step of the stream was taken, so there is no model")
                model = model_of(stream, report)
        if self._team.size == 1:
            return cast(Model, model)
        weights, report = self._team.broadcast((model.weights, model.report) if model else cast(Any, None))
        return model or Model(weights, None, report=report)


def _key(label: str) -> str:
    """A date is one label with its midnight or without."""
    return composed(label).removesuffix(MIDNIGHT)

"""Follow a feed: put each of its steps into a stream exactly once, and pause after each so that it can be saved."""

import logging
import pkgutil
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, cast

from shmbridge.errors import InputError, as_keyword
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.work import Work
from shmbridge.jobs.job import Job
from shmbridge.jobs.stream.feed import Feed, Presence
from shmbridge.jobs.stream.pushed import PushedSteps
from shmbridge.jobs.stream.sliced import TensorSlices
from shmbridge.kernels.runtime.compiler import Kernel
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.team import Team
from shmbridge.solvers.judge.report import REPORT_VERSION
from shmbridge.solvers.judge.search.fit import Pause
from shmbridge.solvers.methods.stream.method import StreamOptions
from shmbridge.solvers.methods.stream.result import model_of
from shmbridge.solvers.methods.stream.state.state import StreamState
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Model
from shmbridge.tensor.labels.labels import MIDNIGHT, composed, printable

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOGS = 0.5  # A stream may take thousands of steps a second, so not each one is logged.


@contextmanager
def open_work(tensor: DistributedTensor, job: Job, peer: Attachment | None, threads: Threads) -> Iterator[Work]:
    """Yield a fit of the steps that the `peer` pushes, or else of the slices of `tensor`. This is collective."""
    team = tensor.team
    options = cast(StreamOptions, job.options)
    mode = options.stream or 0
    guess = cast(Model | None, job.guess) if team.proc == 0 else None
    if peer and peer.is_pushed:
        with closing(PushedSteps(peer, mode)) as pushed:
            yield Work(Following(pushed, team, options, threads, guess, job.seconds), pushed, labels=None)
    else:
        slices = TensorSlices(tensor, job.labels, mode, job.stored)
        yield Work(Following(slices, team, options, threads, guess, job.seconds), peer, labels=None)


class Following:
    """A Following is a fit that takes its data from a feed, step by step. Every method is collective.

    Only proc 0 has the stream's true state, so each decision that depends on the state is broadcast from there.
    """

    def __init__(
        self,
        feed: Feed,
        team: Team,
        options: StreamOptions,
        threads: Threads,
        guess: Model | None,
        seconds: Mapping[str, float],
    ) -> None:
        """Begin from the state that an earlier consumer of the feed left, or else from proc 0's `guess`, or afresh.

        `seconds` has the time that was spent before, by phase.
        """
        self._feed = feed
        self._team = team
        self._threads = threads
        self._seconds = {**seconds, "prepare": 0.0, "solve": 0.0}
        self._next_log_at = 0.0
        self._repeat_count = 0  # on proc 0, the steps that were passed over because the model had them already
        recovered = feed.recovered_state()
        with team.together():
            if guess and not guess.stream_state:
                raise InputError(
                    f"a stream goes on only from a stream's model, and {as_keyword('init')} is another kind"
                )
            state = StreamState.of(recovered or (guess.stream_state if guess else b""))
            make_solver = pkgutil.resolve_name(options.method.solver)
            self._stream: Stream = make_solver(replace(options, stream=feed.mode), team, threads, state)
            if guess and not recovered:
                feed.check_follows(guess)
            self._stream.note(step_name=feed.mode_name or state.step_name)
        if not self._is_resuming():
            self._stream.note(run=feed.run, pushes=0, is_repeating=True)
        self._earlier_steps = _steps_by_label(state)  # those that the model came with

    def _is_resuming(self) -> bool:
        """Tell whether the feed is the one that the state was saved in the middle of.

        A producer is known by its run. The run of a tensor tells only its shape, so the last step with data that the
        state took from its source must also be the same as that slice of the tensor.
        """
        feed = self._feed
        state = self._stream.state
        own_checksums = state.checksums[::-1][: state.pushes] if feed.count else []  # from the newest step back
        is_same_run, checksums = self._team.broadcast((state.run == feed.run, own_checksums))
        if not is_same_run:
            return False
        for age, checksum in enumerate(checksums):
            if checksum:  # That of a step without data is 0.
                number_in_feed = len(checksums) - 1 - age
                return self._stream.repeats_any(feed.step(number_in_feed), [-1 - age])
        return True

    def pauses(self) -> Iterator[Pause]:
        """Take the feed's steps until it ends. Yield a pause after each step, and before each wait for one."""
        feed = self._feed
        stream = self._stream
        number = self._team.broadcast(stream.state.pushes)
        feed.commit(number, stream)
        while (presence := feed.find(number)) != Presence.NEVER:
            seconds = 0.0
            if presence != Presence.NOT_YET:
                seconds = self._take_or_skip(number, presence)
                number += 1
                stream.note(pushes=number)
                feed.commit(number, stream)
            feed.offer_model(number, self._model_so_far)
            yield Pause(seconds, ends_iteration=presence == Presence.HERE)
            if presence == Presence.NOT_YET:
                feed.await_news()
        if feed.count:  # This tensor is finished. If the model is given the same one again, it is not being resumed.
            stream.note(run="")
        if self._repeat_count:
            log.warning("passed over %d step(s), which the model has already", self._repeat_count)
        yield Pause(0.0, ends_iteration=False)

    def _take_or_skip(self, number: int, presence: Presence) -> float:
        """Put a step into the stream, or note it as skipped. Return the seconds that this took, less any compiling."""
        began = time.perf_counter()
        compiling_before = Kernel.seconds_compiling
        if presence == Presence.SKIPPED or not self._take(number):
            self._stream.note(skipped=[self._stream.state.step_count])
        compiling = Kernel.seconds_compiling - compiling_before
        solving = max(time.perf_counter() - began - compiling, 0)
        self._seconds["prepare"] += compiling
        self._seconds["solve"] += solving
        if began >= self._next_log_at:
            self._log_score(number, began)
        return solving

    def _log_score(self, number: int, now: float) -> None:
        """Log the score of the step that was just taken, if it has one."""
        scores = self._stream.state.scores
        if scores and scores[-1] is not None:
            self._next_log_at = now + SECONDS_BETWEEN_LOGS
            extra = {"transient": True, "done": number + 1, "total": self._feed.count}
            log.info("step %d: score %.3g (%.2f s)", number + 1, scores[-1], self._seconds["solve"], extra=extra)

    def _take(self, number: int) -> bool:
        """Put a step into the stream, unless the stream has it already. Return False if the step was refused."""
        stream = self._stream
        try:
            step = self._feed.step(number)
            if self._is_repeated(step):
                if self._team.proc == 0:
                    self._repeat_count += 1
                return True
            stream.take(step, self._feed.check_unchanged)
        except InputError as error:
            self._feed.refuse(number, error)
            return False
        if stream.state.is_repeating:
            stream.note(is_repeating=False)
        return True

    def _is_repeated(self, step: Step) -> bool:
        """Tell whether the model has this step already, under the same label and with the same data.

        A producer that starts again from its own checkpoint repeats only its first steps. Files may overlap anywhere.
        """
        stream = self._stream
        is_file = bool(self._feed.count)
        same_label = None  # the numbers of the earlier steps that this one may repeat
        if step.label is not None and (is_file or stream.state.is_repeating):
            same_label = self._earlier_steps.get(_label_key(step.label))
        same_label = self._team.broadcast(same_label)
        if not same_label:
            return False
        if stream.repeats_any(step, same_label):
            return True
        if is_file:
            raise InputError("the model has a step of this label already, with other data; give new steps new labels")
        if self._team.proc == 0:  # A file can be labelled anew and read again, but a refused push would be gone.
            log.warning(
                "the model has a step %s already, with other data; this step and all after it are taken as new",
                printable(step.label or ""),
            )
        return False

    def _model_so_far(self) -> Model | None:
        """Return the model of a stream that is still running, or None if it has taken no step yet."""
        has_steps = self._team.broadcast(bool(self._stream.state.labels))
        return self.model("running") if has_steps else None

    def model(self, stop_reason: str | None = None) -> Model:
        """Return the model of the steps so far. Only proc 0 gets its factors."""
        report = self._report(stop_reason or "ended")
        model = None
        with self._team.together():
            if self._team.proc == 0:
                if not self._stream.state.labels:
                    raise InputError("no step of the stream was taken, so there is no model")
                model = model_of(self._stream, report)
        if self._team.size == 1:
            return cast(Model, model)
        for_others: Any = (model.weights, model.report) if model else None
        weights, report = self._team.broadcast(for_others)
        return model or Model(weights, None, report=report)

    def _report(self, stop_reason: str) -> dict[str, Any]:
        """Return the part of the model's report that describes this run. `model_of` adds the stream's figures."""
        options = self._stream.options
        return {
            "shmbridge": REPORT_VERSION,
            "procs": self._team.size,
            "device": "cpu",
            "method": options.method.name,
            "rank": options.rank,
            "seed": options.seed,
            "stop_reason": stop_reason,
            "plan": [],
            "history": [],
            "seconds": dict(self._seconds),
            "communication": self._team.seconds_communicating,
            "settings": options.plain() | {"threads": self._threads.count},
        }


def _steps_by_label(state: StreamState) -> dict[str, list[int]]:
    """Return the numbers of the labelled steps in `state`, by the `_label_key` of their labels."""
    numbers: dict[str, list[int]] = {}
    for number, label in enumerate(state.labels):
        if label is not None:
            numbers.setdefault(_label_key(label), []).append(number)
    return numbers


def _label_key(label: str) -> str:
    """Return the form in which labels are compared. A date is the same label with or without the time of midnight."""
    return composed(label).removesuffix(MIDNIGHT)

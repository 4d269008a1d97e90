"""Launch consumer procs for a publication of this process, relay their progress, and see that they end."""

import json
import logging
import math
import os
import pickle
import re
import signal
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np

from shmbridge.bridge import segment
from shmbridge.errors import PeerError, ShmBridgeError
from shmbridge.jobs import interactive
from shmbridge.jobs.processes import worker
from shmbridge.jobs.processes.child import Child, Program, describe_status
from shmbridge.jobs.processes.command import Command
from shmbridge.jobs.processes.messages import EVENT, Assignment
from shmbridge.jobs.processes.signals import FATAL, defer_ctrl_c, deferring_stops, pending_signal, pending_stop
from shmbridge.jobs.processes.worker import ERROR_PREFIX
from shmbridge.jobs.producer.publication import Publication
from shmbridge.parallel import mpi_segments
from shmbridge.polling import Poller
from shmbridge.tensor import Fitted

log = logging.getLogger(__name__)

_LINES_KEPT = 200  # of the consumers' latest output, in case they fail; a bound for procs that print without end
_LINES_SHOWN = 8  # from either end of those lines, in the message of such a failure

_SECONDS_TO_EXIT = 2  # for consumers that have nothing left to do, before each harsher way to end them
_SECONDS_TO_REPLY = 60  # for consumers that were told to stop, to end their iteration and save the model

# gforker prints this when a signal has killed a proc. The groups are the proc and the signal.
_GFORKER_NOTICE = re.compile(r"^\[\d+\](\d+):Return code = 0, signaled with (.*)")


class Consumers:
    """Consumers are the procs that this process launches to fit a tensor of its own.

    They start at once, so that their start-up overlaps with the filling of the publication, and wait until `fit`.
    """

    def __init__(self, shared: Publication, command: Command, may_fork: bool) -> None:
        """Start the procs by `command`, as consumers of `shared`.

        With `may_fork`, a single proc is forked from this process, which is faster. That is allowed only if this
        process has started nothing that a fork would lack, such as MPI or CUDA.
        """
        self._shared = shared
        self._job_segment = shared.writer_id.name("job")
        self._is_asked = False
        self._earlier_mpi_segments = mpi_segments.names()
        self._first_proc_pid: int | None = None  # once proc 0 has told it, and only if that proc is on this host
        self._since_signal: Poller | None = None  # once a signal has been passed on to proc 0
        self._output: deque[str] = deque(maxlen=_LINES_KEPT)  # the lines that are not events
        program = self._program(command, may_fork)
        # A batch system sends SIGTERM to every process, and a launcher that got it would kill the procs before they
        # save. So the launcher starts with such signals blocked, and the workers unblock them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FATAL)
        try:
            self._child = Child(program, command.env, self._on_line, self._on_line, lingers=command.lingers)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _program(self, command: Command, may_fork: bool) -> Program:
        meta = str(self._shared.meta)
        if may_fork and not command.has_launcher and threading.active_count() == 1:  # A fork lacks other threads.
            return partial(_work_in_fork, meta, self._job_segment)
        return [*command.words, meta, self._job_segment]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_asked:  # The procs are still waiting, and have nothing to tidy up.
            self._child.stop(signal.SIGINT, wait_before=0, wait_after=_SECONDS_TO_EXIT)

    def fit(self, assignment: Assignment, guess: Fitted | None) -> Fitted:
        """Have the procs carry out `assignment`, and return their model. This closes the publication, and ends them."""
        job = assignment.job
        pickled = pickle.dumps(assignment)
        segment.create(self._job_segment, len(pickled))[:] = np.frombuffer(pickled, np.uint8)
        with deferring_stops(saves=job.output is not None, keeps_partial_model=job.keeps_partial_model):
            try:
                try:
                    self._is_asked = True
                    self._shared.ask(init=guess, stream=job.options.stream)
                    log.info("starting the consumers", extra={"transient": True})
                    return self._await_model()
                finally:
                    self._end()
            except PeerError as error:  # This comes after `_end`, by when all that the procs printed has been read.
                raise pending_stop() or PeerError(f"{error}{self._explanation()}") from None

    def _await_model(self) -> Fitted:
        """Return the procs' model. If Ctrl-C cut their fit short, keep that model and raise KeyboardInterrupt."""
        defer_ctrl_c()
        model = self._shared.wait(math.inf, give_up=self._reason_to_give_up)
        if model.stop_reason == "interrupted":
            interactive.kept.append(model)
            raise KeyboardInterrupt
        return model

    def _end(self) -> None:
        self._shared.close()  # This also tells the procs to end.
        self._child.stop(signal.SIGINT, wait_before=_SECONDS_TO_EXIT, wait_after=_SECONDS_TO_EXIT)
        mpi_segments.remove_abandoned(mpi_segments.names() - self._earlier_mpi_segments)

    def _on_line(self, line: str) -> None:
        """Act on a line that the procs or their launcher printed. This runs in the threads that read the pipes."""
        if not line.startswith(EVENT):
            self._output.append(_GFORKER_NOTICE.sub(r"proc \1 was ended by a signal: \2.", line))
            return
        with suppress(ValueError):  # Another proc's output may have cut into the line.
            event = json.loads(line.removeprefix(EVENT))
            if "pid" in event:
                is_on_this_host = event["host"] == os.uname().nodename
                self._first_proc_pid = event["pid"] if is_on_this_host else None
            else:
                level = event.pop("level")
                text = event.pop("text")
                log.log(level, "%s", text, extra=event)

    def _reason_to_give_up(self) -> ShmBridgeError | None:
        """Return the error to raise if no model can come any more. Also pass a deferred signal on to proc 0, once."""
        status = self._child.status
        if status == 0:  # This is no sign of success: gforker exits with 0 whatever became of its procs.
            return PeerError("the consumers ended before they replied")
        if status is not None:
            return PeerError(f"the consumers' launcher {describe_status(status)} before they replied")

        number = pending_signal()
        if not number:
            return None
        if self._first_proc_pid and not self._since_signal:
            self._since_signal = Poller(_SECONDS_TO_REPLY)
            with suppress(ProcessLookupError):
                os.kill(self._first_proc_pid, number)
        may_be_saving = self._since_signal and not self._since_signal.timed_out
        return None if may_be_saving else PeerError("stopped by a signal")

    def _explanation(self) -> str:
        """Return the part of the procs' output that best explains their failure, in parentheses, or else nothing."""
        output = list(self._output)  # This is a copy, since a thread may still be adding lines.
        lines = [line.strip() for line in output if any(map(str.isalpha, line))]
        if not lines:
            return ""
        own_errors = [line.removeprefix(ERROR_PREFIX) for line in lines if line.startswith(ERROR_PREFIX)]
        if own_errors:
            lines = own_errors[:1]
        elif len(lines) > 2 * _LINES_SHOWN:
            lines = [*lines[:_LINES_SHOWN], "...", *lines[-_LINES_SHOWN:]]
        return f" ({' '.join(lines)})"


def _work_in_fork(meta: str, job_segment: str) -> int:
    logging.getLogger("shmbridge").handlers.clear()  # These are the parent's. The worker adds its own.
    return worker.main(meta, job_segment)

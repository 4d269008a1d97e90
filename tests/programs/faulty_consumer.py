"""A consumer whose last proc goes wrong: faulty_consumer.py META raise|exit|kill|return STAGE"""

import os
import signal
import sys

import shmbridge as sb
from shmbridge.bridge.reader import Reader
from shmbridge.parallel.launchers import launch
from shmbridge.solvers.core.rows.shared import SharedSystem

meta, fault, stage = sys.argv[1:]
is_faulty = launch().proc == launch().least_procs - 1


def go_wrong(*_):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise SystemExit(3) if fault == "exit" else RuntimeError("boom")


hooks = {"attaching": (Reader, "attach"), "solving": (SharedSystem, "__call__"), "replying": (Reader, "making_result")}
if stage in hooks and (is_faulty or stage == "replying"):  # only a node's first proc writes the result
    setattr(*hooks[stage], go_wrong)


def main():
    x = sb.attach(meta)
    if stage == "unguarded":
        go_wrong() if is_faulty else x.reply(sb.decompose(x))
    with x:
        if stage == "calling-fail":
            try:
                return go_wrong() if is_faulty else x.reply(sb.decompose(x))
            except Exception as error:
                return x.fail(error)
        if is_faulty and stage == "own-code":
            return None if fault == "return" else go_wrong()
        return x.reply(sb.decompose(x))


main()

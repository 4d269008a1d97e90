import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Event, current_thread

import pytest
from helpers import PATIENCE, two_box_tensor
from threadpoolctl import threadpool_info, threadpool_limits

import shmbridge as sb


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.parametrize("ending", ["ab", "ba"])
def test_fits_that_overlap_give_blas_its_threads_back(ending, caplog, monkeypatch):
    solving, may_go_on = ({name: Event() for name in "ab"} for _ in range(2))
    last_seen = {}

    def hold(record):
        last_seen[name := current_thread().name[0]] = min(blas_threads())
        solving[name].set()
        return may_go_on[name].wait(PATIENCE)

    def in_a_passing_thread(count):  # one that lives on would keep the others from setting limits
        with ThreadPoolExecutor() as pool:
            pool.submit(threadpool_limits, count, "blas").result()

    caplog.set_level(logging.INFO, "shmbridge")
    monkeypatch.setattr(logging.getLogger("shmbridge.solvers.judge.search.fit"), "filters", [hold])
    in_a_passing_thread(2)
    with ThreadPoolExecutor(1, "a") as a, ThreadPoolExecutor(1, "b") as b:
        fits = {}
        for name, pool in ("a", a), ("b", b):
            fits[name] = pool.submit(sb.decompose, two_box_tensor(), 3, max_iters=2)
            assert solving[name].wait(PATIENCE)
        for name in ending:
            may_go_on[name].set()
            fits[name].result()
        after = blas_threads()
    in_a_passing_thread(1)
    assert last_seen == {"a": 1, "b": 1} and after == {2}

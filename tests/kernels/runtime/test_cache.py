"""New processes find the cache of compiled kernels warm, safe and sound."""

import fcntl
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SHMBRIDGE, in_own_mounts, two_box_tensor, wait_until

import shmbridge as sb


def loss_script(loss, datum, model):
    """Return a script that runs its first argument as code, and then prints the loss at one cell, from a kernel."""
    return f"""if True:
        import logging, sys, numpy as np
        from shmbridge.tensor.losses import loss_named
        logging.basicConfig(level=logging.INFO)
        exec(sys.argv[1])
        from shmbridge.kernels.cpu.stochastic.sampling import weigh
        from shmbridge.kernels.runtime.compiler import Inlined
        terms = np.full(1, {model}, float)
        weigh(terms, np.full(1, {datum}), np.ones(1), False, FUNCTION=Inlined(loss_named("{loss}").value, "{loss}"))
        print(round(terms[0], 6))"""


def test_procs_start_together_on_a_cold_cache_and_the_next_run_compiles_nothing(processes, tmp_path):
    sb.write(two_box_tensor(), "x.tns")
    command = *SHMBRIDGE, "run", "x.tns", "-n", "3", "--rank", "2"
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    cold = processes.run(*command, env=env)
    warm = processes.run(*command, env=env)
    assert list(tmp_path.rglob("*.nbc"))
    assert "compiling" not in warm.stderr
    assert not list(tmp_path.rglob("*.lock"))
    assert cold.stdout.splitlines()[3] == warm.stdout.splitlines()[3]


@pytest.mark.parametrize(("nonneg", "kernel", "most"), [(False, "solve_rows", 3), (True, "solve_each", 1)])
def test_ranks_share_their_kernels(processes, tmp_path, nonneg, kernel, most):
    script = f"""if True:
        import numpy as np, shmbridge as sb
        for rank in 2, 8, 16, 24, 32:
            sb.decompose(np.random.default_rng(0).random((6, 7, 8)), rank, nonneg={nonneg}, max_iters=1, threads=1)"""
    processes.run(sys.executable, "-c", script, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    assert 1 <= len(list(tmp_path.rglob(f"*.{kernel}_*.nbc"))) <= most


def test_a_process_that_waits_for_a_kernel_compiles_those_that_it_has_rehearsed(processes, tmp_path):
    script = """if True:
        import numpy as np
        from shmbridge.kernels.cpu.stochastic import adam
        from shmbridge.kernels.cpu.nonzeros import cells
        from shmbridge.kernels.runtime.compiler import rehearsal
        coords, listed = np.ones((1, 3), np.int64), np.zeros(4, np.int64)
        with rehearsal():
            adam.list_distinct(listed, coords, np.zeros(2, np.uint8))
        print(listed.any(), cells.count_inside(coords, (0,), (2,)))"""
    command = sys.executable, "-c", script
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert processes.run(*command, env=env).stdout == "False 3\n"
    (checksum,) = tmp_path.rglob("*.sum")  # with no wait, only what is called gets compiled
    checksum.unlink()
    with checksum.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = processes.start(*command, env=env)
        wait_until(lambda: list(tmp_path.rglob("*list_distinct*.nbc")), "the rehearsed kernel")
    assert waiting.finish(0).stdout == "False 3\n"


def test_cached_kernels_load_without_the_compiler_which_still_works_afterwards(processes):
    sb.decompose(two_box_tensor(), 3, max_iters=1, threads=1)
    script = """if True:
        import sys, numba, numpy as np, helpers, shmbridge as sb
        sb.decompose(helpers.two_box_tensor(), 3, max_iters=1, threads=1)
        print("numba.np.arraymath" in sys.modules, numba.njit(lambda a: np.median(a))(np.arange(3.0)))"""
    assert processes.run(sys.executable, "-c", script).stdout == "False 1.0\n"


def test_a_cache_that_cannot_be_written(processes):
    prefix = in_own_mounts(f"mount --bind -o ro {ROOT / 'shmbridge'} {ROOT / 'shmbridge'}")
    env = {"HOME": "/proc/absent", "XDG_CACHE_HOME": "/proc/absent", "NUMBA_CACHE_DIR": ""}
    sb.write(two_box_tensor(), "x.tns")
    run = processes.run(*prefix, *SHMBRIDGE, "run", "x.tns", "--rank", "2", "--max-iters", "2", env=env)
    assert "compiling" in run.stderr
    assert "after 2 iterations" in run.stdout


def test_an_upgrade_under_a_waiting_process_does_not_poison_the_cache(processes):
    shutil.copytree(ROOT / "shmbridge", "shmbridge", ignore=shutil.ignore_patterns("*.nb?", "*.sum"))
    upgrade = """if True:
        import pathlib
        file = pathlib.Path("shmbridge/tensor/losses/definitions.py")  # the same bytecode, with another constant
        file.write_text(file.read_text().replace("EPS = 1e-10", "EPS = 1e+10 "))"""
    script = loss_script("gamma", datum=2.0, model=1)
    during = processes.run(sys.executable, "-c", script, upgrade)
    after = processes.run(sys.executable, "-c", script, "")
    assert during.stdout == "2.0\n"  # x / (m + EPS) + log(m + EPS)
    assert after.stdout == "23.025851\n"


def test_checkouts_share_a_cache_and_an_edit_recompiles_only_the_kernels_that_it_reaches(processes, tmp_path):
    script = """if True:
        import logging, numpy as np
        from shmbridge.kernels.cpu.stochastic import adam
        from shmbridge.kernels.cpu.nonzeros import cells
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        coords = np.ones((1, 3), np.int64)
        print(adam.list_distinct(np.zeros(4, np.int64), coords, np.zeros(2, np.uint8)))
        print(cells.count_inside(coords, (0,), (2,)), cells.__file__)"""

    def run():
        result = processes.run(sys.executable, "-c", script, env={"NUMBA_CACHE_DIR": str(tmp_path / "cache")})
        distinct, inside, source = result.stdout.split()
        return (int(distinct), int(inside)), re.findall(r"compiling the kernel (\w+)", result.stderr), Path(source)

    assert run()[:2] == ((1, 3), ["list_distinct", "count_inside"])

    shutil.copytree(ROOT / "shmbridge", "shmbridge", ignore=shutil.ignore_patterns("*.nb?", "*.sum"))
    results, compiled, source = run()
    assert source.resolve().is_relative_to(Path.cwd())
    assert (results, compiled) == ((1, 3), [])

    source.write_text("# Comments and line numbers do not count.\n" + source.read_text())
    assert run()[:2] == ((1, 3), [])

    source.write_text(source.read_text().replace("inside = True", "inside = False"))  # in a helper
    assert run()[:2] == ((1, 0), ["count_inside"])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbi", lambda data: data[:40]),
        ("*.nbc", lambda data: b""),
        ("*.nbc", lambda data: data[:300] + bytes(1000) + data[1300:]),
    ],
    ids=["index cut short", "code empty", "code zeroed"],
)
def test_a_damaged_entry_is_repaired(processes, tmp_path, pattern, damage):
    def run():
        script = loss_script("poisson", datum=0.0, model=2)
        return processes.run(sys.executable, "-c", script, "", env={"NUMBA_CACHE_DIR": str(tmp_path)})

    run()
    for path in Path().rglob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    repairing = run()
    after = run()
    assert repairing.stdout == after.stdout == "2.0\n"
    assert "compiling" in repairing.stderr
    assert "compiling" not in after.stderr


def test_without_the_compiler_the_cause_is_named(processes):
    sb.write(two_box_tensor(), "x.tns")
    run = processes.run(*SHMBRIDGE, "run", "x.tns", status=2, env={"NUMBA_DISABLE_JIT": "1"})
    assert run.stderr.splitlines()[-1].startswith("shmbridge: NUMBA_DISABLE_JIT is set")
    assert "Traceback" not in run.stderr

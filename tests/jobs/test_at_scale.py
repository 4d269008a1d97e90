"""What keeps many procs' memory and traffic in bounds, and what a cluster's launches and mounts need."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import FLIGHTS, SHMBRIDGE, mpiexec, random_model, random_tensor
from nodes import on_two_nodes, with_mount

import shmbridge as sb
from shmbridge import limits
from shmbridge.solvers.core.factors.layout import Layout

FIVE = ["--method", "als", "--max-iters", 5, "--tol", 0, "--no-diagnostics"]


def test_a_large_model_is_read_saved_and_handed_back_in_stripes(processes):
    x = random_tensor((9000, 30, 7000), 20_000)
    sb.write(x, "x.npz")
    sb.save_model(guess := random_model(x.shape, 16), "m.npz")
    on_two_nodes(
        processes,
        f"""on node1,node2 -n 2 shmbridge publish x.npz --meta x.meta --once -o got.npz &
        on node2,node1 -n 5 shmbridge consume x.meta --init m.npz -o m.npz --checkpoint-every 0.001 \\
            {" ".join(map(str, FIVE))}; wait""",
    )
    saved, got = sb.load_model("m.npz"), sb.load_model("got.npz")
    alone = sb.decompose(x, init=guess, method="als", max_iters=5, tol=0)
    assert zipfile.ZipFile("m.npz").testzip() is None and not Path("m.checkpoint.npz").exists()
    assert set(np.load("m.npz")) == set(np.load("got.npz")) and saved.fit == pytest.approx(alone.fit, abs=1e-10)
    assert all(map(np.array_equal, saved.factors, got.factors))
    np.testing.assert_allclose(np.vstack(saved.factors), np.vstack(alone.factors), atol=1e-8)


def test_a_producer_maps_a_large_model():
    with sb.publish(random_tensor((9000, 30, 7000), 10), meta="x.meta") as shared, sb.attach("x.meta") as x:
        x.reply(sent := random_model(x.shape, 16))
        model = shared.wait()
    assert "-result-" in Path("/proc/self/maps").read_text() and np.array_equal(model.factors[0], sent.factors[0])


def test_the_stack_has_each_row_of_the_node_once():
    windows = [sb.Box([(0, 5), (90, 99)]), sb.Box([(3, 8), (0, 4)]), sb.Box([(0, 0), (0, 0)])]

    class Node:
        size, gather_all = 3, staticmethod(lambda _: windows)

    rows, tended = {}, []
    for Node.proc, window in enumerate(windows):
        layout = Layout(window, Node)
        tended += [(mode, i, some.start + i - a) for mode, (a, b), some in layout.own_stretches for i in range(a, b)]
        for mode, shift in enumerate(layout.shifts()):
            assert all(rows.setdefault((mode, i), i + shift) == i + shift for i in range(*window[mode]))
    assert sorted(tended) == sorted((*key, row) for key, row in rows.items())
    assert sorted(rows.values()) == list(range(layout.count))


def test_procs_that_cannot_share_keep_their_own_rows(processes, flights):
    limited = ["prlimit", f"--fsize={2**40}", *SHMBRIDGE]
    processes.run(*limited, "run", FLIGHTS, "-n", 2, *FIVE, "-o", "m.npz")
    assert sb.load_model("m.npz").fit == pytest.approx(sb.decompose(flights, method="als", max_iters=5, tol=0).fit)


def test_one_launch_starts_both_sides(processes):
    publish = [*SHMBRIDGE, "publish", FLIGHTS, "--meta", "x.meta", "--once", *FIVE]
    run = processes.run(*mpiexec(2), *publish, "-o", "m.npz", ":", "-n", 2, *SHMBRIDGE, "consume", "x.meta")
    assert sb.load_model("m.npz").report["procs"] == 2 and "balance" in run.stdout
    consume = [*SHMBRIDGE, "consume", "x.meta", "--no-such-option"]
    failed = processes.start(*mpiexec(1), *publish, "--timeout", 1, ":", "-n", 2, *consume).finish()
    assert failed.stderr.count("No such option") == 1 and "no consumer attached" in failed.stderr


@pytest.mark.parametrize(
    "files",
    [
        ["1000", "900", "file", "700", "active_file", "100", "inactive_file", "50", "shmem", "550"],
        ["1000", "900", "active_file", "1", "total_active_file", "100", "total_inactive_file", "50"],
    ],
)
def test_a_control_groups_use_counts_but_for_its_cache(monkeypatch, files):
    monkeypatch.setattr(limits, "_cgroup_files", lambda *_: [files, ["max", *files[1:]]])
    assert limits.available_memory() == 250


@pytest.mark.parametrize(("option", "status"), [("localflock", 2), ("flock", 1)])
def test_another_nodes_metadata_stays_where_locks_are_local(processes, as_root, option, status):
    with sb.publish(random_tensor((3, 3), 4), meta="x.meta"):
        text = Path("x.meta").read_text().replace(os.uname().nodename, "elsewhere")
    Path("x.meta").write_text(text)
    run = processes.run(
        *with_mount(option), *SHMBRIDGE, "publish", FLIGHTS, "--meta", "x.meta", "--timeout", 0, status=status
    )
    assert ("written on elsewhere" in run.stderr) == Path("x.meta").exists() == (option == "localflock")

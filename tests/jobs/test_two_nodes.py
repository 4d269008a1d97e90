"""Two hosts with a /dev/shm each. Every test is one shell script, run beside them."""

import json
from pathlib import Path

import naive
import pytest
from nodes import on_two_nodes

import shmbridge as sb


def test_parts_stay_on_their_nodes_and_the_model_returns_to_each(processes, flights):
    on_two_nodes(
        processes,
        """on node1:2,node2:2 -n 4 python $programs/many_writers.py $data x.meta 6 >writers &
        on node2:1,node1:2 -n 3 shmbridge consume x.meta; wait""",
    )
    writers = json.loads(Path("writers").read_text())
    assert [(w["host"], len(w["segments"])) for w in writers] == [("node1", 4)] * 2 + [("node2", 2)] * 2
    expected = sb.decompose(flights, 16, max_iters=5, tol=0).fit
    for writer in range(4):
        assert naive.fit(flights, sb.load_model(f"model-{writer}.npz")) == pytest.approx(expected, abs=1e-8)


def test_one_publication_outlasts_misplaced_and_failing_consumers(processes, flights):
    on_two_nodes(
        processes,
        """mpiexec $NODES_MPICH -hosts node1,node2 -n 2 shmbridge publish $data --meta x.meta --rank 16 2>producer &
        on node2:2 -n 2 shmbridge consume x.meta 2>no-decider; echo $? >>no-decider
        on node1:2 -n 2 shmbridge consume x.meta 2>no-second; echo $? >>no-second
        $ON_NODE node2 "$(which shmbridge) publish $data --meta x.meta" 2>rival
        on node1:1,node2:1 -n 2 python $programs/faulty_consumer.py x.meta raise own-code
        on node1:1,node2:1 -n 2 shmbridge consume x.meta --loss poisson --max-iters 1 --epoch-iters 50 -o m.npz
        kill -TERM $!; wait""",
    )
    assert "on node1, where no consumer proc runs; the procs are on ['node2']\n2" in Path("no-decider").read_text()
    assert "on node2, where no consumer proc runs; the procs are on ['node1']\n2" in Path("no-second").read_text()
    assert "belongs to a producer that is still running" in Path("rival").read_text()
    assert "consumer proc 1 failed: RuntimeError: boom" in Path("producer").read_text()
    model = sb.load_model("m.npz")
    assert model.loss == pytest.approx(naive.poisson_loss(flights, model))


def test_a_node_without_parts_may_have_procs(processes, flights):
    on_two_nodes(
        processes,
        """on node2:1 -n 1 shmbridge publish $data --meta x.meta --once -o m.npz --max-iters 5 &
        on node1:1,node2:1 -n 2 shmbridge consume x.meta; wait""",
    )
    assert sb.load_model("m.npz").fit == pytest.approx(sb.decompose(flights, max_iters=5).fit, abs=1e-8)


def test_rank_groups_give_the_same_models(processes, flights):
    on_two_nodes(processes, "on node1:2,node2:2 -n 4 python $programs/rank_groups.py $data >fits")
    plain, best, bounded, refusal = json.loads(Path("fits").read_text())
    for found, settings in (plain, {"method": "als"}), (best, {}), (bounded, {"nonneg": True}):
        alone = sb.decompose(flights, 16, max_iters=4, tol=0, **settings)
        assert found == pytest.approx([alone.fit, alone.diagnostics.explained], abs=1e-8)
    assert "multiple of 4 nodes with equally many procs, found 2 with 2" in refusal

import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import FLIGHTS, FOREVER, PROGRAMS, SHMBRIDGE

PUBLISH = f"shmbridge publish '{FLIGHTS}' --meta {{meta}}"


def launch(processes, producer, consumer):
    Path("job.yaml").write_text(f"producer: {producer}\nconsumer: {consumer}\n")
    return processes.start(*SHMBRIDGE, "launch", "job.yaml")


def test_publish_ends_after_its_consumer(processes):
    run = launch(processes, PUBLISH, "[shmbridge, consume, '{meta}', --max-iters, 2]").finish(0)
    assert "[consumer] fit" in run.stdout and "[producer] published" in run.stderr and os.listdir() == ["job.yaml"]


@pytest.mark.parametrize(
    ("producer", "consumer", "status", "message"),
    [
        ("shmbridge publish absent.tns --meta {meta}", "shmbridge consume {meta}", 2, "producer ended with status 2"),
        ("sh -c 'kill -9 $$'", "shmbridge consume {meta}", 1, "the producer was killed by signal 9"),
        ("true", "shmbridge consume {meta}", 1, "the producer ended without publishing"),
        (f"python '{PROGRAMS}/holding_producer.py' {{meta}} ready fork", "true", 1, "still wanted a model"),
        (PUBLISH, "true", 1, "still wanted a model"),
        (PUBLISH, "false", 1, "the consumer ended with status 1"),
        (PUBLISH, "no-such-program", 2, "cannot start no-such-program"),
        (PUBLISH, "{a: b}", 2, "expected the consumer as a command line"),
        (PUBLISH, "true\nconsumers: true", 2, "expected the keys"),
    ],
)
def test_when_one_side_fails_nothing_is_left(processes, producer, consumer, status, message):
    run = launch(processes, producer, consumer).finish(status)
    assert message in run.stderr.splitlines()[-1] and os.listdir() == ["job.yaml"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_both_sides_end_with_launch(processes, number):
    wrapped = f'sh -c "{PUBLISH}; true"'  # so that the producer is a grandchild
    run = launch(processes, wrapped, f"mpiexec -n 2 shmbridge consume {{meta}} {' '.join(FOREVER)}")
    run.says("iteration 1:").signal(number).finish()
    assert run.status != 0 and os.listdir() == ["job.yaml"]


def test_a_side_that_ignores_sigterm_does_not_outlive_a_killed_launch(processes):
    Path("job.yaml").write_text("producer: sleep 1000\nconsumer: sh -c \"trap '' TERM; echo started; sleep 1000\"\n")
    script = "from shmbridge.cli import main; from shmbridge.jobs.processes import pair"
    script += "; pair.SAVE_SECONDS = 0.3; main.main()"
    processes.start(sys.executable, "-c", script, "launch", "job.yaml").says("started").signal(signal.SIGKILL).finish(
        -9
    )


def test_a_wrapped_side_gets_its_time_to_save(processes):
    Path("slow.sh").write_text("trap 'sleep 0.5; touch saved; exit' TERM; echo started; while sleep 0.05; do :; done")
    run = launch(processes, "sleep 1000", "sh -c 'sh slow.sh; true'")
    run.says("started").signal(signal.SIGINT).finish(1)
    assert Path("saved").exists()

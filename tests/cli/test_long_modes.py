"""A file of three lines with one huge index is read, or refused at once with the cause, under a cap on memory."""

import json
from pathlib import Path

import pytest
from helpers import SHMBRIDGE, program, random_model, random_tucker

import shmbridge as sb

CAP = 4 << 30  # bytes of address space
MOST_FILLED = 500 << 20  # bytes; the libraries take some, and one byte for each of 3e9 indices is far more

NO_ROOM = "GiB of memory"
EMPTY_STEPS = "nearly all of them empty"

# Each command with the cause that it must name, or with None if it must succeed.
COMMANDS = {
    "run x.tns": NO_ROOM,
    "run x.tns --stream 0": EMPTY_STEPS,
    "run x.tns --stream 1": NO_ROOM,
    "run x.tns --stream 1 --loss bernoulli-logit --rank 1": NO_ROOM,
    "run x.tns --scale 0": NO_ROOM,
    "run x.tns --scale 1": NO_ROOM,
    "run x.tns --center 1": "fills in a sparse tensor's zeros",
    "run x.tns --missing unlisted --scale 0": NO_ROOM,
    "run x.tns --constraints 0=smooth": NO_ROOM,
    "run x.tns --loss poisson": NO_ROOM,
    "run x.tns --method gcp": NO_ROOM,
    "run x.tns --method tucker": NO_ROOM,
    "run x.tns --method tucker --scale 0": NO_ROOM,
    "run x.tns --method ht": "never densified",
    "run more.tns --rank 1,2": NO_ROOM,
    "score cp.npz x.tns --mode 0": NO_ROOM,
    "score tucker.npz x.tns --mode 0": NO_ROOM,
    "info x.tns": None,
    "convert x.tns y.npz": None,
    "convert x.tns y.npy": "this tensor is sparse",
    "publish x.tns --meta x.meta --parts 4 --timeout 0": "no consumer attached",
}


def write_tensors(length):
    Path("x.tns").write_text(f"1 1 1 1\n2 2 1 1\n{length} 2 2 1\n")
    Path("more.tns").write_text("".join(f"{length - n} {1 + n % 7} {1 + n % 5} 1\n" for n in range(300)) + "1 1 1 1\n")


@pytest.mark.parametrize("length", [10**8, 3 * 10**9, 2**62 - 1])
def test_every_command_ends_at_once(processes, length):
    write_tensors(length)
    sb.save_model(random_model((2, 2, 2), 2), "cp.npz")
    sb.save_model(random_tucker((2, 2, 2), (2, 2, 2)), "tucker.npz")
    commands = COMMANDS | ({"score cp.npz x.tns --mode 1": NO_ROOM} if length > 10**8 else {})
    outcomes = processes.run(*program("capped_commands", CAP, *commands)).stdout.splitlines()
    for (command, cause), outcome in zip(commands.items(), map(json.loads, outcomes), strict=True):
        assert bool(outcome["status"]) == bool(cause), (command, outcome)
        assert (cause or "") in outcome["output"], command
        assert outcome["peak_bytes"] < MOST_FILLED, command


@pytest.mark.system
@pytest.mark.parametrize(("option", "cause"), [("--stream", EMPTY_STEPS), ("--scale", NO_ROOM)])
def test_procs_refuse_together(processes, option, cause):
    write_tensors(3 * 10**9)
    capped = "prlimit", f"--as={CAP}", "--cpu=60", *SHMBRIDGE
    assert cause in processes.run(*capped, "run", "x.tns", "-n", 2, option, 0, status=2).stderr
    with sb.publish(sb.read("x.tns"), 2, "x.meta"):
        assert cause in processes.run(*capped, "consume", "x.meta", option, 0, status=2).stderr


def test_a_stream_takes_steps_that_are_mostly_empty():
    write_tensors(400)
    assert sb.decompose(sb.read("x.tns"), 1, stream=0).shape == (400, 2, 2)

"""The tests' own fixtures, in a second pytest that is started as badly as can be."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import ROOT

HOSTILE = """
import os, signal, sys
for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    signal.signal(number, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGALRM])
os.execv(sys.executable, [sys.executable, "-m", "pytest", "-s", "--import-mode=importlib", *sys.argv[1:]])
"""
INNER_TESTS = """
import os, signal, subprocess, time
import pytest

@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM])
def test_signals(number):
    os.kill(os.getpid(), signal.SIGHUP)  # which nohup is there for
    child = subprocess.Popen(["sleep", "1000"])
    child.send_signal(number)
    assert child.wait(30) == -number

def test_failing():
    subprocess.run("setsid sleep 1000 &", shell=True)
    raise RuntimeError

@pytest.mark.timeout(1)
def test_timing_out():
    with subprocess.Popen(["sleep", "1000"]):
        time.sleep(1000)

def test_hanging():
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    print("hanging")
    time.sleep(1000)
"""


@pytest.fixture
def start_pytest(processes):
    shutil.copy(ROOT / "tests/conftest.py", "conftest.py")
    Path("test_inner.py").write_text(INNER_TESTS)
    return lambda *options: processes.start(sys.executable, "-c", HOSTILE, *options)


def test_children_get_their_signals_and_end_with_a_test_that_fails(start_pytest):
    assert "2 failed, 4 passed" in start_pytest("-k", "not hanging").finish(1).stdout


def test_children_end_with_a_pytest_that_is_killed(start_pytest):
    run = start_pytest("-k", "hanging").says("hanging\n")
    assert len(run.family()) == 3  # with the reaper
    run.signal(signal.SIGKILL).finish(-signal.SIGKILL)

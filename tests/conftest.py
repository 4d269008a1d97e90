import os

import hypothesis
import pytest
from helpers import FLIGHTS, Processes, segments

import shmbridge as sb
from shmbridge.bridge.sweep import sweep

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_leaks(tmp_path, monkeypatch):
    """Every test runs in its own folder, and must leave /dev/shm as it found it."""
    monkeypatch.chdir(tmp_path)
    before = segments()
    yield
    left = segments() - before
    sweep()
    assert not left


@pytest.fixture
def processes(no_leaks):
    with Processes() as started:
        yield started


@pytest.fixture(scope="session")
def flights():
    return sb.read(FLIGHTS)


@pytest.fixture
def as_root():
    if os.geteuid():
        pytest.skip("needs root")

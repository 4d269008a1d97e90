"""Two hosts with a /dev/shm each, made from namespaces."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import BIN, FLIGHTS, PROGRAMS, ROOT

TWO_NODES = ROOT / "tests" / "two-nodes"
PRELUDE = f"""
PATH={shlex.quote(str(BIN))}:$PATH; data={shlex.quote(str(FLIGHTS))}; programs={shlex.quote(str(PROGRAMS))}
on() {{ mpiexec $NODES_MPICH -hosts "$@"; }}
NODES_MPICH=${{NODES_MPICH% -hosts*}}
"""
EPILOGUE = """
for node in node1 node2; do $ON_NODE $node 'ls /dev/shm'; done >left
"""


def require_namespaces():
    if "SHMBRIDGE_MPIEXEC" in os.environ:
        pytest.skip("the two hosts are set up for MPICH")
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    if (trial := subprocess.run([TWO_NODES, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"namespaces cannot be made here: {trial.stderr.strip()}")


def on_two_nodes(processes, script):
    """Run one shell script beside the hosts; it must leave their /dev/shm empty."""
    require_namespaces()
    run = processes.run(TWO_NODES, "bash", "-c", PRELUDE + script + EPILOGUE)
    assert Path("left").read_text() == "", run.stderr
    return run


def with_mount(option):
    """The start of a command to which this folder seems to be on Lustre."""
    device = os.stat(".").st_dev
    Path("mounts").write_text(f"1 0 {os.major(device)}:{os.minor(device)} / / rw - lustre fs rw,{option}\n")
    script = 'mount --bind mounts /proc/$$/mountinfo && exec "$@"'
    if subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", "true"]).returncode:
        pytest.skip("mount namespaces cannot be made here")
    return ["unshare", "--mount", "sh", "-c", script, "sh"]

"""The manual's own commands for building, each in a new project."""

import os
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from helpers import BIN, ROOT, needs

import shmbridge as sb

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
VERSION = PROJECT["project"]["version"]
INCLUDE = ROOT / "shmbridge/include"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def shell(processes):
    """Return a function that runs a script beside the manual's C program, with this checkout installed in a prefix."""
    prefix = Path("prefix").absolute()
    shared_data = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["shared-data"]
    installed = {BIN / "shmbridge": "bin/shmbridge", **shared_data}
    for source, target in installed.items():
        (prefix / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / source, prefix / target)
    Path("simulation.c").write_text(blocks("c.md", "c")[0])
    path = f"{prefix / 'bin'}:{os.environ['PATH']}"
    return lambda script, status=0: processes.run("bash", "-ec", script, env={"PATH": path}, status=status)


def test_the_compiler_and_pkg_config_find_the_header(shell):
    needs("cc", "pkg-config")
    assert shell(blocks("c.md", "sh")[0]).stdout.strip() == f"-I{INCLUDE}"
    assert Path("a.out").exists()
    assert shell(f"PKG_CONFIG_PATH={INCLUDE} pkg-config --modversion shmbridge").stdout == f"{VERSION}\n"


def test_a_copy_of_the_headers_can_be_made_and_renewed(shell):
    needs("cc")
    copying = blocks("c.md", "sh")[1]
    shell(copying + copying + "cc -Ithird_party/shmbridge -fsyntax-only simulation.c")
    assert not Path("third_party/shmbridge/include").exists()


@pytest.mark.parametrize("option", ["", '-Dshmbridge_DIR="$(shmbridge include-dir)"'])
def test_cmake_builds_the_manuals_project(shell, option):
    needs("cc", "cmake")
    head = "cmake_minimum_required(VERSION 3.18)\nproject(simulation C)\nadd_executable(simulation simulation.c)\n"
    Path("CMakeLists.txt").write_text(head + blocks("c.md", "cmake")[0])
    shell(f"cmake -B build {option}; cmake --build build")
    assert Path("build/simulation").exists()


@pytest.mark.parametrize(
    ("wanted", "is_found"),
    [
        (f"{VERSION} EXACT", True),
        ("0.1", True),
        ("0.1 EXACT", False),
        ("99", False),
        (f"0.1...{VERSION}", True),
        (f"0.1...<{VERSION}", False),
    ],
)
def test_cmake_compares_versions(shell, wanted, is_found):
    needs("cmake")
    head = "cmake_minimum_required(VERSION 3.19)\nproject(versions NONE)\n"
    Path("CMakeLists.txt").write_text(f"{head}find_package(shmbridge {wanted} REQUIRED NO_DEFAULT_PATH PATHS prefix)")
    run = shell("cmake -B build", status=0 if is_found else 1)
    assert is_found or f"version: {VERSION}" in run.stderr


@pytest.mark.parametrize("flags", ["", "-fdefault-integer-8 -fdefault-real-8"])
def test_the_manuals_fortran_example(shell, flags):
    needs("gfortran")
    Path("waves.f90").write_text(blocks("fortran.md", "fortran")[0])
    run = shell(blocks("fortran.md", "sh")[0].replace("gfortran", f"gfortran {flags}") + "wait $!")
    assert re.search(r"^ +50 +2$", run.stdout, re.MULTILINE)
    assert sb.load_model("waves.npz").fit > 0.99

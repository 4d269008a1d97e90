"""shmbridge.h against the Python peer, under the sanitizers."""

import os
import re
import signal
import subprocess
from ctypes import sizeof
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    PROTOCOL,
    ROOT,
    SHMBRIDGE,
    TWO_BOXES,
    documented_fields,
    is_same_tensor,
    mpi_compiler,
    mpiexec,
    program,
    random_model,
    two_box_tensor,
)

import shmbridge as sb
from shmbridge.bridge import layout
from shmbridge.bridge.sweep import sweep
from shmbridge.tensor.cell_weights import WIDEST_WEIGHT

C_TYPES = {"char": "char", "u8": "uint8_t", "u32": "uint32_t", "i32": "int32_t", "u64": "uint64_t", "i64": "int64_t"}
STRUCTS = {
    record: "shmb" + re.sub("([A-Z])", r"_\1", record).lower()
    for record in ("Header", "ControlRecord", "PartHeader", "ModelHeader", "ArrayEntry", "QueueHeader", "StepEntry")
}
CONTRACT = (ROOT / "shmbridge/include/shmbridge.h").read_text()


def test_the_header_has_the_documented_offsets_and_types_in_cpp(tree, include):
    checks = ['#include "shmbridge_mpi.h"', "#include <type_traits>"]
    for record, struct in STRUCTS.items():
        checks.append(f"static_assert(sizeof({struct}) == {sizeof(getattr(layout, record))});")
        for offset, element, count, field in documented_fields(record):
            kind = C_TYPES[element] + (f"[{count}]" if count else "")
            checks.append(f"static_assert(offsetof({struct}, {field}) == {offset});")
            checks.append(f"static_assert(std::is_same_v<decltype({struct}::{field}), {kind}>);")
    for member in (*layout.Kind, *layout.State, *layout.Storage):
        checks.append(f"static_assert(SHMB_{member.name} == {member.value});")
    checks.append(f"static_assert(SHMB_CELL_WEIGHTS == {layout.CELL_WEIGHTS});")
    checks.append(f"static_assert(SHMB_MAX_CELL_WEIGHT == {WIDEST_WEIGHT});")
    for code, dtype in layout.ELEMENT_TYPES.items():
        checks.append(f"static_assert(SHMB_{dtype.kind.upper()}{8 * dtype.itemsize} == {code});")
    for code, family in re.findall(r"(\d+) ([\w ]+\w)", re.search(r"`family` \|(.*)", PROTOCOL)[1]):
        checks.append(f"static_assert(SHMB_FAMILY_{family.upper().replace(' ', '_')} == {code});")
    strict = "-std=c++17", "-pedantic", "-Wall", "-Wextra", "-Werror", "-DOMPI_SKIP_MPICXX"
    command = mpi_compiler("mpicxx"), *strict, include, "-fsyntax-only", "-xc++", "-"
    assert len(checks) > 100 and subprocess.run(command, input="\n".join(checks), text=True).returncode == 0


@pytest.mark.parametrize("record", STRUCTS)
def test_each_wire_field_has_a_comment_of_its_own(record):
    body = re.search(r"typedef struct \{([^{}]*)\} " + STRUCTS[record] + ";", CONTRACT)[1]
    commented = re.findall(r"^ *\w+ (\w+)(?:\[\w+\])?; +/\* \w", body, re.MULTILINE)
    assert commented == [field for field, _ in getattr(layout, record)._fields_]


def test_the_contract_declares_every_public_function_with_a_comment():
    implementation = "".join(path.read_text() for path in (ROOT / "shmbridge/include/shmbridge").glob("*.h"))
    function = r"SHMB_API [^(\n]*\b(shmb_\w*[a-z])\("
    defined = re.findall(function, implementation)
    contracts = CONTRACT + (ROOT / "shmbridge/include/shmbridge_mpi.h").read_text()
    assert defined and sorted(re.findall(r"\*/\n" + function, contracts)) == sorted(defined)


def test_c_and_cpp_units_share_a_handle_with_nothing_to_link(processes, tree, include):
    sources = {
        "open.c": "int start(shmb_producer *p) { return shmb_producer_open(p, NULL, 0); }",
        "state.c": "int state(shmb_producer *p) { return shmb_state(p); }",
        "main.cpp": """
            extern "C" int start(shmb_producer *), state(shmb_producer *);
            int main() {
              shmb_producer p;
              bool good = !start(&p) && state(&p) == SHMB_WRITING;
              shmb_producer_close(&p);
              return !good;
            }""",
    }
    for name, source in sources.items():
        Path(name).write_text(f'#include "shmbridge.h"\n{source}\n')
        compiler = ("cc", "-std=c11") if name.endswith(".c") else ("c++", "-std=c++17")
        subprocess.run([*compiler, "-O2", "-pedantic", "-Wall", "-Wextra", "-Werror", include, "-c", name], check=True)
    subprocess.run(["c++", "open.o", "state.o", "main.o", "-o", "units"], check=True)
    processes.run("./units")


@pytest.mark.parametrize(
    ("index_type", "value_type", "base", "interleaved", "sorted_by"),
    [
        (np.int32, np.float64, -5, False, (0, 1, 2)),
        (np.uint32, np.float32, 3_000_000_000, True, (2, 0, 1)),
        (np.int64, np.float32, 1, False, None),
        (np.uint64, np.float64, 0, True, None),
    ],
)
def test_c_reads_every_layout_and_the_guess(
    processes, driver, flights, index_type, value_type, base, interleaved, sorted_by
):
    order = np.lexsort(flights.coords[list(sorted_by[::-1])]) if sorted_by else np.arange(flights.nnz)[::-1]
    box, guess = sb.Box.whole(flights.shape).shifted(base), random_model(flights.shape, 3)
    types = {"index_type": index_type, "value_type": value_type, "interleaved": interleaved, "sorted_by": sorted_by}
    with sb.allocate(flights.shape, [box], [flights.nnz], "x.meta", base=base, **types) as shared:
        shared.parts[0].coords[:], shared.parts[0].values[:] = (
            flights.coords[:, order] + np.int64(base),
            flights.values[order],
        )
        shared.ask(init=guess)
        *coords, values, found = np.loadtxt(processes.run(driver, "dump", "x.meta").stdout.splitlines()).T
        echoed = shared.wait()
    assert is_same_tensor(sb.SparseTensor(coords, values), flights) and found.all()
    assert all(map(np.array_equal, echoed.arrays().values(), guess.arrays().values()))


@pytest.mark.parametrize(
    ("coords", "value", "sorted_by", "message"),
    [
        ([[0, 4], [0, 0]], 1, None, r"\(4, 0\) is outside its box"),
        ([[2, 2], [3, 3]], 1, None, r"\(2, 3\) is there twice"),
        ([[2, 2], [3, 3]], 1, (0, 1), r"\(2, 3\) is there twice"),
        ([[2, 1], [3, 3]], 1, (0, 1), "breaks the order"),
        ([[1, 2], [3, 3]], np.inf, (0, 1), "is not finite"),
    ],
)
def test_c_refuses_bad_contents(processes, driver, coords, value, sorted_by, message):
    with sb.allocate((4, 4), [[(0, 4)] * 2], [2], "x.meta", sorted_by=sorted_by) as shared:
        shared.parts[0].coords[:], shared.parts[0].values[:] = coords, value
        shared.ask()
        processes.run(driver, "dump", "x.meta", status=1)
        with pytest.raises(sb.InputError, match=message):
            shared.wait()


@pytest.mark.parametrize("options", [{"nnz": [3], "value_type": np.float32}, {"ghosts": (1, 2), "order": "F"}])
def test_a_c_consumer_gets_cell_weights_only_if_it_takes_them(processes, driver, options):
    with sb.allocate((3, 1), [[(0, 3), (0, 1)]], meta="x.meta", cell_weights=True, **options) as shared:
        part = shared.parts[0]
        if "nnz" in options:
            part.coords[0] = range(3)
        part.cell_weights.flat = 0, 0.5, 3
        shared.ask(init=random_model((3, 1), 1))
        assert "takes no cell weights" in processes.run(driver, "dump", "x.meta", status=1).stdout
        rows = np.loadtxt(processes.run(driver, "dump-weights", "x.meta").stdout.splitlines())
        assert rows[:, 2].tolist() == [0, 0.5, 3]
        shared.wait()
        part.cell_weights.flat[2] = -1
        shared.ask()
        assert "(2, 0) has a cell weight that" in processes.run(driver, "dump-weights", "x.meta", status=1).stdout


def test_a_c_producers_cell_weights(processes, driver):
    producer = processes.start(driver, "weighted", "x.meta").says("written")
    values = 1 + np.arange(12).reshape(4, 3) ** 2 % 7
    weights = np.reshape([1, *range(1, 11), 20], (4, 3))
    with sb.attach("x.meta") as x:
        assert np.array_equal(x.parts[0].values, values)
        assert np.array_equal(x.parts[0].cell_weights, weights)
        x.reply(random_model((4, 3), 1))
    producer.says("the parts changed")
    processes.run(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta")
    expected = sb.decompose(values, 1, cell_weights=weights, tol=1e-12)
    np.testing.assert_allclose(sb.load_model("saved.npz")[...], expected[...], rtol=1e-4)
    beyond_floats, stream, _, change, _ = producer.finish(0).stdout.splitlines()
    assert beyond_floats == "0 0"
    assert stream.startswith("1 a stream takes no cell weights")
    assert change.startswith("1 the parts changed after shmb_ask")


def test_c_survives_corrupt_headers_and_metadata(driver):
    random, x, outcomes = np.random.default_rng(0), two_box_tensor(), []
    words = np.array([0, 1, 2, 3, 7, 17, 21, 33, 64, 704, 2**30, 2**31, 2**32 - 1], np.uint32)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        sb.publish(x, boxes=TWO_BOXES, meta="x.meta", init=random_model(x.shape, 2)) as shared,
        subprocess.Popen([driver, "probe", "x.meta"], **pipes) as probe,
    ):
        targets = [Path("/dev/shm", shared.writer_id.name(member)) for member in ("control", "part-1-1", "guess-1")]
        for trial in range(3000):
            path = [*targets, Path("x.meta")][trial % 4]
            original = path.read_bytes()
            damaged = bytearray(original)
            for word in random.integers(20 if trial % 4 == 3 else 110, size=random.integers(1, 4)):
                damaged[4 * word : 4 * word + 4] = random.choice(words).tobytes()
            path.write_bytes(damaged[: random.integers(len(damaged))] if random.random() < 0.1 else damaged)
            probe.stdin.write(b"x")
            outcomes.append(probe.stdout.readline())
            path.write_bytes(original)
        probe.stdin.close()
    assert probe.returncode == 0 and min(outcomes.count(b"0\n"), outcomes.count(b"1\n")) > 300


def test_the_manuals_example(processes, tree, include):
    source = (ROOT / "docs/c.md").read_text().split("```c\n")[1].split("```")[0]
    subprocess.run(
        ["cc", "-Wall", "-Wextra", "-Werror", include, "-xc", "-", "-o", "example"], input=source.encode(), check=True
    )
    producer = processes.start("./example")
    with sb.attach("x.meta") as x:
        x.reply(sb.decompose(x))
    assert producer.finish(0).stdout == "weight 3.4641\n"


def test_a_c_producer_asks_many_times(processes, driver):
    server = processes.start(*SHMBRIDGE, "consume", "x.meta", "--serve")
    first, updated, failed, refilled = processes.run(driver, "rounds", "x.meta").stdout.splitlines()
    assert [first, updated, refilled] == [f"weight squared {squares}.000000" for squares in (3, 11, 4)]
    assert failed.startswith("1 consumer proc 0 failed: the bernoulli-odds loss") and server.finish().status == 0
    assert os.listdir() == []


def test_a_c_producers_mistakes_are_errors(processes, driver):
    expected = [
        "1 call shmb_ask first",
        "a box inside the tensor",
        "no more nonzeros than cells",
        "boxes 0 and 1 overlap",
    ]
    expected += ["1", "state 1", "1 expected a model", "3 no consumer attached"]
    lines = processes.run(driver, "mistakes", "x.meta").stdout.splitlines()
    assert all(part in line for part, line in zip(expected, lines, strict=True))


def test_c_keeps_to_the_rules_of_ownership(processes, driver):
    Path("notes").write_text("mine")
    assert "is not shmbridge metadata" in processes.run(driver, "mistakes", "notes", status=1).stdout
    live, dead = (processes.start(*program("holding_producer", name, "ready")).says("holding") for name in "ab")
    dead.signal(signal.SIGKILL).finish()
    assert "still running" in processes.run(driver, "mistakes", "a", status=1).stdout
    assert sweep() == {}  # C has swept the dead run
    processes.run(driver, "mistakes", "b")
    sb.attach("a", timeout=0).close()
    live.signal(signal.SIGTERM).finish()
    assert os.listdir() == ["notes"] and Path("notes").read_text() == "mine"


def test_python_notices_a_dead_c_producer(processes, driver):
    producer = processes.start(driver, "fork", "x.meta").says("holding")
    with sb.attach("x.meta") as x:
        assert os.stat("x.meta").st_mode & 0o777 == 0o600 and sweep() == {}
        producer.signal(signal.SIGKILL).popen.wait()
        with pytest.raises(sb.PeerError, match="the producer died"):
            sb.decompose(x)
    assert len(sweep()) == 1


def test_python_notices_a_dead_c_consumer(processes, driver):
    with sb.publish(two_box_tensor(), meta="x.meta") as shared:
        processes.start(driver, "hold", "x.meta").says("holding").signal(signal.SIGKILL)
        with pytest.raises(sb.PeerError, match="killed"):
            shared.wait()


def test_c_notices_a_dead_python_producer(processes, driver):
    producer = processes.start(*program("holding_producer", "x.meta", "ready"))
    consumer = processes.start(driver, "hold", "x.meta").says("holding")
    producer.signal(signal.SIGKILL)
    assert "the producer died" in consumer.finish(2).stdout and producer.finish() and len(sweep()) == 1


@pytest.mark.parametrize(
    ("fault", "message"), [("kill", "it was killed"), ("raise", "proc 0 failed: RuntimeError: boom")]
)
def test_c_notices_a_failed_python_consumer(processes, driver, fault, message):
    producer = processes.start(driver, "fork", "x.meta")
    processes.run(*program("faulty_consumer", "x.meta", fault, "own-code"), status=None)
    assert producer.says(message).popen.wait() == 0


def test_a_c_producer_that_writes_before_the_consumer_has_begun(processes, driver):
    producer = processes.start(driver, "writes", "x.meta").says("written")
    processes.run(*SHMBRIDGE, "consume", "x.meta", "--serve")
    _, refusal, again = producer.finish(0).stdout.splitlines()
    assert "the parts changed after shmb_ask" in refusal and again == "weight squared 27.000000"

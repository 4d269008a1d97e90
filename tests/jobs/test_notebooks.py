"""In a real Jupyter kernel, which is reached through sockets in the test's own folder."""

import pydoc
from pathlib import Path

import numpy as np
import pytest
from helpers import IMPORTS, PATIENCE, planted
from jupyter_client.manager import KernelManager

import shmbridge as sb
from shmbridge.solvers.request.requests import all_settings

SET_UP = """
import numpy as np, shmbridge as sb
labels = {"<b>$a$": None, "b": [*"abcd", "<script>"], "c": None}
x = sb.DenseTensor(np.random.default_rng(0).random((6, 5, 4)), labels)
"""


@pytest.fixture
def run(monkeypatch):
    """Returns a cell's messages by their type. It is interrupted when it shows the text `until`."""
    monkeypatch.setenv("PYTHONPATH", IMPORTS)
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    manager.start_kernel()
    (client := manager.client()).start_channels()

    def run_cell(code, until=None):
        found = {}

        def note(message):
            nonlocal until
            found.setdefault(message["msg_type"], []).append(message["content"])
            if until and message["msg_type"] == "update_display_data" and until in str(message["content"]):
                until = manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=note, timeout=PATIENCE, stop_on_error=False)
        return found

    try:
        client.wait_for_ready(PATIENCE)
        assert "error" not in run_cell(SET_UP)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.system
def test_progress_forms_figures_and_interrupts(run):
    fitted = run("model = sb.decompose(x, 2, method='als', max_iters=2); model")
    lines, forms = (
        [each["data"]["text/plain"] for each in fitted["update_display_data"]],
        fitted["execute_result"][0]["data"],
    )
    assert "preparing to fit" in lines and lines[-1] == "" and "`max_iters`" in fitted["stream"][0]["text"]
    assert (
        forms["text/plain"].startswith("<Model of rank 2, 6 x 5 x 4, fit 0.")
        and "stopped at max_iters" in forms["text/plain"]
    )
    assert (
        "&lt;script&gt;" in forms["text/html"] and "<b>" not in forms["text/html"] and "$a$" not in forms["text/html"]
    )
    assert "image/png" in run("model.plot(overlay=True)")["execute_result"][0]["data"]
    for more in "", "procs=2", "method='tucker'":
        stopped = run(f"sb.decompose(x, 2, tol=0, max_iters=10**9, {more})", until="iteration")
        assert stopped["error"][0]["ename"] == "KeyboardInterrupt" and "interrupted_model()" in str(stopped["error"])
        resumed = run(
            "best = sb.interrupted_model(); best.stop_reason, sb.decompose(x, init=best).fit > best.fit - 1e-6"
        )
        assert resumed["execute_result"][0]["data"]["text/plain"] == "('interrupted', True)"
    assert "was not interrupted" in run("sb.interrupted_model()")["error"][0]["evalue"]


def test_the_help_lists_every_setting_by_its_keyword():
    text = pydoc.render_doc(sb.decompose)
    assert all(f"{name}: " in text for name in all_settings()) and "--" not in text


def test_plots_join_only_what_has_an_order_and_have_round_ticks():
    waves, samples = np.arange(251, 452, 2), planted((30,), 2).factors[0]
    peaks = np.exp(-(((waves[:, None] - [300, 380]) / 30) ** 2))
    model = sb.decompose(
        sb.DenseTensor(samples @ peaks.T, {"sample": None, "nm": waves}), 2, method="als", tol=0, max_iters=5
    )
    figure = model.plot(overlay=True)
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert [line.get_linestyle() for line in panels["nm"].lines[1:]] == ["-"] * 2
    assert [line.get_linestyle() for line in panels["sample"].lines[1:]] == ["None"] * 2
    assert not (panels["nm"].get_xticks() % 50).any()
    noisy = sb.decompose(np.random.default_rng(0).random((6, 5, 4)), 2, method="als", tol=0, max_iters=9)
    assert noisy.plot().axes[0].get_yscale() == "log"

"""Progress bars, and runs that are cut off."""

import contextlib
import io
import itertools
import re
import signal
import sys
import threading
import types

import jax
import numpy as np
import pytest
from test_stream import N, X, batches, small_pieces, y  # noqa: F401

import jaxroot
from jaxroot.data.streamed import on_read
from jaxroot.solving import progress

DATA = X, (y > 0).astype(float)


@pytest.fixture(autouse=True)
def heard_ctrl_c():
    """A process that a shell started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def solve(data, theta0=None, **options):
    return jaxroot.solve(jaxroot.models.logistic(), data, theta0, **options)


def failing_stream(fail, on_pass, closed):
    passes = itertools.count(1)

    def read():
        number = next(passes)
        try:
            for place, batch in enumerate(batches(DATA)):
                if (number, place) == (on_pass, 3):
                    fail()
                yield batch
        finally:
            closed.append(number)

    return jaxroot.Stream(read)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def lose_the_disk():
    raise OSError("the disk has gone")


@pytest.mark.parametrize(
    ("fail", "cause"), [(press_ctrl_c, KeyboardInterrupt), (lose_the_disk, OSError)]
)
def test_a_run_that_is_cut_off_goes_on_from_its_last_iterate(fail, cause):
    closed = []
    stream = failing_stream(fail, 5, closed)
    with pytest.raises(jaxroot.SolveError, match="To go on") as caught:
        solve(stream)
    assert isinstance(caught.value.__cause__, cause) and closed == [1, 2, 3, 4, 5]
    partial = caught.value.solution
    assert not partial.ok and partial.steps == 3
    resumed, fresh = solve(stream, partial), solve(stream)
    np.testing.assert_allclose(resumed.theta, fresh.theta, rtol=1e-9)
    assert resumed.steps <= fresh.steps - 3


def test_ctrl_c_is_still_a_keyboard_interrupt_with_throw_false():
    with pytest.raises(KeyboardInterrupt) as caught:
        solve(failing_stream(press_ctrl_c, 1, []), throw=False)
    np.testing.assert_array_equal(caught.value.solution.theta, 0)


def test_a_second_ctrl_c_gets_out_of_a_loop_that_catches_exceptions():
    swallowed = []
    with pytest.raises(KeyboardInterrupt) as caught:
        for _ in range(5):
            try:
                solve(failing_stream(press_ctrl_c, 2, []))
            except Exception as error:
                swallowed.append(error)
    assert len(swallowed) == 1 and type(caught.value) is KeyboardInterrupt


def test_bar_of_sgd_has_a_rate_and_ends_on_its_residual(capsys):
    fit = solve(DATA, method=jaxroot.SGD(0.01, epochs=1), tol=100, progress=True)
    shown = capsys.readouterr().err
    assert "inf" not in shown and " 0.00 rows/s" not in shown
    assert f"rows/s, residual {fit.residual:.2g}" in shown.split("\r")[-1]


def test_compiling_brings_no_bar(capsys, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_interactive", lambda: True)
    with contextlib.closing(progress.Progress(None)) as watch:
        jax.jit(lambda x: x + 1)(0.0)
        clock.monotonic = lambda: progress.PATIENCE
        watch.update(progress.Moment(None, 1, 1, 1.0), N)
        assert not capsys.readouterr().err
        clock.monotonic = lambda: 100.0
        watch.update(progress.Moment(None, 2, 2, 1.0), N)
        assert "pass 2" in capsys.readouterr().err


def test_bar_moves_within_a_pass_and_leaves_nothing_behind(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW", 0)
    threads = threading.active_count()
    fit = solve(jaxroot.Stream(lambda: batches(DATA)), progress=True)
    shown = capsys.readouterr().err
    assert "pass 1, row 256" in shown and re.search(rf"pass 2, [^\r]* {256 / N:.0%}", shown)
    last = shown.split("\r")[-1]
    assert re.match(rf"pass {fit.passes:.0f}, .* rows/s, residual {fit.residual:.2g}", last)
    assert threading.active_count() == threads and on_read.get() is None


@pytest.mark.parametrize(
    ("asked", "place", "patience", "shown"),
    [
        (None, "terminal", 0, True),
        (None, "notebook", 0, True),
        (None, "terminal", 60, False),
        (None, "log", 0, False),
        (False, "terminal", 0, False),
        (True, "log", 60, True),
    ],
)
def test_bar_appears_unasked_only_when_interactive_and_slow(
    monkeypatch, asked, place, patience, shown
):
    import tqdm.auto  # noqa: F401  (it looks for a notebook when first imported)

    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: place == "terminal"})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.delitem(sys.modules, "ipykernel.zmqshell", raising=False)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel.zmqshell", sys)
    solve(DATA, progress=asked)
    assert ("rows/s, residual" in screen.getvalue()) == shown

"""The runner's rules, on toy races. `make benchmarks ARGS=--quick` runs the real ones."""

import os
import re
import time

import numpy as np
import pytest

from benchmarks import publish, racing, records, runner
from benchmarks.coverage import covering
from benchmarks.racing import Peer, Race, Timing
from benchmarks.tables import Table, every_table
from benchmarks.workers import OutOfTime, Session, Worker

TRIED = []


def toy(n):
    def near(_, x, tol):
        TRIED.append(tol)
        return x.mean() + tol

    peers = [
        Peer("wrong", "math", lambda _, x: 0.0),
        Peer("near", "math", near, [1e-1, 1e-3, 1e-7, 1e-9]),
        Peer("absent", "a_package_that_is_not_there", None),
    ]
    return Race((np.ones(n),), np.mean, peers)


TOYS = Table(__name__, "toys", "A method.", racing.repeated)
TOYS.add("mean", toy, (3,), (4,))


def test_a_peer_is_timed_at_its_loosest_tolerance_that_is_right():
    figures = racing.repeated(TOYS.cases()[0], Session(is_inline=True))
    assert TRIED == [1e-1, 1e-3, 1e-7]
    assert figures["Fastest peer"] == "near" and "Fault" not in figures
    assert re.fullmatch(r"wrong: inaccurate \S+ \S+; absent: not installed", figures["Other peers"])


def test_a_peer_that_was_stopped_gives_a_bound_and_one_that_is_wrong_a_fault():
    stopped = racing.versus(Timing(4.0), {"slow": Timing(racing.CAP, remark="stopped")})
    assert (stopped["Its s"], stopped["Speedup"]) == ("> 20", "> 5.0×")
    assert racing.versus(Timing(4.0), {"quick": Timing(1.0)})["Speedup"] == "**0.25×**"
    assert "Fault" in racing.versus(Timing(4.0), {"wrong": Timing(1.0, remark="inaccurate")})


def test_a_worker_outlives_neither_its_cap_nor_the_deadline():
    session = Session()
    with Worker(session) as worker:
        first = worker(os.getpid)
        with pytest.raises(OutOfTime):
            worker(time.sleep, 600, cap=0.1)
        assert worker(os.getpid) not in (first, os.getpid())
        session.deadline = time.monotonic() + 0.1
        for _ in range(2):
            with pytest.raises(OutOfTime):
                worker(time.sleep, 600)
            assert worker.process is None


def test_a_case_that_is_run_again_leaves_the_others_with_their_own_machine(tmp_path, monkeypatch):
    def run(cpu, times):
        rows = [{"case": "mean", "size": (n,), "figures": {"s": s}} for n, s in times.items()]
        return {"machine": {"cpu": cpu}, "versions": {"jax": "1"}, "method": "So.", "rows": rows}

    monkeypatch.setattr(records, "RESULTS", tmp_path)
    records.save(TOYS, run("old", {3: 1.0, 4: 2.0, 5: 9.0}))
    records.save(TOYS, run("new", {3: 0.12345}))
    assert records.markdown(TOYS, records.load(TOYS)).split("\n\n") == [
        "So.",
        "| Case | Shape | s |\n| --- | --- | --- |\n| mean | 3 | 0.123 |\n| mean | 4 | 2 |",
        "Benchmark: `toys` on old (jax 1), and on new (jax 1).",
    ]


def test_coverage_is_among_the_fits_that_gave_an_interval():
    ends = [([-1, -1], [1, 1]), ([-1, 2], [1, 4]), ([np.nan, 0], [np.nan, 1])]
    found = covering(ends, np.zeros(2))
    assert [found[name] for name in ("Coverage %", "Mean width", "No interval")] == [75, 2, 1]
    assert covering([(-np.inf, np.inf), (1, 2)], 0)["Coverage %"] == 50


@pytest.mark.parametrize("name", ["no_such_table", "dense:no such case"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(LookupError, match=r"no.such"):
        runner.choose([name])


def test_the_docs_show_the_saved_results():
    """`python -m benchmarks.publish` brings them up to date."""
    pages = [path.read_text("utf-8") for path in publish.DOCS.glob("*.md")]
    assert [publish.filled(page) for page in pages] == pages
    shown = {found[2] for page in pages for found in publish.BLOCK.finditer(page)}
    assert {name for name, table in every_table().items() if table.family == "speed"} <= shown

"""Choose cases by name, run them, and save their figures."""

import gc
import math
import os
import time
from collections.abc import Iterator

import jax

from benchmarks import records
from benchmarks.tables import Case, Size, Table, every_table
from benchmarks.workers import Absent, Failed, Session, Worker


def choose(names: list[str]) -> list[tuple[Table, str]]:
    """Each table that is named, with any text that its cases' labels must hold."""
    tables, chosen = every_table().values(), []
    for name, _, text in (given.partition(":") for given in names):
        found = [table for table in tables if name in (table.name, table.family)]
        found = [table for table in found if _matching(table.cases(), text)]
        if not found:
            raise LookupError(f"No benchmark is called {name!r}" + f" with {text!r}" * bool(text))
        chosen += [(table, text) for table in found]
    return chosen


def _matching(cases: list[Case], text: str) -> list[Case]:
    return [case for case in cases if text.lower() in case.label.lower()]


def _quick_cases(table: Table, cases: list[Case], is_cut: bool) -> list[Case]:
    wanted = {case.name for case in cases}
    found = [case for case in table.cases(quick=True) if case.name in wanted]
    return found[: table.quick_cases] if is_cut else found


def _compile_quickly() -> None:
    """A quick run's time goes in tracing and compiling programs that are then hardly used."""
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000, 50, 100)


def run(
    names: list[str], quick: bool = False, save: bool = False, size: Size | None = None
) -> Iterator[tuple[Table, dict]]:
    """Each table with its run, as it is finished. Only a table's own sizes are ever saved."""
    chosen, started = choose(names), time.monotonic()
    # This process stays off the accelerator, since a TPU serves only one.
    with Worker(Session()) as worker:
        about = worker(records.machine, cap=300)
    print(records.described(about), flush=True)
    has_card = about["machine"]["accelerator"] is not None
    if quick or (not has_card and all(table.budget for table, _ in chosen)):
        _compile_quickly()
    spare = started - time.monotonic()  # starting up counts against the first budget
    for table, text in chosen:
        is_quick = quick or (table.budget is not None and not has_card)
        print(table.name + " (no accelerator, so at quick sizes)" * (is_quick > quick), flush=True)
        cases = _matching(table.cases(), text)
        if size:
            cases = [*dict.fromkeys(case._replace(size=size) for case in cases)]
        elif is_quick:
            cases = _quick_cases(table, cases, is_cut=not text and not has_card)
        began, limit = time.monotonic(), (table.budget + spare if table.budget else math.inf)
        session = Session(is_inline=is_quick and not has_card, deadline=began + limit)
        found = about | {"method": table.method, "rows": []}
        for row in _rows(table, cases, session):
            found["rows"].append(row)
            if save and not is_quick and not size:
                records.save(table, found)
        spare = session.deadline - time.monotonic() if table.budget else 0.0
        print(f"  {time.monotonic() - began:.0f} s", flush=True)
        yield table, found


def _rows(table: Table, cases: list[Case], session: Session) -> Iterator[dict]:
    x64 = jax.config.jax_enable_x64
    try:
        for case in cases:
            try:
                figures = table.rule(case, session)
            except Absent as reason:
                print(f"  {case.label}: passed over, since {reason}", flush=True)
                continue
            except Failed as fault:
                figures = {"Fault": str(fault)}
            shown = (f"{name}: {text}" for name, text in records.cells(figures).items() if text)
            print(f"  {case.label} | {' | '.join(shown)}", flush=True)
            yield {"case": case.name, "size": case.size, "figures": figures}
    finally:
        jax.config.update("jax_enable_x64", x64)
        for worker in session.kept.values():
            worker.close()

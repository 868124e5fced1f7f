"""A benchmark is a table. Each of its rows is a case, which is a function and a size."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax

from benchmarks.workers import Session, Worker

FAMILIES = ("speed", "coverage", "accuracy", "memory", "accelerator")
TABLES: dict[str, "Table"] = {}

Size = tuple[int, ...]


class Case(NamedTuple):
    """Only names and numbers, so that it can be sent to another process."""

    module: str
    table: str
    name: str
    size: Size

    @property
    def label(self) -> str:
        return f"{self.name}, {shown(self.size)}" if self.size else self.name

    def build(self) -> Any:
        importlib.import_module(self.module)
        table = TABLES[self.table]
        jax.config.update("jax_enable_x64", table.x64 and jax.default_backend() != "tpu")
        return table.entries[self.name].function(*self.size)


class Entry(NamedTuple):
    function: Callable
    sizes: tuple[Size, ...]
    quick: Size


def shown(size: Size) -> str:
    return "×".join(f"{number:,}" for number in size)


def alone(case: Case, session: Session) -> dict:
    """The rule for a function that returns its own figures. It gets a fresh process."""
    with Worker(session) as worker:
        return worker(case.build)


@dataclass
class Table:
    """Making one is enough for the runner to find it.

    Attributes:
        module: The `__name__` of the module that makes it and adds its cases.
        name: What `python -m benchmarks` and the docs call it.
        method: How the figures are measured. It is saved with them, and printed above them.
        rule: Gives a case's figures, as a dict by column. A "Fault" among them fails the run.
        size: The heading of the column of sizes.
        quick: The size at which `--quick` runs each function.
        quick_cases: How many functions `--quick` runs, if not all. Any that is named is run.
        x64: Whether JAX works in float64.
        budget: Seconds for the whole table. Without an accelerator, one that has a budget is run
            at its quick sizes.
        pictures: For each file in docs/, a function from the saved rows to a figure.
        drawn: A column that the docs draw in place of the table, with a range to shade if any.
    """

    module: str
    name: str
    method: str
    rule: Callable[[Case, Session], dict] = alone
    _: KW_ONLY
    size: str = "Shape"
    quick: Size = (1000, 5)
    quick_cases: int | None = None
    x64: bool = True
    budget: float | None = None
    pictures: dict[str, Callable] = field(default_factory=dict)
    drawn: tuple[str, *tuple[float, ...]] | None = None
    entries: dict[str, Entry] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.method = " ".join(self.method.split())
        TABLES[self.name] = self

    @property
    def family(self) -> str:
        return self.module.split(".")[1]

    def add(self, name: str, function: Callable, *sizes: Size, quick: Size | None = None) -> None:
        """A row for each size, from `function(*size)`. With no size there is one row."""
        if name in self.entries:
            raise ValueError(f"{self.name} already has a case called {name!r}.")
        self.entries[name] = Entry(function, sizes or ((),), (quick or self.quick) if sizes else ())

    def cases(self, quick: bool = False) -> list[Case]:
        return [
            Case(self.module, self.name, name, size)
            for name, entry in self.entries.items()
            for size in ([entry.quick] if quick else entry.sizes)
        ]


def every_table() -> dict[str, Table]:
    for family in FAMILIES:
        package = importlib.import_module(f"benchmarks.{family}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    tables = [table for table in TABLES.values() if table.module.startswith("benchmarks.")]
    tables.sort(key=lambda table: (FAMILIES.index(table.family), table.module))
    return {table.name: table for table in tables}

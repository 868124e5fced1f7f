"""Run benchmarks on the device that JAX finds, and save their figures in benchmarks/results/."""

import argparse

from benchmarks import records, runner
from benchmarks.tables import FAMILIES, every_table


def size(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="name",
        help=f"a family ({', '.join(FAMILIES)}), a table, or some of its cases, as dense:poisson",
    )
    parser.add_argument("--list", action="store_true", help="name every table and case")
    parser.add_argument("--quick", action="store_true", help="small sizes: a check, not a figure")
    parser.add_argument("--size", type=size, help="another size, such as 500000x20; not saved")
    parser.add_argument("--no-save", action="store_true", help="only print the figures")
    parser.add_argument("--markdown", action="store_true", help="end with the tables, to paste")
    given = parser.parse_args()
    names = given.names or list(FAMILIES)
    try:
        runner.choose(names)
    except LookupError as error:
        parser.error(f"{error}. --list names them all.")
    if given.list:
        for table in every_table().values():
            print(*(f"{table.family}  {table.name}:{c.label}" for c in table.cases()), sep="\n")
        return
    done = list(runner.run(names, given.quick, not given.no_save, given.size))
    if given.markdown:
        print(*(f"\n{records.markdown(table, [run])}" for table, run in done), sep="\n")
    faults = [
        f"{table.name}:{row['case']}: {row['figures']['Fault']}"
        for table, run in done
        for row in run["rows"]
        if row["figures"].get("Fault")
    ]
    if faults:
        raise SystemExit("\n".join(["These failed:", *faults]))


if __name__ == "__main__":
    main()

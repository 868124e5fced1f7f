"""Write the saved results into the docs' tables and pictures: python -m benchmarks.publish"""

import re
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import records
from benchmarks.racing import FIRST_CALLS, REPEATED
from benchmarks.tables import Table, every_table, shown

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- benchmark: (\w+) -->\n).*?(<!-- end -->)", re.S)


def section(table: Table) -> str:
    if not (runs := records.load(table)):
        return f"No figures are saved. `python -m benchmarks {table.name}` measures them."
    pictures = [f"![{draw.__doc__}]({file})" for file, draw in table.pictures.items()]
    drawn = table.drawn and f"![{table.drawn[0]}, for each case]({table.name}.png)"
    return "\n\n".join([*pictures, records.markdown(table, runs, drawn)])


def filled(page: str) -> str:
    """A page states each machine and each rule of racing only once."""
    tables = every_table()
    page = BLOCK.sub(lambda found: f"{found[1]}\n{section(tables[found[2]])}\n\n{found[3]}", page)
    machines = {records.described(run) for table in tables.values() for run in records.load(table)}
    repeats = {f" on {machine}.": "." for machine in machines}
    repeats |= {" ".join(rule.split()) + " ": "" for rule in (FIRST_CALLS, REPEATED)}
    for passage, instead in repeats.items():
        before, first, after = page.partition(passage)
        page = before + first + after.replace(passage, instead)
    return page


def dots(table: Table, rows: list[dict]):
    """The `drawn` column, with each figure written beside its dot."""
    from matplotlib.figure import Figure

    (column, *shaded), rows = table.drawn, rows[::-1]
    usual = Counter(shown(row["size"]) for row in rows).most_common(1)[0][0]
    labels = [f"{row['case']} ({shown(row['size'])})".replace(f" ({usual})", "") for row in rows]
    values = [row["figures"][column] for row in rows]
    figure = Figure(figsize=(8, 0.7 + 0.21 * len(rows)), layout="constrained")
    ax = figure.add_subplot(xlabel=f"{column}. {table.size}: {usual}, or as in brackets")
    ax.plot(values, range(len(rows)), "o")
    for place, value in enumerate(values):
        ax.annotate(records.cell(value), (value, place), (6, -3), textcoords="offset points")
    if shaded:
        ax.axvspan(*shaded, color="0.9", zorder=0)
    ax.set_yticks(range(len(rows)), [label.replace("`", "") for label in labels])
    ax.grid(axis="y", color="0.95")
    ax.margins(0.13, 0.7 / len(rows))
    return figure


def main() -> None:
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
    for table in every_table().values():
        rows = records.rows_of(table, records.load(table))
        drawn = {f"{table.name}.png": partial(dots, table)} if table.drawn else {}
        for file, draw in (table.pictures | drawn).items() if rows else ():
            draw([row for row in rows if "Fault" not in row["figures"]]).savefig(
                DOCS / file, dpi=110
            )


if __name__ == "__main__":
    main()
